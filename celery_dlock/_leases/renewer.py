"""The thread that renews a process's leases in one store, and repeats releases that failed.

Each store has its own, so a store that stops answering costs no lease in another.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from celery_dlock._base.clock import Clock
from celery_dlock._base.native import WakeUp, mutex, start_thread
from celery_dlock._core.events import logger
from celery_dlock._leases.lease import HeldLease, renew
from celery_dlock._leases.long_holds import LongHolds
from celery_dlock.backends._connections import go_first, is_green
from celery_dlock.backends._renewing import between_renewals
from celery_dlock.errors import BackendUnavailable

#: Leases in one request. Redis serves no one else meanwhile, and a hundred take it under 2 ms.
_BATCH = 100
REQUEST_PAUSE = 0.25
#: The thread ends after this long with nothing to do.
_IDLE = 60.0
_EXIT_PATIENCE = 3.0
_PAUSE = 1.0

#: Each with the time at which to give it up.
_Requests = deque[tuple[Callable[[], object], float]]


class _Attempt:
    """A request that the renewer makes, and that greenlets of other threads wait for."""

    def __init__(self, request: Callable[[], object]) -> None:
        self._request, self._is_done = request, False
        self.failure: Exception | None = None

    def run(self) -> None:
        try:
            self._request()
        except Exception as error:
            self.failure = error
        self._is_done = True

    def wait(self) -> None:
        while not self._is_done:
            time.sleep(0.002)  # No event works between a real thread and a greenlet.
        if self.failure:
            raise self.failure


class Renewer:
    def __init__(self, clock: Clock) -> None:
        self._now, self._long_holds = clock.now, LongHolds()
        self.reset()

    def reset(self) -> None:
        """Forget everything, as a forked process must."""
        self.leases: set[HeldLease] = set()
        self._requests: _Requests = deque()
        self._precautions: _Requests = deque()
        self._timed: dict[Callable[[], object], float] = {}
        self._wake_up = WakeUp()
        self._guard = mutex()
        self._started = self._finished = False
        self._alarm = math.inf
        #: No lease is due before then. And whether to go through them all the same.
        self._soonest, self._must_look = math.inf, False
        #: The thread's last attempt to open a connection of its own, and when it was last needed.
        self._connecting: _Attempt | None = None
        self._needed = -math.inf

    def connect(self, request: Callable[[], object]) -> None:
        """Call it before acquiring, since the server may have no connection left afterwards.

        Under gevent or eventlet the thread can't use the caller's connection. So it makes
        ``request`` once, which opens its own.
        """
        if not is_green() or self._finished:
            return
        with self._guard:
            # After a pause the server may have closed the connection.
            last = self._connecting if self._now() < self._needed + _PAUSE or self.leases else None
            self._needed = self._now()
            attempt = self._connecting = last if last and not last.failure else _Attempt(request)
        if attempt is not last:
            self._requests.appendleft((attempt.run, 0))
            self._wake_by(self._now())
        attempt.wait()

    def add(self, held: HeldLease) -> None:
        self.leases.add(held)
        if held.due < self._soonest:
            with self._guard:
                self._soonest = min(self._soonest, held.due)
        self._wake_by(held.due)

    def remove(self, held: HeldLease) -> None:
        self.leases.discard(held)
        self._long_holds.record(held, self._now())

    def later(self, request: Callable[[], object], patience: float) -> None:
        """Call ``request`` until the store answers it, for ``patience`` seconds at most."""
        self._requests.append((request, self._now() + patience))
        self._wake_by(self._now())

    def last(self, request: Callable[[], object], patience: float) -> None:
        """As `later`, but behind all of those. For undoing a request that may not have arrived.

        An outage leaves hundreds of these, and a call whose end waited for them would run again.
        """
        self._precautions.append((request, self._now() + patience))
        self._wake_by(self._now())

    def once(self, request: Callable[[], object], delay: float) -> None:
        """Call ``request`` after ``delay``, unless it is due to be called already."""
        self._wake_by(self._timed.setdefault(request, self._now() + delay))

    def release_later(self, held: HeldLease, patience: float) -> None:
        """Release from this thread. It must not wait for a broker, so the sweep wakes the next."""
        held.closed = True
        self.leases.discard(held)
        self.later(partial(held.free, held.name, held.owner), patience)
        held.report_release()

    def look_now(self) -> None:
        """Have the thread look at its leases. Takes no mutex, so a finalizer may call it."""
        self._must_look, self._alarm = True, -math.inf
        self._wake_up.send()

    def finish(self) -> None:
        """Try the unfinished requests once more, and stop the thread for good.

        Under eventlet, a thread that wakes while the interpreter is ending crashes the process.
        """
        if self._started and not self._finished:
            self._finished, stopped = True, WakeUp()

            def stop() -> None:
                stopped.send()
                WakeUp().wait(3600)

            self.last(stop, 0)
            stopped.wait(_EXIT_PATIENCE)

    def tick(self) -> float:
        """Do what is due, and return when to come back."""
        self._renew_if_due()
        with between_renewals(self._renew_if_due):
            for request, due in self._timed.copy().items():
                if due <= self._now():
                    del self._timed[request]
                    request()
            return min(self._repeat_requests(), self._next_due())

    def _renew_if_due(self) -> None:
        if self._must_look or self._now() >= self._soonest:
            self._look_at_leases()

    def _next_due(self) -> float:
        return min([self._soonest, *self._timed.copy().values()])

    def _look_at_leases(self) -> None:
        with self._guard:
            self._soonest, self._must_look = math.inf, False
        now = self._now()
        for held in self.leases.copy():
            if held.abandoned:
                held.lose("its thread or asyncio task has ended without releasing it")
                self.release_later(held, held.ttl)
        # A little early, so that leases fall into step and share a request.
        due = [h for h in self.leases.copy() if h.due <= now + h.ttl / 20 and not h.loss]
        due.sort(key=lambda held: (held.due, held.name))
        for start in range(0, len(due), _BATCH):
            renew(due[start : start + _BATCH], self._now())
        for held in due:
            self._long_holds.look_at(held, now)
        soonest = min((h.due for h in self.leases.copy() if not h.loss), default=math.inf)
        with self._guard:
            self._soonest = min(self._soonest, soonest)

    def _repeat_requests(self) -> float:
        """A backlog can take longer than a TTL, and leases are acquired meanwhile."""
        queues, again = [self._requests, self._precautions], math.inf
        while queue := next(filter(None, queues), None):
            if self._now() >= min(again, self._next_due()):
                break
            request, give_up = queue.popleft()
            try:
                request()
            except BackendUnavailable:
                if self._now() < give_up:
                    queue.append((request, give_up))
                queues = [other for other in queues if other is not queue]
                again = self._now() + REQUEST_PAUSE
        return again

    def _wake_by(self, moment: float) -> None:
        # The alarm outlives the lease that set it, so short tasks don't wake the thread.
        if moment >= self._alarm:
            return
        with self._guard:
            self._alarm = min(self._alarm, moment)
            if not self._started:
                start_thread(self._run)
                self._started = True
        self._wake_up.send()

    def _run(self) -> None:
        go_first()
        while True:
            if self._wake_up.wait(min(self._alarm - self._now(), _IDLE)):
                continue
            with self._guard:
                has_work = self.leases or self._requests or self._precautions
                is_needed = has_work or self._now() < self._needed + _IDLE
                if self._alarm == math.inf and not is_needed:
                    self._started, self._connecting = False, None
                    return
                self._alarm = math.inf
            try:
                soonest = self.tick()
            except Exception:
                with suppress(Exception):  # This thread must outlive even a broken log handler.
                    logger.exception("Renewing leases failed")
                soonest, self._must_look = self._now() + REQUEST_PAUSE, True
            with self._guard:
                self._alarm = min(self._alarm, soonest)
