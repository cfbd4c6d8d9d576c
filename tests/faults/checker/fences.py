"""Rule 2: fences rise, and a counter that they guard loses no update. Nothing is excused."""

from bisect import bisect_left
from itertools import accumulate

from tests.faults.checker.findings import Breach


def check(history):
    for key, runs in history.runs_by_key().items():
        starts = [run.start for run in runs]
        highest = list(accumulate((run.fences[key] for run in runs), max))
        for run in runs:
            earlier = bisect_left(starts, _acquired_after(run, key))
            if earlier and run.fences[key] <= highest[earlier - 1]:
                text = f"{run} had fence {run.fences[key]} of {key}, after {highest[earlier - 1]}"
                yield Breach(2, text)
            if key in run.refused and not run.told:
                yield Breach(2, f"the counter of {key} turned away {run}, which was not told")
    for key, (value, writes) in history.counters.items():
        if value != writes:
            yield Breach(2, f"the counter of {key} is at {value} after {writes} increments")


def _acquired_after(run, key):
    """Every run that had started by this time had acquired its key first.

    Runs that share a key, or froze with a new lease, may start in another order than they acquired.
    A direct start acquires as it is woken.
    """
    alone = run.delivery.task.kind.limit_on(key) == 1 and run.assured >= run.start
    delivery = run.delivery
    wakes = (at for at in delivery.task.wakes.values() if delivery.direct and at < delivery.fetched)
    return run.start if alone else max(wakes, default=delivery.began)
