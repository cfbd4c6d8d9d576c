"""What the worker's main process does for a message: the hooks that the body can't reach."""

import time
from datetime import datetime, timedelta, timezone
from typing import Any
from uuid import UUID

from billiard.einfo import ExceptionInfo
from celery.concurrency.base import BasePool
from celery.exceptions import InvalidTaskError
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu import Message
from kombu.utils.imports import symbol_by_name

from celery_dlock._admission.transitions import token_in
from celery_dlock._celery import internals
from celery_dlock._celery.broker.messages import RECEIVED, Route
from celery_dlock._celery.broker.source import SOURCE, Source, end_trip
from celery_dlock._celery.internals.revocations import Revocations
from celery_dlock._celery.locking import locking_of
from celery_dlock._celery.results import NotStarted, SentAway, Skipped
from celery_dlock._celery.worker.children import monitor_of
from celery_dlock._celery.worker.direct.message import DirectMessage
from celery_dlock._celery.worker.rate_limit import RateLimit
from celery_dlock._core.header import HEADER, Header
from celery_dlock._core.ids import token


class LockingRequest(Request):
    _dlock_rate_limit: RateLimit | None = None
    _dlock_greenlet_cancelled = False

    def __init__(self, message: Message, *args: Any, **options: Any) -> None:
        redelivered = end_trip(message.headers)
        # Under protocol 1, these are what Celery has made of the body.
        headers = options.get("headers") or message.headers
        _check(headers)
        source = Source(*message.delivery_info.get(SOURCE, ()))
        header = Header.read(message.headers, headers["id"])
        if header.reason == "revoked":  # Celery would discard it and leave its chain pending.
            options["headers"] = {**headers, "expires": None}
        elif header.delay and not source.at_eta_limit:
            eta = datetime.now(timezone.utc) + timedelta(seconds=header.delay)
            options["headers"] = {**headers, "eta": eta.isoformat()}
        try:
            super().__init__(message, *args, **options)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            # Celery rejects a message for this error. Any other stops the worker, and the next.
            raise InvalidTaskError(f"a header or the body is malformed: {error!r}") from error
        self._dlock_attach(message, headers.get("eta"), source, redelivered)

    def dlock_adopt(self) -> float:
        """For a request that was made without our ``__init__``. Returns the pause that it owes."""
        message: Message = self.message
        source = Source(*message.delivery_info.get(SOURCE, ()))
        self._dlock_attach(message, self.request_dict.get("eta"), source, end_trip(message.headers))
        return 0 if source.at_eta_limit else Header.read(message.headers, self.id).delay

    def _dlock_attach(
        self, message: Message, eta: object, source: Source, redelivered: bool
    ) -> None:
        own_token, handover = token(), None
        if isinstance(message, DirectMessage):
            if handover := message.woken.handover:  # Its turn may serve as its lease.
                own_token = token_in(message.woken.message.headers[HEADER]["turn"])
            message.belongs_to(self)
            internals.acknowledge_at_once(self, message)
        if redelivered:
            self.delivery_info["redelivered"] = True
        self._restore_route(Route.read(message.headers))
        content = (message.body, message.content_type, message.content_encoding)
        as_sent = {**message.headers, "eta": eta}
        revoked = Revocations.known() if locking_of(self.task).options.collect else None
        received = (own_token, time.time(), as_sent, *content, tuple(source), handover, revoked)
        # Not a header, which Celery would copy into a retry.
        self.request_dict["properties"] = {**self.request_dict["properties"], RECEIVED: received}

    def _restore_route(self, route: Route | None) -> None:
        """The body and `retry` see the route of the first delivery. The transport keeps its own."""
        info = self.delivery_info
        if route and not info["exchange"] and info["routing_key"] == route.queue:
            info["exchange"], info["routing_key"] = route.exchange, route.routing_key

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        if self._dlock_rate_limit:
            self._dlock_rate_limit.on_accepted(self)
        super().on_accepted(*args, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            monitor_of(self.task.app).on_time_limit(self)
        super().on_timeout(soft, timeout)

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        monitor_of(self.task.app).keep_watching(self)
        super().terminate(*args, **kwargs)

    def cancel(self, pool: BasePool, *args: Any, **kwargs: Any) -> None:
        monitor_of(self.task.app).keep_watching(self)
        results = locking_of(self.task).results
        internals.keep_error(self, lambda: results.has_failed(self.id, self.time_start or 0))
        self._dlock_greenlet_cancelled = bool(pool.is_green and self.time_start)
        try:
            super().cancel(pool, *args, **kwargs)
        except (AssertionError, RuntimeError):
            # A signal may land in eventlet's hub, which can wait neither for the killed greenlet to
            # release its keys, nor for the result backend. The error would leave the other requests
            # running.
            if not self._dlock_greenlet_cancelled:
                raise

    def acknowledge(self) -> None:
        # Celery takes a greenlet that it has killed for a success, and would lose the message.
        if not self._dlock_greenlet_cancelled:
            super().acknowledge()

    def on_failure(self, exc_info: ExceptionInfo, *args: Any, **kwargs: Any) -> None:
        # Monitors read events, and Celery sends none after `Ignore`. Sent from here, ours follow
        # task-started.
        error = getattr(exc_info.exception, "exc", None) or exc_info.exception
        if isinstance(error, Skipped):
            self.send_event("task-revoked", terminated=False, signum=None, expired=False)
        elif isinstance(error, SentAway):
            self.send_event("task-retried", exception=str(error), traceback="")
        else:  # First, since Celery may now requeue the message.
            monitor_of(self.task.app).release_if_dead(self)
        try:
            super().on_failure(exc_info, *args, **kwargs)
        finally:
            monitor_of(self.task.app).on_failure_stored(self)
        if self._dlock_rate_limit and isinstance(error, NotStarted):
            self._dlock_rate_limit.refund(self)


def request_class(theirs: str | type[Request], consumer: Consumer) -> type[LockingRequest]:
    """A task's own ``Request`` class, with our hooks added."""
    ours: type[LockingRequest] = symbol_by_name(theirs)  # type: ignore[arg-type]
    if "_dlock_rate_limit" not in vars(ours):  # It has been made already if the worker reconnects.
        ours = type(ours.__name__, (LockingRequest, ours), {})
    ours._dlock_rate_limit = RateLimit(consumer)
    return ours


def _check(headers: dict[str, Any]) -> None:
    """Refuse what Celery would accept here, and then fail on in the worker's main process."""
    if not isinstance(headers.get("id"), str | int | UUID):
        raise InvalidTaskError(f"header 'id' is {headers.get('id')!r}, not a task id")
    match headers.get("timelimit") or (None, None):
        case [None | int() | float(), None | int() | float()]:
            pass
        case other:
            raise InvalidTaskError(f"header 'timelimit' is {other!r}, not a pair of numbers")
    names = headers.get("stamped_headers") or []
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InvalidTaskError(f"header 'stamped_headers' is {names!r}, not a list of names")
    if names and not isinstance(headers.get("stamps") or {}, dict):
        raise InvalidTaskError(f"header 'stamps' is {headers['stamps']!r}, not a map")
