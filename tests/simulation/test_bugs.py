"""The checks can fail: each planted bug is caught by the check that is meant for it."""

from functools import partial

import pytest

from tests.simulation import seeds, small
from tests.simulation.bugs import BUGS
from tests.simulation.scheduler import Violation

pytestmark = pytest.mark.slow


def runs(stage, bug):
    if isinstance(bug.kinds, tuple):
        return [partial(seeds.play, stage, seed, kinds=bug.kinds) for seed in range(300)]
    steps = enumerate(small.play(stage, bug.kinds, {}), 1)
    plans = [{}, *({number: fault} for number, some in steps for fault in some)]
    return [partial(small.play, stage, bug.kinds, plan) for plan in plans]


def is_caught(run, bug):
    with bug.planted():
        try:
            run()
        except Violation as violation:
            return violation.check == bug.check
    return False


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_by_a_run_that_passes_without_it(stage, name):
    run = next((run for run in runs(stage, BUGS[name]) if is_caught(run, BUGS[name])), None)
    assert run, "the bug was not caught"
    run()
