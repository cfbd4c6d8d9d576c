"""What the result backend and monitors are told of a call that did not run."""

import math
import traceback
from copy import copy
from datetime import datetime, tzinfo
from functools import cached_property, partial

from billiard.exceptions import WorkerLostError
from celery import Task, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import Ignore, TaskError, TaskPredicate
from celery.result import AsyncResult
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_dlock._base.values import LONGEST
from celery_dlock._celery import internals, sentry
from celery_dlock._celery.internals import canvas
from celery_dlock._celery.types import TaskRequest
from celery_dlock._conditions.base import Body
from celery_dlock._core.events import logger
from celery_dlock.errors import TaskSkipped

#: Celery's default visibility timeout, after which Redis and SQS deliver a message again.
_VISIBILITY = 3600.0


class Expected(Ignore):
    """No one reads its traceback, so Celery is spared the work of formatting that."""


class NotStarted(Expected):
    """The body did not run. Its argument is the reason."""

    #: For the worker's log.
    description = "is waiting"


class Dropped(NotStarted):
    description = "was dropped"


class Skipped(NotStarted):
    """Its argument is the `TaskSkipped`. The `Request` sends the event."""

    description = "was skipped"


class SentAway(NotStarted):
    """The call waits elsewhere. The `Request` sends the event."""


class Results:
    """One task's result backend, and how its messages are delivered."""

    def __init__(self, task: Task) -> None:
        self._task = task

    @property
    def acks_late(self) -> bool:
        return bool(self._task.acks_late)

    @cached_property
    def marker_lifetime(self) -> float:
        options = self._task.app.conf.broker_transport_options
        return 2 * min(max(float(options.get("visibility_timeout") or 0), _VISIBILITY), LONGEST)

    def of(self, task_id: str) -> AsyncResult:
        return self._task.AsyncResult(task_id)

    def state(self, task_id: str) -> str:
        """PENDING if no state can be read."""
        return self._read(task_id)[0]

    def is_revoked(self, task_id: str) -> bool:
        """A skip is stored as REVOKED too, but no one has revoked that call."""
        state, result = self._read(task_id)
        return state == states.REVOKED and not isinstance(result, TaskSkipped)

    def has_lost_its_child(self, task_id: str, since: float) -> bool:
        """Whether Celery has failed it since then, because its pool child died."""
        _, result = self._read(task_id)
        return isinstance(result, WorkerLostError) and self.ended_at(task_id) >= since

    def has_failed(self, task_id: str, since: float) -> bool:
        """Whether an error or a skip has been stored since then. An older one is another run's."""
        since = math.floor(since)  # A result backend in SQL may keep whole seconds.
        return self.state(task_id) in states.PROPAGATE_STATES and self.ended_at(task_id) >= since

    def _read(self, task_id: str) -> tuple[str, object]:
        backend = self._task.backend
        try:
            if not isinstance(backend, DisabledBackend | RPCBackend):
                meta = backend.get_task_meta(task_id, cache=False)
                return str(meta["status"]), meta.get("result")
        except Exception as error:  # Each result backend has its own errors.
            logger.warning("The state of %s[%s] can't be read: %r", self._task.name, task_id, error)
        return states.PENDING, None

    def has_ended(self, task_id: str) -> bool:
        return self.state(task_id) in states.READY_STATES

    def ended_at(self, task_id: str) -> float:
        try:
            return unix_time(self._task.backend.get_task_meta(task_id, cache=False)["date_done"])
        except Exception:  # Each result backend has its own errors.
            return math.inf

    def store_skipped(self, request: TaskRequest, error: Exception) -> Skipped:
        """Also for the rest of its chain, of which Celery would leave some or all pending."""
        app, alone = self._task.app, copy(request)
        alone.chain = None
        _store_revoked(self._task, alone, error)
        for call, in_header in canvas.rest_of_chain(request, app.conf.task_protocol):
            # A chord that has not been sent counts no members.
            unsent = canvas.request_for(call, in_chord=not in_header)
            if unsent.id:
                _store_revoked(app.tasks.get(call["task"]) or app.Task(), unsent, error)
        sentry.close_check_in(request.headers, ok=isinstance(error, TaskSkipped))
        return Skipped(error)

    def store_again(self, request: TaskRequest, error: Exception, state: str) -> None:
        """Its errbacks, its chain and its chord have been told already."""
        self._task.backend.store_result(request.id, error, state, request=request)

    def store_waiting(self, request: TaskRequest, reason: str) -> bool:
        """Call it before the message leaves, or it could overwrite the call's final state."""
        try:
            if _stores_errors(self._task, request):
                self._task.backend.mark_as_retry(request.id, TaskError(reason), request=request)
        except Exception as error:  # Each result backend has its own errors.
            message = "%s[%s] waits, but storing RETRY failed: %r"
            logger.warning(message, self._task.name, request.id, error)
            return False
        return True

    def why_not_shared(self, across_processes: bool) -> str:
        backend = self._task.backend
        if isinstance(backend, DisabledBackend):
            problem = "the app has none"
        elif isinstance(backend, RPCBackend):
            problem = "rpc:// gives a result to its own caller only"
        elif across_processes and getattr(backend, "backend", None) == "memory":
            problem = "cache+memory:// keeps a result in one process"
        else:
            return ""
        return (
            f"it needs a result backend that every worker can read, and {problem}. Set "
            "result_backend to Redis or a database. For eager calls, cache+memory:// will do"
        )

    @property
    def are_ignored(self) -> bool:
        return bool(self._task.ignore_result)

    @property
    def reach_only_their_caller(self) -> bool:
        return isinstance(self._task.backend, RPCBackend)

    def is_final(self, error: Exception) -> bool:
        return not isinstance(error, TaskPredicate)

    def store_shared(self, id: str, result: object, *, failed: bool) -> bool:
        state, trace = (
            (states.FAILURE, traceback.format_exc()) if failed else (states.SUCCESS, None)
        )
        try:
            self._task.backend.store_result(id, result, state, trace)
        except Exception as error:  # Each result backend has its own errors.
            message = "A result of %s can't be stored for joiners, so one of them will run: %r"
            logger.warning(message, self._task.name, error)
            return False
        return True

    def read_shared(self, id: str) -> Body | None:
        try:
            meta = internals.stored_result(self._task.backend, id)
        except Exception as error:  # Each result backend has its own errors.
            message = "A result of %s can't be read for joiners, so one of them will run: %r"
            logger.warning(message, self._task.name, error)
            return None
        if meta["status"] == states.FAILURE:
            return partial(_raise, meta["result"])
        return (lambda: meta["result"]) if meta["status"] == states.SUCCESS else None


def _store_revoked(task: Task, request: Context, error: Exception) -> None:
    task.backend.mark_as_failure(
        str(request.id),
        error,
        request=request,
        store_result=_stores_errors(task, request),
        call_errbacks=False,
        state=states.REVOKED,
    )


def _stores_errors(task: Task, request: Context) -> bool:
    if internals.ignores_result(task, request):
        return bool(task.store_errors_even_if_ignored)
    return not request.is_eager or bool(task.store_eager_result)


def _raise(error: Exception) -> None:
    raise error


def unix_time(moment: str | datetime, timezone: tzinfo | None = None) -> float:
    return maybe_make_aware(maybe_iso8601(moment), timezone).timestamp()  # type: ignore[arg-type]
