"""Rule 7: ``celery dlock backlog`` counts the calls that wait, and none at the end.

A call is parked and started at some instant within a request. So a count must lie between the
calls that surely waited throughout the command, and those that may have. Nothing is excused.
"""

from collections import Counter
from math import inf

from tests.faults.checker.causes import cut_off, death, partings
from tests.faults.checker.findings import Breach
from tests.faults.checker.repeats import unrecorded
from tests.faults.terms import TTL


def check(history):
    tasks = [x for x in history.tasks.values() if x.entries]
    surely = [(x, *span) for x in tasks for span in _surely_waiting(history, x)]
    perhaps = [(x, since, _gone(history, x)) for x in tasks for since in x.entries.values()]
    for began, at, waiting in history.backlogs:
        waited = {x for x, since, until in surely if since < began and at < until}
        least = Counter(x.name for x in waited)
        most = Counter(x.name for x, since, until in perhaps if since < at and began < until)
        for name in sorted({*least, *waiting}):
            if not least[name] <= (count := waiting.get(name, 0)) <= most[name]:
                bounds = f"{least[name]} to {most[name]}"
                yield Breach(7, f"the backlog of {name} at {at:.3f} was {count}, not {bounds}")
    if history.backlogs and (waiting := history.backlogs[-1][2]):
        yield Breach(7, f"the backlog in the end was {waiting}")


def _surely_waiting(history, task):
    """From each parking until a worker takes up any other message of the call, or its item."""
    collected = [run.start for run in task.collected_by]
    for began, parked in task.parks:
        unfinished = sorted(x.began for x in task.deliveries if _settled(history, x) > began)
        is_by_worker = bool(unfinished) and unfinished[0] < began and not task.kind.ordered
        yield parked, min([*unfinished[is_by_worker:], *collected], default=inf)


def _gone(history, task):
    """When the store has heard that its last delivery has started, or has ended."""
    ends = []
    for x in (x for x in task.handlers if x.began < inf):
        # A call waits again if its lease has ended under it, or before it could be released.
        is_lost = death(history, x, x.done) or cut_off(history, x, x.done)
        kept_lease = not (is_lost or unrecorded(history, x))
        reported = x.run.reported if x.task is task and x.run and kept_lease else inf
        ends.append(reported if reported < inf else _settled(history, x))
    return max(ends, default=inf)


def _settled(history, delivery):
    """When it has made its last request. One that failed is repeated."""
    if fault := death(history, delivery, delivery.done):
        return fault.until + TTL
    faults = partings(history, delivery, delivery.done)
    return max([delivery.done, *(max(delivery.done, x.until) + 2 * TTL for x in faults)])
