"""A pytest fixture for testing your own tasks, with no server and no sleeping.

Load it in your top ``conftest.py`` with ``pytest_plugins = ["celery_dlock.testing"]``.
"""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from typing import Any

import pytest
from kombu.utils.uuid import uuid

from celery_dlock import _relay, _values
from celery_dlock._celery.app import Site, overrides
from celery_dlock._celery.broker.publisher import find_publisher
from celery_dlock._celery.task import SingletonTask
from celery_dlock._core.holders import Busy, Caller, token
from celery_dlock._leases.lease import renew
from celery_dlock._leases.locker import Locker, check_key
from celery_dlock._leases.renewer import Renewer
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._memory import EPOCH, MemoryBackend
from celery_dlock.errors import LockNotHeld, LockTimeout

__all__ = ["DlockFixture", "dlock"]

#: The backend's clock counts in these.
_TICK = 0.001
_FOR_EVER = 100 * _values.LONGEST


class _ManualRenewer(Renewer):
    """Has no thread. Time passes only in `sleep`, which does what falls due on the way."""

    def __init__(self) -> None:
        super().__init__()
        # Halfway between two ticks, so that no rounding error decides whether a lease has ended.
        self._time = math.floor(time.time()) + _TICK / 2 - EPOCH
        self.now = lambda: self._time

    def sleep(self, seconds: float) -> None:
        end = self._time + seconds
        while (due := max(self.tick(), self._time + _TICK)) < end:
            self._time = due
        self._time = max(self._time, end)
        self.tick()

    def _wake_by(self, moment: float) -> None:
        """There is no thread to wake."""


class DlockFixture:
    """What the fixture `dlock` gives."""

    def __init__(self) -> None:
        self._clock = _ManualRenewer()
        backend = MemoryBackend("memory://", "test", clock=self._clock.now)
        self._locker = Locker(backend, find_publisher, self._clock)

    def hold(self, task: Any, /, *args: Any, **kwargs: Any) -> AbstractContextManager[object]:
        """Take the keys of this call, or a key given as a string, as another worker would.

        They are held from now until the test ends, or until the end of a ``with`` block.
        """
        if isinstance(task, SingletonTask):
            keys, limit = task.keys_for(*args, **kwargs), task._dlock_options.limit
            caller = Caller(task.name, uuid())
        elif isinstance(task, str) and not (args or kwargs):
            keys, limit, caller = [check_key(task)], 1, Caller()
        else:
            raise TypeError(f"give a SingletonTask and its arguments, or a key alone, not {task!r}")
        # Not through the locker, or this thread would re-enter the key and send signals for it.
        claim = Claim(token(), _FOR_EVER, caller.info(), limit)
        with ExitStack() as held:
            for key in keys:
                answer = self._locker.backend.acquire(Name(key), claim)
                if answer.fence is None:
                    busy = Busy(key, answer.holders)
                    raise LockTimeout(str(busy), key, busy.holder)
                held.callback(self._locker.drop, Name(key), claim.owner)
            return held.pop_all()

    def lose(self) -> None:
        """Take away every lease that the code under test holds now, and let it know."""
        if not (grants := list(self._clock.grants)):
            raise LockNotHeld("there is no lease to lose: call this while a task's body runs")
        for grant in grants:
            self._locker.drop(grant.name, grant.owner)
        renew(grants, self._clock.now())
        _relay.flush()

    def advance(self, seconds: float | timedelta) -> None:
        """Move the locks' clock on. Leases are renewed on the way, as in a worker."""
        self._clock.sleep(_values.seconds("seconds", seconds))
        _relay.flush()


@pytest.fixture
def dlock() -> Iterator[DlockFixture]:
    """Puts every lock of the test in an empty memory backend, whose clock stands still."""
    fixture = DlockFixture()
    overrides.append(site := Site(fixture._locker))
    yield fixture
    overrides.remove(site)
    _relay.flush()  # Or the next test's receivers would hear of this one.
