"""Rule 3, third part: a call is skipped, refused or given a result only for a rival that ran."""

from math import inf

from tests.faults.checker.causes import could_hold, unreleased
from tests.faults.checker.findings import Breach, Excuse
from tests.faults.checker.manual import Allowance
from tests.faults.terms import REMEMBER

_REFUSALS = {"skip": "REVOKED/TaskSkipped", "raise": "FAILURE/DuplicateTask"}


def check(history):
    runs = history.runs_by_key()
    for task in history.tasks.values():
        if task.outcome == _REFUSALS.get(task.kind.policy) and task.deliveries:
            yield from _check_refusal(history, task, runs[task.keys[0]])
        elif task.kind.remembers and task.outcome == _REFUSALS["skip"]:
            if not any(_is_remembered(history, run, task) for run in runs[task.keys[0]]):
                yield Breach(3, f"{task} is {task.outcome}, and no run had just succeeded")
        elif (
            task.state == "SUCCESS" and task.kind.policy == "join" and not _may_share(history, task)
        ):
            yield Breach(3, f"{task} has a result that is from no run which it met")


def _check_refusal(history, task, runs):
    visits = [(x.began, x.done) for x in task.deliveries if not x.run]
    if any(could_hold(history, run, *visit) for run in runs for visit in visits):
        return
    for other in history.deliveries.values():
        if other.task is not task and task.keys[0] in other.task.keys:
            fault, free = _stranded(history, other)
            if fault and any(other.asks[0] <= until and since <= free for since, until in visits):
                yield Excuse(task, Allowance.HOLDER_NOT_STARTED, fault)
                return
    yield Breach(3, f"{task} is {task.outcome}, and no rival ran")


def _stranded(history, delivery):
    """The fault that came between its request for the key and its body, and the lease's end.

    The store must not have refused that request, and the call must come again or have been killed.
    """
    if delivery.run or not delivery.asks:
        return None, -inf
    comes_again = any(x.done > delivery.done for x in delivery.task.deliveries)
    return unreleased(history, delivery) if comes_again or delivery.done == inf else (None, -inf)


def _is_remembered(history, run, task):
    until = unreleased(history, run.delivery)[1] + REMEMBER + history.lag
    visits = (x for x in task.deliveries if not x.run)
    has_met = any(run.last_seen < x.done and x.began <= until for x in visits)
    return run.ended and not run.failed and has_met


def _may_share(history, task):
    source = history.deliveries.get(task.value)
    if not (source and source.run and source.run.ended and source.task.keys == task.keys):
        return False
    return source.task is task or could_hold(history, source.run, task.arrived, inf)
