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
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._core.header import Header
from celery_dlock._core.ids import token
from celery_dlock._runtime import runtime
from celery_dlock.errors import DlockError


def free_place(app: Celery, headers: Mapping[str, object]) -> None:
    header = Header.read(headers, str(headers.get("id")))
    if header.entry and header.needs:
        with suppress(DlockError):  # Then it is woken again, and that is the next try.
            line = runtime_of(app).store().line
            line.dispatcher.remove(header.needs, header.entry, for_good=True)
            line.pass_turn([need for need in header.needs if need.has_turns], header.turn or "none")


@signals.task_unknown.connect
@signals.task_rejected.connect
def _on_refused(sender: ConnectedConsumer, message: Message, **_: object) -> None:
    """This is the event loop, which must not wait for the store."""
    if isinstance(message.headers, dict):
        runtime.timers.set(token(), 0, partial(free_place, sender.app, message.headers))
