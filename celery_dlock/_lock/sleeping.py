"""How coroutines sleep in a key's line. In each loop, only the first watches for its turn."""

import asyncio
import math
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from celery_dlock._admission.listener import Sleep
from celery_dlock._admission.siblings import Families, Sibling
from celery_dlock._lock.requests import Requests, set_within, when_done
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store
from celery_dlock.backends import Backend
from celery_dlock.errors import BackendUnavailable

#: The least time between two polls of one loop, on average, however many keys it waits for.
_POLL_SPACING = 0.005


class Sleeper:
    """One waiting coroutine."""

    def __init__(self, store: Store, key: str, requests: Requests, patience: float) -> None:
        self._store, self._key, self._requests, self._patience = store, key, requests, patience
        self._families = _sleepers().setdefault((store.backend, key), Families())
        self._listening: Future[object] | None = None
        self._woken = asyncio.Event()
        self._sibling = Sibling(self._woken.set)
        #: It has acquired a key that others may hold too.
        self.shares = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: object, _: object) -> None:
        with suppress(RuntimeError):  # Its loop has been closed, and it is being collected.
            self._sibling.leave(shares=self.shares, failed=isinstance(error, BackendUnavailable))

    async def sleep(self, sleep: Sleep) -> None:
        follows = self._sibling.follows(self._families, sleep.wants, sleep.rank)
        if self._store.clock is not runtime.clock:
            await self._move_the_clock(sleep)
        elif follows:
            await set_within(self._woken, sleep.longest)
        else:
            poll = max(sleep.poll, (len(_sleepers()) - 1) * _POLL_SPACING)
            seconds = sleep.seconds if self._listen(sleep) else min(poll, sleep.seconds)
            await set_within(self._woken, seconds)
        self._woken.clear()
        if self._listening and self._listening.done():
            listening, self._listening = self._listening, None
            listening.result()  # It raises if the store is away.

    def _listen(self, sleep: Sleep) -> bool:
        if sleep.listen and not self._listening:
            self._listening = self._requests.listen(partial(sleep.listen, sleep.seconds))
            if self._listening:
                when_done(self._listening, self._woken.set)
        return bool(self._listening)

    async def _move_the_clock(self, sleep: Sleep) -> None:
        """A test's clock. It keeps to real time if the test's own code may end the wait."""
        clock, leases = self._store.clock, self._store.renewer.leases
        end = clock.now() + sleep.poll
        is_held_here = any(held.name.key == self._key for held in leases)
        if not sleep.timed and (is_held_here or self._patience == math.inf):
            await set_within(self._woken, sleep.poll)
        else:
            await asyncio.sleep(0)
        clock.sleep(max(end - clock.now(), 0))


def wake_first(backend: Backend, key: str, release: Future[Any]) -> None:
    """Once this release is done. That is sooner than a poll, and than the store's wake-up."""
    if families := _sleepers().get((backend, key)):
        for siblings in families.values():
            when_done(release, siblings.wake)


_Sleepers = WeakValueDictionary[tuple[Backend, str], Families]


def _sleepers() -> _Sleepers:
    return runtime.state_of(asyncio.get_running_loop(), _no_sleepers)


def _no_sleepers(loop: asyncio.AbstractEventLoop) -> _Sleepers:
    return WeakValueDictionary()
