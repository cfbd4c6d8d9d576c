import pytest

from celery_dlock import Lock, testing
from tests.unit.helpers import define

dlock = testing.dlock


@pytest.fixture
def warnings_of(app, dlock, caplog):
    def body(seconds, lose=False):
        dlock.advance(seconds)
        if lose:
            dlock.lose()

    job = define(app, body, name="job", lock_key=["a", "b"], on_conflict="skip")

    def run(*args):
        caplog.clear()
        job.apply(args, task_id="7")
        return [record.message for record in caplog.records if record.levelname == "WARNING"]

    return run


def test_a_hold_far_longer_than_the_others_is_warned_of_once(warnings_of):
    assert warnings_of(2) == warnings_of(50) == []
    (warning,) = warnings_of(600)
    assert warning.startswith("job[7] in pid ")
    assert "key 'a' for 1" in warning
    assert warning.endswith("took 50.0 s")


def test_a_task_that_always_runs_long_is_warned_of_only_at_first(warnings_of):
    assert [len(warnings_of(seconds)) for seconds in (3600, 3000, 7000)] == [1, 0, 0]


def test_a_hold_that_was_broken_does_not_become_usual(warnings_of):
    assert [len(warnings_of(*run)) for run in ([1], [600, True], [600])] == [0, 1, 1]


def test_a_lock_is_compared_with_its_own_key(dlock, caplog):
    for key, seconds in ("slow", 800), ("quick", 1), ("slow", 800), ("quick", 80):
        with Lock(key):
            dlock.advance(seconds)
    assert ["'quick'" in record.message for record in caplog.records] == [True]
