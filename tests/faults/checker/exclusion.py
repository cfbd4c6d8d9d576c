"""Rule 1: no more bodies on a key than it takes, but for one that was cut off and told."""

from tests.faults.checker.causes import cut_off
from tests.faults.checker.findings import Breach, Excuse
from tests.faults.checker.manual import Allowance


def check(history):
    for key, runs in history.runs_by_key().items():
        present = []
        for run in runs:
            now = run.start
            present = [*(other for other in present if other.last_seen > now), run]
            if not _fit(present, key):
                stale = {x: fault for x in present if (fault := _stale(history, x, now))}
                if _fit([x for x in present if x not in stale], key):
                    yield Excuse(run, Allowance.STALE_HOLDER, next(iter(stale.values())))
                else:
                    yield Breach(1, f"{key} had at once {' and '.join(map(str, present))}")


def _fit(runs, key):
    """A reader has no limit and a writer's is 1, so this keeps them apart too."""
    return all(len(runs) <= run.delivery.task.kind.limit_on(key) for run in runs)


def _stale(history, run, now):
    """Its lease must have said "lost" each time that it was asked from then on."""
    return run.assured < now and cut_off(history, run.delivery, now)
