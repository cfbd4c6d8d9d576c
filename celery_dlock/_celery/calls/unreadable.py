"""Frees the place of a woken message that a worker can't make a locked call of.

Its body may not be decoded or verified, its task may be unknown or no longer locked, or its
arguments may give no key. It would otherwise be sent again and again, and an ordered call would
hold up its line for ever.

A call whose task is unknown is not ended, since a deploy may only have renamed the task.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from celery import Celery, signals
from kombu import Message

from celery_dlock._admission import changes, transitions
from celery_dlock._admission.arrival import Place
from celery_dlock._admission.lines import ASIDE_RETRY
from celery_dlock._admission.waiter import UNKNOWN_TASK, Waiter
from celery_dlock._base.values import LONGEST
from celery_dlock._celery import internals
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.calls.arrival import note_broker, place_of
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._core.header import HEADER, Header
from celery_dlock._core.ids import token
from celery_dlock._process.runtime import runtime
from celery_dlock.errors import DlockError

_LONGEST_ASIDE = 600.0


def free_place(app: Celery, headers: Mapping[str, object], refused: Message | None = None) -> None:
    place = _place_in(headers)
    with suppress(DlockError):  # Then it is sent again, and that is the next try.
        if not (place.waiter and (store := runtime_of(app).store()).can_park):
            return
        if refused is None or _is_the_same(store.gate.message_of(place.waiter), refused):
            note_broker(app, store, place)
            store.gate.leave(place, in_any_state=True)
        elif refused.errors:  # Its body is still compressed, so only the version can vouch for it.
            store.gate.leave(place)


def _place_in(headers: Mapping[str, object]) -> Place:
    """Under protocol 1 the task's id is in the body, which may be what can't be read."""
    ours = headers.get(HEADER)
    task_id = headers.get("id") or (ours.get("id") if isinstance(ours, dict) else "")
    return place_of(Header.read(headers, str(task_id)))


def _is_the_same(parked: bytes, refused: Message) -> bool:
    """Anyone may have written a refused message. It counts only if it is the one that waited."""
    with suppress(ValueError, LookupError):
        stored, body = StoredMessage.unpack(parked), refused.body or b""
        if isinstance(body, str):  # py-amqp has decoded it.
            body = body.encode(refused.content_encoding or "utf-8")
        return (stored.content_type, stored.body) == (refused.content_type, body)
    return False


@signals.task_unknown.connect
@signals.task_rejected.connect
def on_refused(sender: ConnectedConsumer, message: Message, **_: object) -> None:
    """This is the event loop, which must not wait for the store."""
    if isinstance(message.headers, dict):
        runtime.timers.set(token(), 0, partial(free_place, sender.app, message.headers, message))


def watch_decoding(consumer: ConnectedConsumer) -> None:
    """Celery acknowledges a message that it can't decode, and sends no signal."""
    internals.after_decode_error(consumer, partial(on_refused, consumer))


def watch_unknown_tasks(consumer: ConnectedConsumer) -> None:
    """Celery would store FAILURE for such a call, though the store still has it."""

    def takes(message: Message) -> bool:
        waiter = _place_in(message.headers).waiter
        if not (waiter and waiter.task_name == message.headers.get("task")):
            return False
        if waiter.reason not in ("", "due", UNKNOWN_TASK):  # It was sent only to be ended.
            return False
        runtime.timers.set(token(), 0, partial(_keep_aside, consumer.app, waiter))
        return True

    internals.intercept_unknown_tasks(consumer, takes)


def _keep_aside(app: Celery, waiter: Waiter) -> None:
    """Later calls pass it. So an ordered one runs only if an operator says so."""
    again_in = min(changes.silence_seconds(waiter, ASIDE_RETRY), _LONGEST_ASIDE)
    move = transitions.dismissal(
        waiter, UNKNOWN_TASK, again_in=LONGEST if waiter.is_ordered else again_in
    )
    problem = (
        f"{waiter.task_name}[{waiter.task_id}] is kept aside, since this worker does not know its "
        "task. See `celery dlock move` and `celery dlock flush`"
    )
    with suppress(DlockError):  # Then it is sent again, and that is the next try.
        if (store := runtime_of(app).store()).can_park:
            note_broker(app, store, Place(waiter))
            store.gate.lines.move(
                [move._replace(problem="" if waiter.reason == UNKNOWN_TASK else problem)]
            )
            store.gate.lines.try_to_advance([*waiter.lines, *changes.lines_freed_by(waiter)])


def on_returned(consumer: ConnectedConsumer, headers: Mapping[str, object]) -> None:
    """The broker has got the message back, and may drop it for its delivery limit."""

    def leave_to_the_broker() -> None:
        with suppress(DlockError):
            runtime_of(consumer.app).store().gate.leave_to_the_broker(place)

    if (place := _place_in(headers)).waiter:
        runtime.timers.set(token(), 0, leave_to_the_broker)
