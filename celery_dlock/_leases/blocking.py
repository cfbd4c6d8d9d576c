"""Waits for keys in the caller's process: in line, or by polling if the store has no waitlist.

A wait is a generator that makes the requests and yields each sleep. So a thread and a coroutine
wait by the same rules.
"""

import math
import random
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import NamedTuple, cast

from celery_dlock._admission.arrival import Place
from celery_dlock._admission.gate import Gate
from celery_dlock._admission.listener import LONGEST_SLEEP, Listener, Sleep
from celery_dlock._admission.siblings import Sibling
from celery_dlock._admission.waiter import Waiter
from celery_dlock._base.clock import Clock
from celery_dlock._core.holders import Busy
from celery_dlock._leases.lease import HeldLease
from celery_dlock._leases.locker import AnyGate
from celery_dlock._leases.scope import current_scope
from celery_dlock.backends._connections import sharer
from celery_dlock.errors import BackendUnavailable


class Try(NamedTuple):
    place: Place
    waited: float = 0.0
    #: It need not wait for those in line.
    passes: bool = False


class Unanswered(BackendUnavailable):
    """Thrown into a wait, it ends that with no further request."""


Got = list[HeldLease] | Busy
Attempt = Callable[[Try], Got]
#: As what to wait in line after this refusal. ``None``, to poll instead.
Awaited = Callable[[Busy], Waiter | None]
Steps = Generator[Sleep, None, Got]


class BlockingWait:
    """Begins after a first attempt has failed."""

    def __init__(
        self,
        gate: AnyGate,
        clock: Clock,
        place: Place,
        patience: float,
        awaited: Awaited,
        nested: bool | None = None,
    ) -> None:
        """It is ``nested`` if it holds another key. By default, the thread's keys count."""
        self._gate, self._clock, self._place, self._awaited = gate, clock, place, awaited
        self._nested = bool(current_scope().held()) if nested is None else nested
        self._began = clock.now()
        self._deadline = self._began + patience
        self._listener: Listener | None = None
        #: Whether a wait for a known time, such as a pause, may outlast the patience.
        self.outlasts_timers = False

    def run(self, attempt: Attempt, busy: Busy) -> Got:
        """Blocks this thread."""
        (scope := current_scope()).waits_for = busy.key
        try:
            return sleep_through(self.steps(attempt, busy), self._clock)
        finally:
            scope.waits_for = ""

    def steps(self, attempt: Attempt, busy: Busy) -> Steps:
        got: Got = busy
        try:
            while isinstance(got, Busy) and not got.final and self._left > 0:
                passes = yield from self._wait(got)
                got = attempt(Try(self._place, self._clock.now() - self._began, passes))
            return got
        except Unanswered:
            if listener := self._listener:
                self._listener = None
                listener.stop_listening()
            raise
        finally:
            self._leave()

    @property
    def _left(self) -> float:
        return max(self._deadline - self._clock.now(), 0)

    def _wait(self, busy: Busy) -> Generator[Sleep, None, bool]:
        """Returns whether the next attempt may pass the line."""
        clock = self._clock
        if not (isinstance(self._gate, Gate) and (waiter := self._awaited(busy))):
            self._leave()
            pause = min(max(clock.now() - self._began, 0.004), 0.1) * random.uniform(0.5, 1)
            seconds, poll = min(self._left, LONGEST_SLEEP), min(self._left, pause)
            yield Sleep(seconds, poll, wants=busy.need, longest=self._left)
            return False
        if self._listener and waiter.needs != self._listener.waiter.needs:
            self._leave()
        listener = self._listener = self._listener or Listener(self._gate, waiter, self._place)
        # The key may be kept idle for a waiter that needs the very key that this thread holds.
        passes = self._nested and listener.is_held_up_for_another_key()
        outlasts, asked = busy.timed and self.outlasts_timers, clock.now()
        sleep = listener.wait(busy, math.inf if outlasts else self._left)
        yield sleep._replace(wants=(sleep.wants, self._nested))  # Only a nested one may pass.
        if outlasts:
            self._deadline += clock.now() - asked
        listener.expect_turn()
        return passes

    def _leave(self) -> None:
        if listener := self._listener:
            self._listener = None
            with suppress(BackendUnavailable):  # Then it is removed when it does not use its turn.
                listener.leave()
            self._place.waiter = None


def next_step(steps: Steps) -> Sleep | Got:
    try:
        return next(steps)
    except StopIteration as end:
        return cast(Got, end.value)


def sleep_through(steps: Steps, clock: Clock) -> Got:
    woken = threading.Event()
    sibling, is_real_time = Sibling(woken.set), type(clock) is Clock
    try:
        with closing(steps):
            while isinstance(step := next_step(steps), Sleep):
                woken.clear()
                if step.families is None or not is_real_time:
                    sibling.leave()
                elif sibling.follows(step.families, (sharer(), step.wants), step.rank):
                    woken.wait(step.longest)
                    continue
                if step.listen:
                    step.listen(step.seconds)
                else:
                    clock.sleep(step.poll)
    except BaseException as error:
        sibling.leave(failed=isinstance(error, BackendUnavailable))
        raise
    sibling.leave(shares=is_shared(step))
    return step


def is_shared(got: Got) -> bool:
    """Whether it has acquired keys that others may hold beside it."""
    return not (isinstance(got, Busy) or any(held.need.is_exclusive for held in got))
