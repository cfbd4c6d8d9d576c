"""Ends a parked call as REVOKED, with no worker's help where its message is safe to read."""

from collections.abc import Sequence
from typing import Any

import click
from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from kombu import serialization
from kombu.exceptions import ContentDisallowed, DecodeError

from celery_dlock._cli.terminal import warn
from celery_dlock._locking.ticket import Waiter
from celery_dlock._tasks import results
from celery_dlock._tasks.courier import courier_of
from celery_dlock._tasks.parcel import Parcel

#: Whoever can write to the backend must not be able to run code in an operator's shell.
_PLAIN_DATA = {"application/json", "application/x-msgpack", "application/x-yaml"}
_LONG_AGO = "2000-01-01T00:00:00+00:00"


def revoke(app: Any, waiter: Waiter) -> None:
    """Raises `ValueError` if the message is at fault."""
    task = app.tasks.get(waiter.ticket.task_name) or app.Task()
    if results.stored_state(task, waiter.ticket.task_id) in (states.SUCCESS, states.FAILURE):
        return  # This is a spare copy of a call that has ended.
    parcel = Parcel.unpack(waiter.parcel)
    contents = _contents(parcel)
    if contents is None:
        courier_of(app).publish(_spent(parcel))
    route = {"exchange": parcel.route.exchange, "routing_key": parcel.route.routing_key}
    request = Context({**parcel.properties, **parcel.headers, **(contents or {})})
    request.update(id=waiter.ticket.task_id, delivery_info=route)
    try:
        results.skip(task, request, TaskRevokedError("revoked by celery dlock flush"))
    except Exception as error:  # Each result backend has errors of its own.
        raise click.ClickException(f"storing REVOKED failed: {error!r}") from None


def tell_monitors(app: Any, task_ids: Sequence[str]) -> None:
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


def _contents(parcel: Parcel) -> dict[str, Any] | None:
    """The call's arguments and canvas, or ``None`` if only a worker may decode them."""
    try:
        body = serialization.loads(
            parcel.body, parcel.content_type, parcel.content_encoding, accept=_PLAIN_DATA
        )
    except (ContentDisallowed, DecodeError):
        return None
    if isinstance(body, dict):  # Protocol 1.
        return body
    args, kwargs, canvas = body
    return {"args": args, "kwargs": kwargs, **(canvas or {})}


def _spent(parcel: Parcel) -> Parcel:
    """For a worker to end its workflow. Expired, it can't run even if the task has no lock now."""
    expired = parcel._replace(headers={**parcel.headers, "expires": _LONG_AGO})
    return expired.amended(reason="revoked")
