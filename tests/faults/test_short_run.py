import pytest

from tests.faults import faults, schedule
from tests.faults.__main__ import main


def test_a_seed_fixes_the_plan_and_each_round_has_every_fault():
    kinds = list(faults.KINDS)
    plans = [schedule.plan(seed, kinds, len(kinds), 1000) for seed in (1, 1, 2)]
    assert plans[0] == plans[1] != plans[2]
    assert sorted(kind for _, kind in plans[0]) == sorted(kinds)


@pytest.mark.server
def test_the_promise_is_kept_under_every_fault(tmp_path, capsys):
    terms = "--pool prefork threads gevent solo --tasks=300 --faults=14 --mark-lifetime=15"
    assert main([*terms.split(), f"--folder={tmp_path}"]) == 0
    assert "of which 0 started directly" not in capsys.readouterr().out


@pytest.mark.server
def test_1000_ordered_calls_on_10_keys_keep_their_order_through_retries_and_kills(tmp_path, capsys):
    terms = "--load=ordered --tasks=1000 --rate=200 --mark-lifetime=15"
    kills = "--faults=4 --only=kill_worker --only=kill_child"
    assert main([*terms.split(), *kills.split(), f"--folder={tmp_path}"]) == 0
    assert "excused, inversion" not in capsys.readouterr().out
