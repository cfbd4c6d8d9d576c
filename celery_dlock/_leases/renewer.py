"""The thread that renews a process's leases in one store, and repeats releases that failed.

Each store has its own, so a store that stops answering costs no lease in another.
"""

import atexit
import math
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from celery_dlock._core.events import logger
from celery_dlock._leases.lease import HeldLease, renew
from celery_dlock._native import WakeUp, mutex, start_thread
from celery_dlock.backends import Backend
from celery_dlock.errors import BackendUnavailable

_BATCH = 500
_CHORE_PAUSE = 0.25
#: The thread ends after this long with nothing to do.
_IDLE = 60.0
_EXIT_PATIENCE = 3.0


class Renewer:
    now: Callable[[], float] = staticmethod(time.monotonic)

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.grants: set[HeldLease] = set()
        self._chores: deque[tuple[Callable[[], object], float]] = deque()
        self._wake_up = WakeUp()
        self._guard = mutex()
        self._started = self._finished = False
        self._alarm = math.inf

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def add(self, grant: HeldLease) -> None:
        self.grants.add(grant)
        self._wake_by(grant.due)

    def later(self, chore: Callable[[], object], patience: float) -> None:
        """Call ``chore`` until the backend answers it, for ``patience`` seconds at most."""
        self._chores.append((chore, self.now() + patience))
        self._wake_by(self.now())

    def release_later(self, grant: HeldLease, patience: float) -> None:
        """Release from this thread. It must not wait for a broker, so the sweep wakes the next."""
        grant.closed = True
        self.grants.discard(grant)
        self.later(partial(grant.backend.release, grant.name, grant.owner), patience)

    def look_now(self) -> None:
        """Have the thread look at its leases. Takes no mutex, so a finalizer may call it."""
        self._alarm = -math.inf
        self._wake_up.ring()

    def finish(self) -> None:
        """Let the chores have one more try, and stop the thread for good.

        Under eventlet, a thread that wakes while the interpreter is ending crashes the process.
        """
        if self._started and not self._finished:
            self._finished, stopped = True, WakeUp()

            def stop() -> None:
                stopped.ring()
                WakeUp().wait(3600)

            self.later(stop, 0)
            stopped.wait(_EXIT_PATIENCE)

    def tick(self) -> float:
        """Do what is due, and return when to come back."""
        now = self.now()
        for grant in self.grants.copy():
            if grant.abandoned:
                grant.lose("the thread that acquired it has ended without releasing it")
                self.release_later(grant, grant.ttl)
        # A little early, so that leases fall into step and share a request.
        due = [g for g in self.grants.copy() if g.due <= now + g.ttl / 20 and not g.loss]
        due.sort(key=lambda grant: grant.due)
        for start in range(0, len(due), _BATCH):
            renew(due[start : start + _BATCH], self.now())
        soonest = min((g.due for g in self.grants.copy() if not g.loss), default=math.inf)
        return min(soonest, self._do_chores(until=soonest))

    def _do_chores(self, until: float) -> float:
        while self._chores and self.now() < until:
            chore, give_up = self._chores.popleft()
            try:
                chore()
            except BackendUnavailable:
                if self.now() < give_up:
                    self._chores.append((chore, give_up))
                return self.now() + _CHORE_PAUSE
        return math.inf

    def _wake_by(self, moment: float) -> None:
        # The alarm outlives the grant that set it, so short tasks don't wake the thread.
        if moment >= self._alarm:
            return
        with self._guard:
            self._alarm = min(self._alarm, moment)
            if not self._started:
                start_thread(self._run)
                self._started = True
        self._wake_up.ring()

    def _run(self) -> None:
        while True:
            if self._wake_up.wait(min(self._alarm - self.now(), _IDLE)):
                continue
            with self._guard:
                if self._alarm == math.inf and not (self.grants or self._chores):
                    self._started = False
                    return
                self._alarm = math.inf
            try:
                soonest = self.tick()
            except Exception:
                with suppress(Exception):  # This thread must outlive even a broken log handler.
                    logger.exception("Renewing leases failed")
                soonest = self.now() + _CHORE_PAUSE
            with self._guard:
                self._alarm = min(self._alarm, soonest)


_renewers: WeakValueDictionary[Backend, Renewer] = WeakValueDictionary()


def renewer_for(backend: Backend) -> Renewer:
    return _renewers.setdefault(backend, Renewer())


def all_renewers() -> list[Renewer]:
    return list(_renewers.values())


def _reset_all() -> None:
    for renewer in all_renewers():
        renewer.reset()


@atexit.register
def _finish_all() -> None:
    for renewer in all_renewers():
        renewer.finish()


os.register_at_fork(after_in_child=_reset_all)
