"""Ends a parked call as REVOKED, with no worker's help where its message is safe to read."""

from collections.abc import Sequence
from typing import Any

import click
from celery import Celery, states
from celery.exceptions import TaskRevokedError
from kombu import serialization
from kombu.exceptions import ContentDisallowed, DecodeError

from celery_dlock._admission.waiter import Waiter
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.results import Results
from celery_dlock._celery.types import TaskRequest
from celery_dlock._cli.terminal import warn

#: Whoever can write to the backend must not be able to run code in an operator's shell.
_PLAIN_DATA = {"application/json", "application/x-msgpack", "application/x-yaml"}
_LONG_AGO = "2000-01-01T00:00:00+00:00"


def revoke(app: Celery, waiter: Waiter, message: StoredMessage) -> None:
    """Raises `ValueError` if the message is at fault."""
    results = Results(app.tasks.get(waiter.task_name) or app.Task())
    if results.state(waiter.task_id) in (states.SUCCESS, states.FAILURE):
        return  # This is a spare copy of a call that has ended.
    contents = _contents(message)
    if contents is None:
        runtime_of(app).publisher.publish(_spent(message))
    route = {"exchange": message.route.exchange, "routing_key": message.route.routing_key}
    request = TaskRequest({**message.properties, **message.headers, **(contents or {})})
    request.update(id=waiter.task_id, delivery_info=route)
    try:
        results.store_skipped(request, TaskRevokedError("revoked by celery dlock flush"))
    except Exception as error:  # Each result backend has errors of its own.
        raise click.ClickException(f"storing REVOKED failed: {error!r}") from None


def tell_monitors(app: Celery, task_ids: Sequence[str]) -> None:
    """They read events, not results, and would show RETRY for ever."""
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            with app.events.Dispatcher(connection, buffer_while_offline=False) as events:
                for id in task_ids:
                    events.send(
                        "task-revoked", uuid=id, terminated=False, signum=None, expired=False
                    )
    except Exception as error:  # Each transport has errors of its own.
        warn(f"monitors were not told: {error}")


def _contents(message: StoredMessage) -> dict[str, Any] | None:
    """The call's arguments and canvas, or ``None`` if only a worker may decode them."""
    try:
        body = serialization.loads(
            message.body, message.content_type, message.content_encoding, accept=_PLAIN_DATA
        )
    except (ContentDisallowed, DecodeError):
        return None
    if isinstance(body, dict):  # Protocol 1.
        return body
    args, kwargs, canvas = body
    return {"args": args, "kwargs": kwargs, **(canvas or {})}


def _spent(message: StoredMessage) -> StoredMessage:
    """For a worker to end its workflow. Expired, it can't run even if the task has no lock now."""
    expired = message._replace(headers={**message.headers, "expires": _LONG_AGO})
    return expired.amended(reason="revoked")
