import pytest

from tests.faults.beats.__main__ import main
from tests.faults.beats.checker import crontab_breaches, interval_breaches


def message(at, task_id="a", minute=1, beat="fast"):
    return {"at": at, "id": task_id, "clock": 60 * minute + 1, "beat": beat}


def fault(at, beat="fast"):
    return {"at": at, "kind": "SIGKILL", "beat": beat}


@pytest.mark.parametrize(
    ("messages", "faults", "breach"),
    [
        ([message(0)], [], None),
        ([], [fault(0)], "as 0 tasks"),
        ([message(0), message(2, "b")], [fault(0)], "as 2 tasks"),
        ([message(0), message(2, beat="slow")], [fault(0)], None),
        ([message(0), message(2, beat="slow")], [fault(0, "true")], "no fault to explain it"),
    ],
)
def test_the_checker_judges_a_crontab(messages, faults, breach):
    found = list(crontab_breaches(messages, faults, [1]))
    assert [breach in text for text in found] == [True] * bool(breach)


@pytest.mark.parametrize(
    ("times", "faults", "breaches"),
    [
        ([0, 2, 4, 6], [], 0),
        ([], [], 1),
        ([0, 2, 2.1, 4, 6], [fault(2)], 1),
        ([0, 4, 6], [], 1),
        ([0, 4, 6], [fault(2)], 0),
        ([0, 6], [fault(2)], 1),
        ([0, 2], [], 1),
    ],
)
def test_the_checker_judges_an_interval(times, faults, breaches):
    assert len(list(interval_breaches(list(map(message, times)), faults, 7))) == breaches


@pytest.mark.server
@pytest.mark.parametrize("scheduler", [[], ["--django"]], ids=["celery", "django"])
def test_each_tick_is_sent_once_under_a_kill_and_a_freeze(scheduler):
    assert main(["--seed=5", "--faults=2", *scheduler]) == 0


@pytest.mark.server
def test_the_run_fails_without_dedupe_beat(capsys):
    assert main(["--faults=0", "--sabotage"]) == 1
    assert "as 3 tasks" in capsys.readouterr().out
