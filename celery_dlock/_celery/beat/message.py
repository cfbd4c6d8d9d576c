"""Publishes a tick through the scheduler's own methods, with one identity however often it goes.

A repeat has the task id and the ``sending`` of the first message, and both say that there may be
a copy. So a locked task leaves a done marker for the first, and drops the second. The
repeat of an ordered task is dropped sooner, when it is to be parked.
"""

import threading
from collections.abc import Callable
from typing import cast

from celery import Celery, signals
from celery.beat import ScheduleEntry
from kombu.exceptions import OperationalError
from kombu.utils.uuid import uuid

from celery_dlock._celery.beat.record import Tick
from celery_dlock._celery.calls.capture import TICK
from celery_dlock._celery.internals import beat as internals
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._core.events import logger
from celery_dlock._core.header import HEADER, Header
from celery_dlock._core.options import Options
from celery_dlock.errors import BackendUnavailable

Apply = Callable[[ScheduleEntry], object]


class TickMessage:
    """See `Message`. ``send`` is the scheduler's method, which is to end up in `apply`."""

    def __init__(self, app: Celery, entry: ScheduleEntry, send: Apply) -> None:
        self._entry, self._send = entry, send
        chosen: str | None = (entry.options or {}).get("task_id")
        options = _options_of(app, entry)
        # ``dedupe_on_send`` does not apply to a call that comes with an id.
        self.task_id = chosen or (None if options and options.dedupe else uuid())
        self._is_ordered = bool(options and options.ordered)
        self.result: object = None
        self._is_first, self._undelivered = True, False

    def publish(self, task_id: str | None, tick: Tick, on_id: Callable[[str], None]) -> bool:
        self.task_id, thread = task_id, threading.get_ident()

        def label(sender: str, headers: dict[str, object], body: object, **_: object) -> None:
            if sender != self._entry.task or threading.get_ident() != thread:
                return
            fields = body if isinstance(body, dict) else headers  # Protocol 1 has it in the body.
            if self.task_id is None:
                self.task_id = str(fields["id"])
                on_id(self.task_id)
            header = Header.read(headers, self.task_id)
            if fields["id"] != self.task_id:
                return
            if self._is_ordered:
                headers[TICK] = tick.sending
            if not header.since:  # Otherwise its place in line goes by the ``sending`` it chose.
                headers[HEADER] = header._replace(sending=tick.sending, copied=True).as_stored()

        if tick.unconfirmed:
            signals.before_task_publish.connect(label, weak=False)
        try:
            self.result = self._send(self._entry)
        except Exception:
            logger.exception("A tick of %r was not sent", self._entry.name)
        finally:
            signals.before_task_publish.disconnect(label)
        return not self._undelivered

    def apply(self, entry: ScheduleEntry, apply_async: Apply) -> object:
        """A scheduler may send several messages for a tick. The id is for the first of them."""
        if self._is_first and self.task_id:
            options = {**(entry.options or {}), "task_id": self.task_id}
            entry = internals.altered(entry, options=options)
        self._is_first = False
        try:
            return apply_async(entry)
        except Exception as error:
            # Any other error would only come again, so the tick is over, as it is in Celery.
            passing = (OperationalError, ConnectionError, TimeoutError, BackendUnavailable)
            self._undelivered = isinstance(error.__context__, passing)
            raise


def _options_of(app: Celery, entry: ScheduleEntry) -> Options | None:
    task = app.tasks.get(cast(str, entry.task))
    return locking_of(task).options if task is not None and is_locked(task) else None
