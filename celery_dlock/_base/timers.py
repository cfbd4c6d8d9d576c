"""Calls a function at a known time, so that a timed wait need not last until the next sweep."""

import threading
from collections.abc import Callable, Hashable

from celery_dlock._base.clock import Clock

_IDLE = 10.0


class Timers:
    """The thread starts with the first timer. Under gevent and eventlet it is a green one."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._timers: dict[Hashable, tuple[float, Callable[[], object]]] = {}
        self._running = False

    def set(self, name: Hashable, seconds: float, function: Callable[[], object]) -> None:
        """Of two timers with the same name, the earlier one stays."""
        due = self._clock.now() + seconds
        with self._changed:
            if name not in self._timers or due < self._timers[name][0]:
                self._timers[name] = due, function
                self._changed.notify()
            if not self._running:
                threading.Thread(target=self._run, name="celery_dlock timers", daemon=True).start()
                self._running = True

    def _run(self) -> None:
        try:
            while function := self._next():
                function()
        except BaseException:
            self._running = False
            raise

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            # It stays for a moment, since a new thread would have to connect again.
            while self._timers or self._changed.wait(_IDLE) or self._timers:
                name = min(self._timers, key=lambda name: self._timers[name][0])
                if (left := self._timers[name][0] - self._clock.now()) <= 0:
                    return self._timers.pop(name)[1]
                self._changed.wait(left)
            self._running = False
            return None
