"""For testing your own tasks, with no server and no sleeping.

Under pytest, put ``pytest_plugins = ["celery_dlock.testing"]`` in your top ``conftest.py``. Under
Django's runner or unittest, use `DlockTestMixin`.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from unittest import TestCase, TestResult

from kombu.utils.uuid import uuid

from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.waiter import Waiter
from celery_dlock._base import values
from celery_dlock._base.clock import Clock
from celery_dlock._celery.app import find_courier
from celery_dlock._celery.locking import locking_of
from celery_dlock._celery.task import SingletonTask
from celery_dlock._core.environment import Environment
from celery_dlock._core.holders import Busy, Caller
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._keys.limits import check_key
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._leases.lease import renew
from celery_dlock._leases.renewer import Renewer
from celery_dlock._leases.watch import deferring
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim
from celery_dlock.backends._memory import EPOCH, MemoryBackend
from celery_dlock.errors import LockNotHeld, LockTimeout

__all__ = ["DlockFixture", "DlockTestMixin", "dlock"]

#: The backend's clock counts in these.
_TICK = 0.001
_FOR_EVER = 100 * values.LONGEST


class _ManualRenewer(Renewer):
    def _wake_by(self, moment: float) -> None:
        """There is no thread to wake. The clock calls `tick`."""


class _ManualClock(Clock):
    """Time passes only in `sleep`, which does what falls due on the way."""

    def __init__(self) -> None:
        # Halfway between two ticks, so that no rounding error decides whether a lease has ended.
        self._time = math.floor(time.time()) + _TICK / 2 - EPOCH
        self.renewer = _ManualRenewer(self)

    def now(self) -> float:
        return self._time

    def sleep(self, seconds: float) -> None:
        end = self._time + seconds
        while (due := max(self.renewer.tick(), self._time + _TICK)) < end:
            self._time = due
        self._time = max(self._time, end)
        self.renewer.tick()


class DlockFixture:
    """What the fixture `dlock` gives."""

    def __init__(self) -> None:
        clock = _ManualClock()
        env = Environment(
            MemoryBackend("memory://", "test", clock=clock.now), clock, runtime.events
        )
        self._store = Store(env, clock.renewer, find_courier)

    def hold(
        self, task: SingletonTask | str, /, *args: object, **kwargs: object
    ) -> AbstractContextManager[object]:
        """Acquire this call's keys and needs, or a key given as a string, as another worker would.

        They are held from now until the test ends, or until the end of a ``with`` block.
        """
        needs: Sequence[Need]
        if isinstance(task, SingletonTask):
            needs, caller = _leases_of(task, args, kwargs), Caller(task.name, uuid())
        elif isinstance(task, str) and not (args or kwargs):
            needs, caller = [Need(check_key(task))], Caller()
        else:
            raise TypeError(f"give a SingletonTask and its arguments, or a key alone, not {task!r}")
        # Not through the locker, or this thread would re-enter the key and send signals for it.
        waiter = Waiter("", needs[0].name, tuple(needs), _FOR_EVER) if needs else None
        claim, held = Claim(token(), _FOR_EVER, caller.info()), ExitStack()
        if waiter:
            got = self._store.gate.acquire(Request(waiter, claim, Place(), None, needs))
            if isinstance(got, Busy):
                raise LockTimeout(str(got), got.key, got.holder)
        for need in needs:
            held.callback(self._store.locker.drop, need.name, claim.owner)
        return held

    def lose(self) -> None:
        """Take away every lease that the code under test holds now, and let it know."""
        if not (leases := list(self._store.renewer.leases)):
            raise LockNotHeld("there is no lease to lose: call this while a task's body runs")
        with deferring(leases):
            for held in leases:
                self._store.locker.drop(held.name, held.owner)
            renew(leases, self._store.clock.now())
            runtime.flush_events()

    def advance(self, seconds: float | timedelta) -> None:
        """Move the locks' clock on. Leases are renewed on the way, as in a worker."""
        with deferring(list(self._store.renewer.leases)):
            self._store.clock.sleep(values.seconds("seconds", seconds))
            runtime.flush_events()


def _leases_of(task: SingletonTask, args: Args, kwargs: Kwargs) -> list[Need]:
    options, headers = locking_of(task).options, locking_of(task).current_headers()
    keys = options.keys(args, kwargs, headers)
    needs = options.needs.of_call(args, kwargs, keys, headers) if options.needs else ()
    return [*(Need(key, limit=options.limit) for key in keys), *(n for n in needs if n.is_lease)]


@contextmanager
def _in_memory() -> Iterator[DlockFixture]:
    fixture = DlockFixture()
    runtime.overrides.append(store := fixture._store)  # noqa: SLF001
    try:
        yield fixture
    finally:
        runtime.overrides.remove(store)
        runtime.flush_events()  # Or the next test's receivers would hear of this one.


class DlockTestMixin(TestCase):
    """Gives each test what the fixture `dlock` does, as ``self.dlock``. List it first."""

    dlock: DlockFixture

    @classmethod
    def setUpClass(cls) -> None:
        """Django's ``setUpTestData`` may run tasks too. What they leave, no test sees."""
        stack = ExitStack()
        cls.addClassCleanup(stack.close)
        stack.enter_context(_in_memory())
        super().setUpClass()

    def run(self, result: TestResult | None = None) -> TestResult | None:
        """Not in ``setUp``, which a subclass may replace."""
        with _in_memory() as self.dlock:
            return super().run(result)


with suppress(ImportError):
    import pytest

    @pytest.fixture
    def dlock() -> Iterator[DlockFixture]:
        """Puts every lock of the test in an empty memory store, whose clock stands still."""
        with _in_memory() as fixture:
            yield fixture
