"""Rule 3, third part: a call is skipped, refused or given a result only for a rival that ran."""

from math import inf

from tests.faults.checker.causes import could_hold
from tests.faults.checker.findings import Breach

_REFUSALS = {"skip": "REVOKED/TaskSkipped", "raise": "FAILURE/DuplicateTask"}


def check(history):
    runs = history.runs_by_key()
    for task in history.tasks.values():
        if task.outcome == _REFUSALS.get(task.kind.policy) and task.deliveries:
            yield from _check_refusal(history, task, runs[task.keys[0]])
        elif (
            task.state == "SUCCESS" and task.kind.policy == "join" and not _may_share(history, task)
        ):
            yield Breach(3, f"{task} has a result that is from no run which it met")


def _check_refusal(history, task, runs):
    visits = [(x.began, x.done) for x in task.deliveries if not x.run]
    if any(could_hold(history, run, *visit) for run in runs for visit in visits):
        return
    yield Breach(3, f"{task} is {task.outcome}, and no rival ran")


def _may_share(history, task):
    source = history.deliveries.get(task.value)
    if not (source and source.run and source.run.ended and source.task.keys == task.keys):
        return False
    return source.task is task or could_hold(history, source.run, task.arrived, inf)
