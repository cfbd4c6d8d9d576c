"""Carries events to code that may block, away from the threads that hold and renew leases."""

import atexit
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from celery.signals import worker_process_shutdown

from celery_dlock._core.events import Event, logger
from celery_dlock._native import WakeUp, mutex, start_thread

ROOM = 10_000
_PATIENCE = 2.0
_relays: list["Relay"] = []


class Relay:
    """A bounded queue with a real thread of its own, which the first event starts."""

    _overflowed: bool

    def __init__(self, name: str, deliver: Callable[[Event], object]) -> None:
        self._name, self._deliver = name, deliver
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # What is queued is the parent's to tell.
        _relays.append(self)

    def put(self, event: Event) -> None:
        if len(self._queue) < ROOM:
            self._append(event)
        elif not self._overflowed:
            self._overflowed = True
            logger.warning("Events for %s are dropped, since %d are waiting", self._name, ROOM)

    def mark(self) -> WakeUp | None:
        """A wake_up that rings once all that was put is delivered, or ``None`` if it is already."""
        if not self._queue:
            return None
        self._append(wake_up := WakeUp())
        return wake_up

    def _reset(self) -> None:
        self._queue: deque[Event | WakeUp] = deque()
        self._wake_up, self._guard = WakeUp(), mutex()
        self._started = self._overflowed = False

    def _append(self, item: Event | WakeUp) -> None:
        self._queue.append(item)
        with self._guard:
            if not self._started:
                start_thread(self._run)
                self._started = True
        self._wake_up.ring()

    def _run(self) -> None:
        while True:
            while self._queue:
                self._hand_on(self._queue[0])
                self._queue.popleft()  # Only now, so that an empty queue means all is delivered.
            self._overflowed = False
            self._wake_up.wait(3600)

    def _hand_on(self, item: Event | WakeUp) -> None:
        try:
            if isinstance(item, WakeUp):
                item.ring()
            else:
                self._deliver(item)
        except BaseException:  # This thread must outlive `sys.exit()`, and a broken log handler.
            with suppress(Exception):
                logger.exception("Delivery to %s failed on %s", self._name, item)


def flush(**_: object) -> None:
    """Wait, briefly, until the events so far are delivered."""
    deadline = time.monotonic() + _PATIENCE
    for wake_up in filter(None, [relay.mark() for relay in _relays]):
        wake_up.wait(deadline - time.monotonic())


atexit.register(flush)
worker_process_shutdown.connect(flush)  # A pool's child leaves by `os._exit`.
