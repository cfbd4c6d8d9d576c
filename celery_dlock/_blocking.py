"""Waits for keys in the calling thread: in line, or by polling if the store has no waitlist."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from celery_dlock._core.holders import Busy, Caller
from celery_dlock._core.needs import Need
from celery_dlock._leases.lease import HeldLease
from celery_dlock._leases.scope import current_scope
from celery_dlock._store import Store
from celery_dlock._waitlist.listener import Listener
from celery_dlock.errors import BackendUnavailable


class Try(NamedTuple):
    waited: float = 0.0
    #: The owner of the turn that is kept for it, once it has come to the front.
    turn: str = ""


Attempt = Callable[[Try], list[HeldLease] | Busy]
#: What to wait for in line after this refusal. Nothing, to poll instead.
Awaited = Callable[[Busy], tuple[Need, ...]]


class BlockingWait:
    """Begins after a first attempt has failed."""

    def __init__(self, store: Store, caller: Caller, patience: float, awaited: Awaited) -> None:
        self._store, self._caller, self._awaited = store, caller, awaited
        self._began = store.clock.now()
        self._deadline = self._began + patience
        self._listener: Listener | None = None
        #: Whether a wait for a known time, such as a pause, may outlast the patience.
        self.outlasts_timers = False

    def run(self, attempt: Attempt, busy: Busy) -> list[HeldLease] | Busy:
        got: list[HeldLease] | Busy = busy
        try:
            while isinstance(got, Busy) and not got.final and self._left > 0:
                turn = self._wait(got)
                got = attempt(Try(self._store.clock.now() - self._began, turn))
            return got
        finally:
            self._leave(acquired=isinstance(got, list))

    @property
    def _left(self) -> float:
        return self._deadline - self._store.clock.now()

    def _wait(self, busy: Busy) -> str:
        """Returns the owner of its turn, if it has come to the front of a line."""
        clock = self._store.clock
        if not (self._store.capabilities.waitlist and (needs := self._awaited(busy))):
            self._leave(acquired=False)
            pause = min(max(clock.now() - self._began, 0.004), 0.1)
            clock.sleep(max(min(self._left, pause * random.uniform(0.5, 1)), 0))
            return ""
        if self._listener and set(needs) != set(self._listener.needs):
            self._leave(acquired=False)
        if self._listener is None:
            nested = bool(current_scope().held())
            self._listener = Listener(
                self._store.env, self._store.line, self._caller, needs, nested
            )
        while (left := self._left) > 0:
            asked = clock.now()
            if not (lack := self._listener.wait(left)):
                return self._listener.id
            if lack.timed and self.outlasts_timers:
                self._deadline += clock.now() - asked
        return ""

    def _leave(self, *, acquired: bool) -> None:
        if listener := self._listener:
            self._listener = None
            with suppress(BackendUnavailable):  # Then its entry is soon due, and is removed.
                listener.leave(acquired=acquired)
