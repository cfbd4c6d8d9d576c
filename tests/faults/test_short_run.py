import pytest

from tests.faults import faults, schedule
from tests.faults.commands import run_at_once


def test_a_seed_fixes_the_plan_and_each_round_has_every_fault():
    kinds = list(faults.KINDS)
    plans = [schedule.plan(seed, kinds, len(kinds), 1000) for seed in (1, 1, 2)]
    assert plans[0] == plans[1] != plans[2]
    assert sorted(kind for _, kind in plans[0]) == sorted(kinds)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    options = {
        "mixed": "--pool prefork threads gevent solo --tasks=300 --rate=30 --mark-lifetime=20",
        "ordered": "--load=ordered --tasks=1000 --rate=100 --mark-lifetime=15 "
        "--faults=4 --only=kill_worker --only=kill_child",
    }
    return run_at_once(tmp_path_factory.mktemp("runs"), options)


@pytest.mark.server
@pytest.mark.alone
def test_the_promises_are_kept_under_every_fault(runs):
    code, report = runs["mixed"]
    assert code == 0, report
    assert "of which 0 started directly" not in report


@pytest.mark.server
@pytest.mark.alone
def test_1000_ordered_calls_on_10_keys_keep_their_order_through_retries_and_kills(runs):
    code, report = runs["ordered"]
    assert code == 0, report
    assert "excused, inversion" not in report
