"""The sender's part: it adds our header, and lets the task's conditions have their say."""

import math
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property, partial
from typing import Any, cast

from kombu import Producer
from kombu.utils.uuid import uuid

from celery_dlock._celery import sentry
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.calls import collecting
from celery_dlock._celery.calls.capture import Capturing
from celery_dlock._celery.calls.common import execution_of
from celery_dlock._celery.calls.late import LateProducer
from celery_dlock._celery.locking import Locking
from celery_dlock._celery.results import unix_time
from celery_dlock._celery.types import TaskRequest
from celery_dlock._conditions.base import Parcel, Send, Timing
from celery_dlock._core.header import HEADER, Header
from celery_dlock._core.ids import token
from celery_dlock._keys.maker import Args, Headers, Kwargs
from celery_dlock._leases.scope import current_scope
from celery_dlock._process.asyncio_scope import held_by_current_task
from celery_dlock._process.store import Store
from celery_dlock.errors import ConfigurationError, DlockError

#: The keyword arguments of ``apply_async``, which Celery passes on to the broker's client.
CeleryOptions = Mapping[str, Any]
#: Set on a request whose retry has taken over the reservation: that retry's keys.
RESERVED_AGAIN = "dlock_reserved_again"


def new_header(
    locking: Locking, task_id: str | None, on_conflict: object, options: CeleryOptions
) -> Header:
    """A retry brings its old header, and keeps only the policy from it."""
    policy = ""
    if on_conflict is not None:
        try:
            policy = locking.options.under(on_conflict).policy.name
        except ConfigurationError as error:
            raise ConfigurationError(f"task {locking.task.name}: {error}") from None
    elif task_id:
        policy = Header.read(options.get("headers"), task_id).on_conflict
    return Header(task_id or uuid(), token(), time.time(), on_conflict=policy)


def with_header(header: Header, options: CeleryOptions) -> CeleryOptions:
    # A copy, because beat uses one dict for every tick.
    headers = {**(options.get("headers") or {}), HEADER: header.as_stored()}
    return {**options, "task_id": header.id, "headers": headers}


class _HeaderRouter:
    """Adds our header after routing, so that it does not replace those of the route."""

    def __init__(self, router: Any) -> None:
        self._router = router

    def route(self, options: dict[str, Any], *args: object, **kwargs: object) -> dict[str, Any]:
        theirs = dict(options.pop("headers", None) or {})  # Another base class may have added some.
        ours = {HEADER: theirs.pop(HEADER)} if HEADER in theirs else {}
        given = {**options, "headers": theirs} if theirs else options
        routed = self._router.route(given, *args, **kwargs)
        return {**routed, "headers": {**(routed.get("headers") or {}), **ours}}


