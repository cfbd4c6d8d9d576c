"""What the worker's main process does for a message: the hooks that the body can't reach."""

import time
from datetime import datetime, timedelta, timezone
from typing import Any
from uuid import UUID

from celery.exceptions import InvalidTaskError
from celery.worker.request import Request

from celery_dlock._celery.broker.messages import RECEIVED, Route
from celery_dlock._celery.broker.source import SOURCE, Source
from celery_dlock._celery.results import Skipped, Waiting
from celery_dlock._celery.worker.children import wards
from celery_dlock._core.header import Header
from celery_dlock._core.holders import token


class LockingRequest(Request):
    def __init__(self, message: Any, *args: Any, **options: Any) -> None:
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
        self._restore_route(Route.read(message.headers))
        content = (message.body, message.content_type, message.content_encoding)
        received = {**message.headers, "eta": headers.get("eta")}
        received = (token(), time.time(), received, *content, tuple(source))
        # Not a header, which Celery would copy into a retry.
        self.request_dict["properties"] = {**self.request_dict["properties"], RECEIVED: received}

    def _restore_route(self, route: Route | None) -> None:
        """The body and `retry` see the route of the first delivery. The transport keeps its own."""
        info = self.delivery_info
        if route and not info["exchange"] and info["routing_key"] == route.queue:
            info.update(exchange=route.exchange, routing_key=route.routing_key)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            wards.doom(self)
        super().on_timeout(soft, timeout)

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        wards.doom(self)
        super().terminate(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        wards.doom(self)
        super().cancel(*args, **kwargs)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        # Monitors read events, and Celery sends none after `Ignore`. Sent from here, ours follow
        # task-started.
        error = getattr(exc_info.exception, "exc", None) or exc_info.exception
        if isinstance(error, Skipped):
            self.send_event("task-revoked", terminated=False, signum=None, expired=False)
        elif isinstance(error, Waiting):
            self.send_event("task-retried", exception=str(error), traceback="")
        else:
            wards.release_if_dead(self)  # First, since Celery may now requeue the message.
        return super().on_failure(exc_info, *args, **kwargs)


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
