"""Waits for keys in the caller's process: in line, or by polling if the store has no waitlist.

A wait is a generator that makes the requests and yields each sleep. So a thread and a coroutine
wait by the same rules.
"""

import random
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import NamedTuple, cast

from celery_dlock._clock import Clock
from celery_dlock._core.holders import Busy, Caller
from celery_dlock._core.needs import Need
from celery_dlock._leases.lease import HeldLease
from celery_dlock._leases.scope import current_scope
from celery_dlock._store import Store
from celery_dlock._waitlist.listener import LONGEST_SLEEP, Listener, Sleep
from celery_dlock.errors import BackendUnavailable


class Try(NamedTuple):
    waited: float = 0.0
    #: The owner of the turn that is kept for it, once it has come to the front.
    turn: str = ""


class Unanswered(BackendUnavailable):
    """Thrown into a wait, it ends that with no further request."""


Got = list[HeldLease] | Busy
Attempt = Callable[[Try], Got]
#: What to wait for in line after this refusal. Nothing, to poll instead.
Awaited = Callable[[Busy], tuple[Need, ...]]
#: After each sleep it is sent whether it follows another waiter: see `Listener.look`.
Steps = Generator[Sleep, bool | None, Got]


class BlockingWait:
    """Begins after a first attempt has failed."""

    def __init__(
        self,
        store: Store,
        caller: Caller,
        patience: float,
        awaited: Awaited,
        nested: bool | None = None,
    ) -> None:
        """It is ``nested`` if it holds another key. By default, the thread's keys count."""
        self._store, self._caller, self._awaited = store, caller, awaited
        self._nested = bool(current_scope().held()) if nested is None else nested
        self._began = store.clock.now()
        self._deadline = self._began + patience
        self._listener: Listener | None = None
        #: Whether a wait for a known time, such as a pause, may outlast the patience.
        self.outlasts_timers = False

    def run(self, attempt: Attempt, busy: Busy) -> Got:
        """Blocks this thread."""
        (scope := current_scope()).waits_for = busy.key
        try:
            return sleep_through(self.steps(attempt, busy), self._store.clock)
        finally:
            scope.waits_for = ""

    def steps(self, attempt: Attempt, busy: Busy) -> Steps:
        got: Got = busy
        try:
            while isinstance(got, Busy) and not got.final and self._left > 0:
                turn = yield from self._wait(got)
                got = attempt(Try(self._store.clock.now() - self._began, turn))
            return got
        except Unanswered:
            if listener := self._listener:
                self._listener = None
                listener.stop_listening()
            raise
        finally:
            self._leave(acquired=isinstance(got, list))

    @property
    def _left(self) -> float:
        return self._deadline - self._store.clock.now()

    def _wait(self, busy: Busy) -> Generator[Sleep, bool | None, str]:
        """Returns the owner of its turn, if it has come to the front of a line."""
        store, clock = self._store, self._store.clock
        if not (store.capabilities.waitlist and (needs := self._awaited(busy))):
            self._leave(acquired=False)
            pause = min(max(clock.now() - self._began, 0.004), 0.1) * random.uniform(0.5, 1)
            left = max(self._left, 0)
            yield Sleep(min(left, LONGEST_SLEEP), poll=min(left, pause))
            return ""
        if self._listener and set(needs) != set(self._listener.needs):
            self._leave(acquired=False)
        if self._listener is None:
            self._listener = Listener(store.env, store.line, self._caller, needs, self._nested)
        follows = None
        while (left := self._left) > 0:
            asked = clock.now()
            if not (sleep := self._listener.look(left, follows=bool(follows))):
                return self._listener.id
            follows = yield sleep
            if sleep.timed and self.outlasts_timers:
                self._deadline += clock.now() - asked
        return ""

    def _leave(self, *, acquired: bool) -> None:
        if listener := self._listener:
            self._listener = None
            with suppress(BackendUnavailable):  # Then its entry is soon due, and is removed.
                listener.leave(acquired=acquired)


def next_step(steps: Steps, follows: bool | None = None) -> Sleep | Got:
    try:
        return steps.send(follows)
    except StopIteration as end:
        return cast(Got, end.value)


def sleep_through(steps: Steps, clock: Clock) -> Got:
    with closing(steps):
        while isinstance(step := next_step(steps), Sleep):
            if step.listen:
                step.listen(step.seconds)
            else:
                clock.sleep(step.poll)
        return step
