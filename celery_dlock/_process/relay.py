"""Carries events to code that may block, away from the threads that hold and renew leases."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from celery_dlock._base.native import WakeUp, mutex, start_thread
from celery_dlock._core.events import Event, logger

ROOM = 10_000


class Relay:
    """A bounded queue with a real thread of its own, which the first event starts."""

    _overflowed: bool

    def __init__(self, name: str, deliver: Callable[[Event], object]) -> None:
        self._name, self._deliver = name, deliver
        self.reset()

    def put(self, event: Event) -> None:
        if len(self._queue) < ROOM:
            self._append(event)
        elif not self._overflowed:
            self._overflowed = True
            logger.warning("Events for %s are dropped, since %d are waiting", self._name, ROOM)

    def when_delivered(self) -> WakeUp | None:
        """A wake-up that comes once all events so far are delivered. ``None`` if they are."""
        if not self._queue:
            return None
        self._append(wake_up := WakeUp())
        return wake_up

    def reset(self) -> None:
        self._queue: deque[Event | WakeUp] = deque()
        self._wake_up, self._guard = WakeUp(), mutex()
        self._started = self._overflowed = False

    def _append(self, item: Event | WakeUp) -> None:
        self._queue.append(item)
        with self._guard:
            if not self._started:
                start_thread(self._run)
                self._started = True
        self._wake_up.send()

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
                item.send()
            else:
                self._deliver(item)
        except BaseException:  # This thread must outlive `sys.exit()`, and a broken log handler.
            with suppress(Exception):
                logger.exception("Delivery to %s failed on %s", self._name, item)
