"""Rule 6: nothing starts sooner than a rate, a pause or a debounce allows. Nothing is excused.

A call was let in at some time between its delivery's beginning and its body's start. Each check
takes the end of that span that is kinder to the library, so a slow machine breaks no rule.
"""

from math import inf

from tests.faults.checker.findings import Breach
from tests.faults.terms import API_BURST, API_INTERVAL, DEBOUNCE, DEBOUNCE_MAX

#: Seconds by which a store's rounding of times may bring a start forward.
_ROUNDING = 0.005


def check(history):
    yield from _rate(history)
    yield from _pauses(history)
    yield from _debounce(history)


def _rate(history):
    runs = [run for run in history.runs if run.delivery.task.kind.need == "rate"]
    for last, run in enumerate(runs):
        since = inf
        for count, earlier in enumerate(reversed(runs[: last + 1]), 1):
            since = min(since, earlier.delivery.began)
            if run.start - since + _ROUNDING < (count - API_BURST) * API_INTERVAL:
                seconds = run.start - since
                yield Breach(6, f"{run} made {count} starts at the rate in {seconds:.3f} s")
                break


def _pauses(history):
    for key, since, until in history.pauses:
        for run in history.runs:
            is_inside = since < run.delivery.began and run.start < until - _ROUNDING
            if is_inside and key in run.delivery.task.keys:
                yield Breach(6, f"{run} started while {key} was paused")


def _debounce(history):
    tasks = [task for task in history.tasks.values() if task.kind.debounced]
    before = -inf
    for run in (run for run in history.runs if run.delivery.task.kind.debounced):
        delivery = run.delivery
        is_early = run.start - delivery.task.arrived + _ROUNDING < DEBOUNCE
        if is_early and not any(_is_overdue(task, before, run.start) for task in tasks):
            yield Breach(6, f"{run} started before its debounce had passed")
        before = delivery.began


def _is_overdue(task, last_run, now):
    """Whether it has set a deadline since the last run, and that has passed."""
    arrived_since = any(x.done > last_run for x in task.deliveries)
    return arrived_since and task.arrived <= now - DEBOUNCE_MAX + _ROUNDING
