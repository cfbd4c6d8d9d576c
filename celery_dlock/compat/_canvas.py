"""Which duplicates in a chain, a group or a chord are turned away, and how their results end.

Both libraries turn every one away, and its workflow hangs. We do so too where no other call is lost
by it, since a periodic workflow would otherwise pile up.
"""

from collections.abc import Mapping
from typing import Any, Literal

from celery import Task

from celery_dlock._celery.internals.workflows import REPLACED
from celery_dlock._celery.locking import locking_of
from celery_dlock._celery.types import TaskRequest
from celery_dlock._celery.workflow.step import current_step
from celery_dlock._holder import Holder
from celery_dlock.errors import TaskSkipped

#: What the task does with a duplicate: raise an error, drop it, or give the pending call's result.
Refusal = Literal["raises", "drops", "shares"]


def must_be_sent(options: Mapping[str, Any], refusal: Refusal) -> bool:
    """``options`` are those of ``apply_async``, where Celery says what the call is a part of."""
    rest = options.get("chain") or ()
    is_exclusive = current_step() and _is_frozen(options)  # Its key keeps it from piling up.
    if options.get("retries") or options.get(REPLACED) or is_exclusive:
        return True
    if any(each.get("chord") for each in (options, *(link["options"] for link in rest))):
        return True
    # A worker sends a link or a chord's body, so no caller would get the error.
    if options.get("parent_id") or (_is_frozen(options) and not (rest or options.get("group_id"))):
        return bool(rest) or refusal != "drops"
    return bool(rest) and refusal == "shares"


def end_unsent(task: Task, options: Mapping[str, Any], key: str, pending: Holder) -> None:
    """Celery has given out this call's result already, and those of the rest of its chain."""
    task_id = options.get("task_id")
    if not (task_id and _is_frozen(options)) or task_id == pending.task_id:
        return
    request = TaskRequest(
        id=task_id,
        task=task.name,
        correlation_id=task_id,
        group=options.get("group_id"),
        **{name: options[name] for name in ("chain", "reply_to") if name in options},
        ignore_result=options.get("ignore_result", task.ignore_result),
    )
    error = TaskSkipped("it was not sent, since an equal call is pending", key, pending)
    locking_of(task).results.store_skipped(request, error)


def _is_frozen(options: Mapping[str, Any]) -> bool:
    return any(map(options.get, ("reply_to", "group_id", "chain")))