class OutgoingCall:
    """See `Outgoing`."""

    def __init__(
        self,
        locking: Locking,
        args: Args,
        kwargs: Kwargs,
        task_id: str | None,
        on_conflict: object,
        celery_options: dict[str, Any],
    ) -> None:
        self._locking, self._task = locking, locking.task
        self.task_name, self.options = locking.task.name, locking.options
        self.args, self.kwargs, self.celery_options = args, kwargs, celery_options
        self.has_id, self.has_policy = bool(task_id), on_conflict is not None
        self.header = new_header(locking, task_id, on_conflict, celery_options)
        self.intercept: Callable[[Parcel], bool] | None = None
        self._headers: Headers = celery_options.get("headers") or {}

    def send(self, publish: Callable[..., object], may_change: Callable[[], bool]) -> object:
        """``publish`` is Celery's ``apply_async``, which lacks only its options.

        ``may_change`` says whether other code can still add to the message's headers.
        """
        if self.has_policy and (chosen := self.options.under(self.header.on_conflict)).policy.parks:
            self.store.check(self.task_name, chosen)
        if self.is_eager:
            self._headers = self._locking.current_headers(self._headers)
        if not self.has_id:  # A step of a workflow is sent anyway, so that a worker can fail it.
            self.keys = self.options.keys(self.args, self.kwargs, self._headers)
            if self.options.needs:
                self.options.needs.check(self.args, self.kwargs, self.keys, self._headers)
        if self.options.collect:
            collecting.label(self, cast(TaskRequest, self._task.request))
        leases = current_scope().held() + held_by_current_task()
        self._held = {held.name.key for held in leases}
        if self._needs_final_keys and (self._route_may_add_headers or may_change()):
            return self._send_late(publish)
        return self._under_conditions(partial(self._publish, publish))

    @property
    def _needs_final_keys(self) -> bool:
        options = self.options
        if self.is_eager or not options.inputs.headers:
            return False
        if options.ordered:  # A retry brings its headers, and its countdown must not be routed.
            return not self.earlier.rank
        return bool(options.dedupe or options.policy.cancels or self._held)

    def _under_conditions(self, send: Send) -> object:
        if self._held and not self._held.isdisjoint(self.keys):
            self.header = self.header._replace(from_holder=True)
        check_in = sentry.CheckIn(self._headers)
        send = partial(check_in.pass_on, send)
        for condition in reversed(self._locking.conditions):
            send = partial(condition.when_sent, self, send)
        with check_in:
            sent = send()
        if self.header.reserved and (request := self._task.request).id == self.header.id:
            setattr(request, RESERVED_AGAIN, self.keys)
        return sent

    def _send_late(self, publish: Callable[..., object]) -> object:
        """Celery carries on after a call that was not sent, so that its signals come in pairs."""
        #: What the caller gets for such a call: a pending call's result, or an error.
        instead: list[object] = []

        def handle(producer: Producer, body: Any, options: dict[str, Any]) -> bool:
            try:
                outcome = self._send_finished(producer, body, options)
            except DlockError as error:
                if late.is_put_off:
                    raise
                outcome = error
            instead[:] = [] if outcome is None else [outcome]
            return not instead

        options = self._final_options()
        late = LateProducer(self._task.app, self._take_producer(options), handle)
        try:
            result = publish(**options | {"producer": late})
        finally:
            late.give_back()
        if not instead:
            return result
        if (parent := self._task.app.current_worker_task) and result in parent.request.children:
            parent.request.children.remove(result)
        if isinstance(instead[0], DlockError):
            raise instead[0]
        return instead[0]

    def _send_finished(self, producer: Producer, body: Any, options: dict[str, Any]) -> object:
        """``None`` if it was sent."""
        self._headers = options["headers"]
        if (
            not self.options.ordered
            and (found := Header.read(self._headers, self.header.id)).sending
        ):
            self.header = found  # Beat may have marked it as a repeated tick.
        self.header = self.header._replace(id=options.get("correlation_id") or self.header.id)
        if isinstance(body, tuple):  # Another base class may have changed the arguments too.
            self.args, self.kwargs = body[:2]
        vars(self).pop("keys", None)

        def publish() -> None:
            options["headers"][HEADER] = self.header.as_stored()
            through = Capturing(producer, self) if self.intercept else producer
            through.publish(body, **options)

        return self._under_conditions(publish)

    @cached_property
    def keys(self) -> list[str]:
        try:
            return self.options.keys(self.args, self.kwargs, self._headers)
        except Exception:  # An error here would lose a retry. The worker will meet it again.
            return []

    @property
    def peers(self) -> str:
        return self.options.peers(self.task_name, self._headers)

    @cached_property
    def store(self) -> Store:
        return self._locking.store

    @property
    def broker(self) -> str:
        return runtime_of(self._task.app).publisher.broker

    @property
    def earlier(self) -> Header:
        running = execution_of(self._task.request)
        if running and running.call.header.id == self.header.id:
            return running.call.header
        # Celery retries for a lost worker from the main process, with the old message's headers.
        is_retry = self.celery_options.get("retries")
        return Header.read(self.celery_options.get("headers") if is_retry else None, self.header.id)

    @property
    def is_eager(self) -> bool:
        return bool(self._task.app.conf.task_always_eager)

    @property
    def timing(self) -> Timing:
        options = self.celery_options
        due = self._from_now(options.get("countdown") or options.get("eta") or 0)
        expires = options.get("expires", self._task.expires)
        return Timing(max(due, 0), math.inf if expires is None else self._from_now(expires))

    def _from_now(self, moment: str | datetime | float) -> float:
        if isinstance(moment, str | datetime):
            return unix_time(moment, self._task.app.timezone) - time.time()
        return float(moment)

    def _publish(self, publish: Callable[..., object]) -> object:
        options = self._final_options()
        if self.intercept is None:
            return publish(**options)
        with self._task.app.producer_or_acquire(self._take_producer(options)) as producer:
            return publish(**options | {"producer": Capturing(producer, self)})

    @property
    def _route_may_add_headers(self) -> bool:
        """Celery uses the headers of a route only for a call that has none."""
        options = self.celery_options
        has_routes = options.get("router") or self._task.app.conf.task_routes
        return bool(has_routes) and options.get("headers") is None and not self.is_eager

    def _final_options(self) -> dict[str, Any]:
        options = dict(with_header(self.header, self.celery_options))
        if self._route_may_add_headers:
            options["router"] = _HeaderRouter(options.get("router") or self._task.app.amqp.router)
        return options

    def _take_producer(self, options: dict[str, Any]) -> Producer | None:
        """The caller's own, if it gave one or a connection."""
        if connection := options.pop("connection", None):
            return self._task.app.amqp.Producer(connection, auto_declare=False)
        return cast("Producer | None", options.pop("producer", None))
