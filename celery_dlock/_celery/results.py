"""What the result backend and monitors are told of a call that did not run."""

from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import Ignore, TaskError

from celery_dlock._core.events import logger


class NotStarted(Ignore):
    """The body did not run."""


class Skipped(NotStarted):
    """Its argument is the `TaskSkipped`. The `Request` sends the event."""


class Waiting(NotStarted):
    """Its argument is the reason. The `Request` sends the event."""


def _stores_errors(task: Any, request: Any) -> bool:
    ignored = request.__dict__.get("ignore_result")
    if task.ignore_result if ignored is None else ignored:
        return bool(task.store_errors_even_if_ignored)
    return not request.is_eager or bool(task.store_eager_result)


def skip(task: Any, request: Any, error: Exception) -> Skipped:
    """`mark_as_revoked` would leave the rest of a chain pending for ever."""
    task.backend.mark_as_failure(
        request.id,
        error,
        request=request,
        store_result=_stores_errors(task, request),
        call_errbacks=False,
        state=states.REVOKED,
    )
    return Skipped(error)


def show_waiting(task: Any, request: Any, reason: str) -> bool:
    """Call it before the message leaves, or this could overwrite the message's final state."""
    try:
        if _stores_errors(task, request):
            task.backend.mark_as_retry(request.id, TaskError(reason), request=request)
    except Exception as error:
        logger.warning("%s[%s] waits, but storing RETRY failed: %r", task.name, request.id, error)
        return False
    return True


def stored_state(task: Any, task_id: str) -> str:
    """PENDING where no state can be read."""
    try:
        if not isinstance(task.backend, DisabledBackend | RPCBackend):
            return str(task.backend.get_task_meta(task_id, cache=False)["status"])
    except Exception as error:
        logger.warning("The state of %s[%s] can't be read: %r", task.name, task_id, error)
    return str(states.PENDING)
