"""Frees the place of a woken message that a worker can't make a locked call of.

Its task may be unknown or no longer locked, or its arguments may give no key. An ordered call would
otherwise be woken again and again, and hold up its line for ever.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from celery import Celery, signals
from kombu import Message

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._core.header import Header
from celery_dlock._core.holders import holder_of
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._runtime import runtime
from celery_dlock._store import Store
from celery_dlock._waitlist.dispatch import waitlist_of
from celery_dlock._waitlist.waiter import Waiter, read
from celery_dlock.errors import DlockError


def free_place(app: Celery, headers: Mapping[str, object], refused: Message | None = None) -> None:
    header = Header.read(headers, str(headers.get("id")))
    if not (header.entry and header.needs):
        return
    with suppress(DlockError):  # Then it is woken again, and that is the next try.
        if not (store := runtime_of(app).store()).can_park:
            return
        waitlist, left = waitlist_of(store.backend), []
        for need in header.needs:
            for entry in waitlist.find(need.name, header.entry):
                if _is_own(read(entry, need.key), header, refused):
                    waitlist.remove(need.name, entry.id)
                    left.append(need.name)
        turns = [need for need in header.needs if _has_turn(store, need, header)]
        for name in sorted(set(left) - store.line.pass_turn(turns, header.turn)):
            store.line.wake(name)


def _is_own(waiter: Waiter | None, header: Header, refused: Message | None) -> bool:
    """Anyone may have written a refused message. It counts only if it is the one that waited."""
    if waiter is None or (waiter.info.id, waiter.info.task_id) != (header.entry, header.id):
        return False
    if refused is None:
        return True
    with suppress(ValueError, LookupError):
        stored, body = StoredMessage.unpack(waiter.message), refused.body or b""
        if isinstance(body, str):  # py-amqp has decoded it.
            body = body.encode(refused.content_encoding or "utf-8")
        return (stored.content_type, stored.body) == (refused.content_type, body)
    return False


def _has_turn(store: Store, need: Need, header: Header) -> bool:
    tenures = store.backend.inspect(need.name) if header.turn and need.has_turns else ()
    holders = (holder_of(tenure) for tenure in tenures if tenure.owner == header.turn)
    return any((holder.state, holder.task_id) == ("turn", header.id) for holder in holders)


@signals.task_unknown.connect
@signals.task_rejected.connect
def _on_refused(sender: ConnectedConsumer, message: Message, **_: object) -> None:
    """This is the event loop, which must not wait for the store."""
    if isinstance(message.headers, dict):
        runtime.timers.set(token(), 0, partial(free_place, sender.app, message.headers, message))
