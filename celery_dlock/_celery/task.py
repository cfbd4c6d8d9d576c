"""`SingletonTask`: where Celery meets the rest."""

from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from celery import Task, states
from celery.app.task import Context
from celery.result import EagerResult
from kombu.utils.imports import symbol_by_name

from celery_dlock._celery.app import site_of
from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.calls import sending, tracebacks
from celery_dlock._celery.calls.common import Body, current_lease
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.calls.local import LocalCall
from celery_dlock._celery.config.options import Defaults, Options, read_options
from celery_dlock._celery.config.settings import Finder, enlist
from celery_dlock._celery.results import Skipped
from celery_dlock._celery.worker.rate_limit import RefundingRequest
from celery_dlock._celery.worker.request import LockingRequest
from celery_dlock._celery.worker.steps import CALL, Step
from celery_dlock._core.header import Header
from celery_dlock._holder import Holder
from celery_dlock._leases.lease import Lease
from celery_dlock.errors import DuplicateTask, TaskSkipped


class SingletonTask(Defaults, Task):
    """A task of which only one call with the same key runs at a time."""

    Request: Any
    _dlock_guard: Callable[..., Any] | None = None
    _dlock_track_started = False
    # For a subclass that takes another library's settings, or has its idea of a duplicate.
    _dlock_finder: Finder | None = None
    _dlock_terms = sending.terms

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _guard(cls)

    @classmethod
    def bind(cls, app: Any) -> Any:
        bound = super().bind(app)
        _guard(cls)
        if cls.run is not Task.run:  # An abstract class may leave options to its tasks.
            read_options(cls, cls._dlock_translate(cls))
            enlist(app, cls._dlock_finder)
        if cls.track_started:
            # Celery would store STARTED before we lock, perhaps over another delivery's result.
            cls._dlock_track_started, cls.track_started = True, False
        cls.throws = tuple(dict.fromkeys((*cls.throws, DuplicateTask, TaskSkipped)))
        app.steps["worker"].add(Step)
        return bound

    @property
    def lease(self) -> Lease:
        """The lease under which the body runs."""
        return current_lease()

    def keys_for(self, /, *args: Any, **kwargs: Any) -> list[str]:
        """The keys that a call with these arguments takes."""
        return self._dlock_options.keys(args, kwargs)

    def holders(self, /, *args: Any, **kwargs: Any) -> list[Holder]:
        """Who holds those keys now."""
        locker = site_of(self._get_app()).locker
        return [holder for key in self.keys_for(*args, **kwargs) for holder in locker.holders(key)]

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        *,
        on_conflict: str | None = None,
        **options: Any,
    ) -> Any:
        """As Celery's. ``on_conflict`` overrides the task's policy for this call."""
        publish = partial(super().apply_async, args, kwargs, producer=producer, shadow=shadow)
        options.update(link=link, link_error=link_error)
        return sending.send(self, publish, args or (), kwargs or {}, task_id, on_conflict, options)

    def apply(
        self,
        args: Any = None,
        kwargs: Any = None,
        *rest: Any,
        on_conflict: str | None = None,
        **options: Any,
    ) -> Any:
        """As Celery's, with ``on_conflict`` as in `apply_async`."""
        if on_conflict is not None:
            header = sending.stamp(self, options.get("task_id"), on_conflict, options)
            options = sending.with_header(header, options)
        result = super().apply(args, kwargs, *rest, **options)
        if isinstance(result.result, Skipped):
            return EagerResult(result.id, result.result.args[0], states.REVOKED)
        return result

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """Call `delay` once Django's transaction commits."""
        _on_commit(partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call `apply_async` once Django's transaction commits."""
        _on_commit(partial(self.apply_async, *args, **kwargs))

    def start_strategy(self, app: Any, consumer: Any, **kwargs: Any) -> Any:
        theirs = symbol_by_name(self.Request)
        if not issubclass(theirs, RefundingRequest):
            self.Request = type(theirs.__name__, (LockingRequest, RefundingRequest, theirs), {})
        self.Request.consumer = consumer
        return super().start_strategy(app, consumer, **kwargs)

    @staticmethod
    def _dlock_translate(task: Any) -> dict[str, Any]:
        """Our options, for a subclass that takes another library's."""
        return {}

    def _dlock_duplicate(self, duplicate: DuplicateTask) -> Any:
        """What `delay` gives for a call that it did not send."""
        if self._dlock_options.policy == "raise" or duplicate.holder is None:
            raise duplicate
        return self.AsyncResult(duplicate.holder.task_id)

    @cached_property
    def _dlock_options(self) -> Options:
        return read_options(self, self._dlock_translate(self))

    @cached_property
    def _dlock_runs(self) -> deque[float]:
        """How long the last bodies took in this process."""
        return deque(maxlen=3)

    def _dlock_run(self, body: Body, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request = self.request
        # A task that calls itself still sees the request of the outer call.
        if request.called_directly or CALL in request.__dict__:
            return LocalCall(self, Context(), Header(""), args, kwargs).run(body)
        call: Delivery | LocalCall
        if RECEIVED in (request.properties or ()):
            call = Delivery(self, request)
        else:
            call = LocalCall(self, request, Header.read(request.headers, request.id), args, kwargs)
        setattr(request, CALL, call)
        return call.run(body)


def _guard(cls: type[SingletonTask]) -> None:
    """Put the lock around whatever ``__call__`` the class has, which may never call ours."""
    own = vars(cls).get("__call__")
    if own is not None and own is vars(cls).get("_dlock_guard"):
        return

    def guard(self: SingletonTask, /, *args: Any, **kwargs: Any) -> Any:
        inner = own.__get__(self) if own else super(cls, self).__call__
        if getattr(inner, "__func__", None) is Task.__call__ and not self.request.called_directly:
            inner = self.run  # Before 5.5, `Task.__call__` hides the request under `apply()`.
        if type(self)._dlock_guard is not guard:  # A subclass's guard has locked already.
            return inner(*args, **kwargs)
        try:
            return self._dlock_run(partial(inner, *args, **kwargs), args, kwargs)
        except Exception as error:
            tracebacks.trim(error)
            raise

    cls.__call__ = cls._dlock_guard = guard


_guard(SingletonTask)


def _on_commit(send: Callable[[], object]) -> None:
    from django.db import transaction

    transaction.on_commit(send)
