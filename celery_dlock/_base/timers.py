"""Calls a function at a known time, so that a timed wait need not last until the next sweep."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress

from celery_dlock._base.clock import Clock

_IDLE = 10.0
#: A function waits for the store, so one thread can fall behind. One this late starts another.
_LATE = 0.02
_MOST_THREADS = 8


class Timers:
    """A thread starts with the first timer. Under gevent and eventlet it is a green one."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._timers: dict[Hashable, tuple[float, Callable[[], object]]] = {}
        self._threads = 0

    def set(self, name: Hashable, seconds: float, function: Callable[[], object]) -> None:
        """Of two timers with the same name, the earlier one stays."""
        due = self._clock.now() + seconds
        with self._changed:
            if name not in self._timers or due < self._timers[name][0]:
                self._timers[name] = due, function
                self._changed.notify_all()
            if not self._threads:
                self._add_thread()

    def _add_thread(self) -> None:
        threading.Thread(target=self._run, name="celery_dlock timers", daemon=True).start()
        self._threads += 1

    def _run(self) -> None:
        try:
            while function := self._next():
                function()
        except BaseException:
            with self._changed:
                self._threads -= 1
            raise

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            # It stays for a moment, since a new thread would have to connect again.
            while self._changed.wait_for(lambda: self._timers, _IDLE):
                name = min(self._timers, key=lambda name: self._timers[name][0])
                if (left := self._timers[name][0] - self._clock.now()) <= 0:
                    if left < -_LATE and len(self._timers) > 1 and self._threads < _MOST_THREADS:
                        with suppress(RuntimeError):  # No thread starts while Python exits.
                            self._add_thread()
                    return self._timers.pop(name)[1]
                self._changed.wait(left)
            self._threads -= 1
            return None
