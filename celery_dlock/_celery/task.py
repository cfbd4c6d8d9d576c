"""`SingletonTask`, the base class through which Celery reaches the rest of the package."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

from celery import Celery, Task, states
from celery.result import EagerResult
from celery.worker.consumer import Consumer

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import RECEIVED, ReceivedMessage
from celery_dlock._celery.calls import direct, sending, tracebacks, tracelog, unreadable
from celery_dlock._celery.calls.common import current_lease, execution_of
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.calls.local import LocalCall
from celery_dlock._celery.config.options import (
    Defaults,
    is_of_another_library,
    read_options,
    refuse_in_call,
)
from celery_dlock._celery.internals import headers, tracer
from celery_dlock._celery.internals.autoretry import as_in_the_body
from celery_dlock._celery.internals.subscriptions import allow_nested_unsubscribing
from celery_dlock._celery.locking import Locking
from celery_dlock._celery.results import Expected, Skipped
from celery_dlock._celery.types import TaskRequest
from celery_dlock._celery.worker.request import request_class
from celery_dlock._celery.worker.steps import Step
from celery_dlock._conditions.base import Body
from celery_dlock._core.header import Header
from celery_dlock._holder import Holder
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._leases.lease import Lease
from celery_dlock._process.runtime import runtime
from celery_dlock.errors import DuplicateTask, TaskSkipped


class SingletonTask(Defaults, Task):
    """A task of which only one call with the same key runs at a time."""

    # Users subclass this and set attributes on it, so private names have a prefix.
    _dlock_class: type[Locking] = Locking
    _dlock_guard: Callable[..., object] | None = None
    _dlock_track_started = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _inherit_from_app(cls)
        _guard(cls)

    @classmethod
    def bind(cls, app: Celery) -> Any:
        bound = super().bind(app)
        _guard(cls)
        if cls.run is not Task.run:  # An abstract class may leave options to its tasks.
            read_options(cls, cls._dlock_class.translate(cls))
            runtime_of(app).finders.add(cls._dlock_class.finder)
        if cls.track_started:
            # Celery would store STARTED before we lock, perhaps over another delivery's result.
            cls._dlock_track_started, cls.track_started = True, False
        cls.throws = tuple(dict.fromkeys((*cls.throws, DuplicateTask, TaskSkipped)))
        app.steps["worker"].add(Step)
        tracelog.install()
        tracer.omit_traceback_of(Expected)
        direct.install(app)
        return bound

    @property
    def lease(self) -> Lease:
        """The lease under which the body runs."""
        return current_lease()

    def keys_for(self, /, *args: object, **kwargs: object) -> list[str]:
        """The keys that a call with these arguments acquires."""
        return self._dlock.options.keys(args, kwargs, self._dlock.current_headers())

    def holders(self, /, *args: object, **kwargs: object) -> list[Holder]:
        """Who holds those keys now."""
        store = self._dlock.store
        return [holder for key in self.keys_for(*args, **kwargs) for holder in store.holders(key)]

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
        refuse_in_call(self, options)
        allow_nested_unsubscribing(self)
        publish = partial(super().apply_async, args, kwargs, shadow=shadow)
        options.update(producer=producer, link=link, link_error=link_error)
        call = sending.OutgoingCall(
            self._dlock, args or (), kwargs or {}, task_id, on_conflict, options
        )
        return call.send(publish, partial(headers.may_be_added, self, SingletonTask))

    def apply(
        self,
        args: Any = None,
        kwargs: Any = None,
        *rest: Any,
        on_conflict: str | None = None,
        **options: Any,
    ) -> Any:
        """As Celery's, with ``on_conflict`` as in `apply_async`."""
        refuse_in_call(self, options)
        if on_conflict is not None:
            header = sending.new_header(self._dlock, options.get("task_id"), on_conflict, options)
            options = dict(sending.with_header(header, options))
        result = super().apply(args, kwargs, *rest, **options)
        if isinstance(result.result, Skipped):
            return EagerResult(result.id, result.result.args[0], states.REVOKED)
        return result

    def delay_on_commit(self, /, *args: object, **kwargs: object) -> None:
        """Call `delay` once Django's transaction commits."""
        _on_commit(partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call `apply_async` once Django's transaction commits."""
        _on_commit(partial(self.apply_async, *args, **kwargs))

    def start_strategy(self, app: Celery, consumer: Consumer, **kwargs: Any) -> Any:
        self.Request = request_class(self.Request, consumer)  # type: ignore[assignment]
        return super().start_strategy(app, consumer, **kwargs)

    @cached_property
    def _dlock(self) -> Locking:
        return self._dlock_class(self, self._dlock_track_started)

    def _dlock_run(self, body: Body, args: Args, kwargs: Kwargs) -> object:
        request = cast(TaskRequest, self.request)
        # A task that calls itself still sees the request of the outer call.
        if request.called_directly or execution_of(request):
            return direct.call(self._dlock, body, args, kwargs)
        execution: Delivery | LocalCall
        if RECEIVED in (request.properties or ()):
            try:
                with as_in_the_body(self, request):
                    execution = Delivery(self._dlock, request)
            except Exception:
                unreadable.free_place(self.app, ReceivedMessage.of(request.properties).headers)
                raise
        else:
            header = Header.read(request.headers, request.id)
            with as_in_the_body(self, request):
                execution = LocalCall(self._dlock, request, header, args, kwargs)
        runtime.calls[id(request)] = execution
        return execution.run(body, args, kwargs)


def _inherit_from_app(cls: type[SingletonTask]) -> None:
    """``base=`` replaces the app's task class, which may set up a context or a tenant. Keep it.

    A task whose base has another task class among its ancestors has chosen that one instead.
    """
    if not isinstance(app := vars(cls).get("app"), Celery):
        return
    theirs = cast(type, app.Task)
    ancestors = (each for each in cls.__mro__ if issubclass(each, Task) and each is not Task)
    if not all(issubclass(each, SingletonTask) for each in ancestors):
        return
    if issubclass(theirs, SingletonTask) and cls.__bases__ != (SingletonTask,):
        return  # Its options would mix with those of the task's own base.
    if not (is_of_another_library(cls.__bases__[0]) or is_of_another_library(theirs)):
        cls.__bases__ = (*(base for base in cls.__bases__ if not issubclass(theirs, base)), theirs)
        cls.__bound__ = False  # Else it would share that class's stack of requests, if it has one.


def _guard(cls: type[SingletonTask]) -> None:
    """Put the lock around whatever ``__call__`` the class has, which may never call ours."""
    own = vars(cls).get("__call__")
    if own is not None and own is vars(cls).get("_dlock_guard"):
        return

    def guard(self: SingletonTask, /, *args: object, **kwargs: object) -> object:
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

    cls.__call__ = cls._dlock_guard = guard  # type: ignore[assignment,method-assign]


_guard(SingletonTask)


def _on_commit(send: Callable[[], object]) -> None:
    from django.db import transaction

    transaction.on_commit(send)
