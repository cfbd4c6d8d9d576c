"""How coroutines sleep in a key's line.

Each has its own place there. But of those in one loop, only the first watches for its turn. The
others follow it: they keep their places, and look once it has left.
"""

import asyncio
import math
from concurrent.futures import Future
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from celery_dlock._admission.listener import Sleep
from celery_dlock._lock.requests import Requests, set_within, when_done
from celery_dlock._runtime import runtime
from celery_dlock._store import Store
from celery_dlock.backends import Backend

#: The least time between two polls of one loop, on average, however many keys it waits for.
_POLL_SPACING = 0.005


class Sleeper:
    """One waiting coroutine."""

    def __init__(self, store: Store, key: str, requests: Requests, patience: float) -> None:
        self._store, self._key, self._requests, self._patience = store, key, requests, patience
        self._peers = _sleepers().setdefault((store.backend, key), WeakSet())
        self._listening: Future[object] | None = None
        self.woken = asyncio.Event()
        #: Lower goes first. It has no rank until it has joined the line.
        self.place = (math.inf, store.clock.now())

    def __enter__(self) -> None:
        self._peers.add(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        was_first = self._is_first
        self._peers.discard(self)
        if was_first and kind is not GeneratorExit:  # Then its loop may have been closed.
            _wake(self._peers)

    async def sleep(self, sleep: Sleep) -> bool:
        """Returns whether it follows another coroutine."""
        self.place = (sleep.rank, self.place[1])
        if self._store.clock is not runtime.clock:
            await self._move_the_clock(sleep)
        else:
            polls = self._is_first and not self._listen(sleep)
            poll = max(sleep.poll, (len(_sleepers()) - 1) * _POLL_SPACING) if polls else math.inf
            await set_within(self.woken, min(poll, sleep.seconds))
        self.woken.clear()
        if self._listening and self._listening.done():
            listening, self._listening = self._listening, None
            listening.result()  # It raises if the store is away.
        return not self._is_first

    @property
    def _is_first(self) -> bool:
        return not any(other.place < self.place for other in self._peers)

    def _listen(self, sleep: Sleep) -> bool:
        if sleep.listen and not self._listening:
            self._listening = self._requests.listen(partial(sleep.listen, sleep.seconds))
            if self._listening:
                when_done(self._listening, self.woken.set)
        return bool(self._listening)

    async def _move_the_clock(self, sleep: Sleep) -> None:
        """A test's clock. It keeps to real time if the test's own code may end the wait."""
        clock, leases = self._store.clock, self._store.renewer.leases
        end = clock.now() + sleep.poll
        is_held_here = any(held.name.key == self._key for held in leases)
        if not sleep.timed and (is_held_here or self._patience == math.inf):
            await set_within(self.woken, sleep.poll)
        else:
            await asyncio.sleep(0)
        clock.sleep(max(end - clock.now(), 0))


def wake_first(backend: Backend, key: str, release: Future[Any]) -> None:
    """Once this release is done. That is sooner than a poll, and than the store's wake-up."""
    if peers := _sleepers().get((backend, key)):
        when_done(release, partial(_wake, peers))


def _wake(peers: WeakSet[Sleeper]) -> None:
    if first := min(peers, key=lambda each: each.place, default=None):
        first.woken.set()


_Sleepers = WeakValueDictionary[tuple[Backend, str], WeakSet[Sleeper]]


def _sleepers() -> _Sleepers:
    return runtime.state_of(asyncio.get_running_loop(), _no_sleepers)


def _no_sleepers(loop: asyncio.AbstractEventLoop) -> _Sleepers:
    return WeakValueDictionary()
