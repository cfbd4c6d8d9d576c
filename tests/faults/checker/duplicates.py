"""Rule 3, fourth part: what ``"cancel"``, ``lock_collect`` and ``lock_remember`` promise."""

from itertools import pairwise
from math import inf

from tests.faults.checker.causes import OUTAGES, partings
from tests.faults.checker.findings import Breach, Excuse
from tests.faults.checker.repeats import unrecorded
from tests.faults.terms import REMEMBER, TTL

#: The second that the library states, and what a busy machine may add.
_INTERRUPTION = 3.0


def check(history):
    for runs in history.runs_by_key().values():
        kind = runs[0].delivery.task.kind
        if kind.policy == "cancel":
            yield from _cancelling(history, runs)
        elif kind.policy == "collect":
            yield from _collecting(history, runs)
        elif kind.remembers:
            yield from _remembering(history, runs)
    for task in history.tasks.values():
        sources = (run.delivery.id for run in task.collected_by if run.ended)
        if task.kind.policy == "collect" and task.state == "SUCCESS" and task.value not in sources:
            yield Breach(3, f"{task} has a result that is from no run with its item")


def _cancelling(history, runs):
    """A run stops soon after a later call, as long as that call and its worker reach the store."""
    calls = [x.call for x in history.tasks.values() if x.keys == runs[0].delivery.task.keys]
    for run in runs:
        own = run.delivery.task.call
        later = min((x.answered for x in calls if x.answer and x.at > own.answered), default=inf)
        if run.last_seen > max(later, run.start) + _INTERRUPTION:
            outages = history.faults_on(None, OUTAGES, own.at - TTL, run.last_seen)
            if not (outages or partings(history, run.delivery, run.last_seen)):
                yield Breach(3, f"{run} ran on after a later call at {later:.3f}")


def _collecting(history, runs):
    """Each item comes once, and in the order of sending. Every run counts."""
    for run in runs:
        calls = [task.call for task in run.items]
        if run.delivery.task not in run.items or len(set(calls)) < len(calls):
            yield Breach(3, f"{run} lacks its own item, or has one twice")
    newest = None
    for task in dict.fromkeys(task for run in runs for task in run.items):
        if newest and task.call.answer and task.call.answered < newest.call.at:
            yield Breach(5, f"the item of {task} came after that of the later {newest}")
        elif not newest or task.call.at > newest.call.at:
            newest = task
        for run, again in pairwise(task.collected_by):
            if not run.delivery.task is task is again.delivery.task:  # Else it is a plain repeat.
                yield _repeat(history, run, again, f"{again} had the item of {task} again")


def _remembering(history, runs):
    for run in (run for run in runs if run.ended and not run.failed):
        for again in (x for x in runs if run.last_seen < x.start < run.last_seen + REMEMBER):
            yield _repeat(history, run, again, f"{again} followed the success of {run}")


def _repeat(history, run, again, text):
    cause = unrecorded(history, run.delivery)
    return Excuse(again, *cause) if cause else Breach(3, text)
