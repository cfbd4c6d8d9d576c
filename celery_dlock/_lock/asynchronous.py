"""`AsyncLock`, whose owner is an asyncio task.

Requests are made in threads, which can't be cancelled. So a thread acquires for no one, and the
loop then gives the lease to its owner, with no ``await`` between. If the caller has been cancelled
by then, the thread's result is undone instead. Only the loop touches what a task holds.
"""

import asyncio
import math
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from celery_dlock._admission.arrival import Place
from celery_dlock._admission.listener import Sleep
from celery_dlock._celery import internals
from celery_dlock._core.holders import Busy
from celery_dlock._holder import Holder
from celery_dlock._leases.blocking import Got, Steps, Try, Unanswered, is_shared, next_step
from celery_dlock._leases.lease import HeldLease, Lease, parts_of
from celery_dlock._leases.scope import Acquisition, ReentryScope, current_scope
from celery_dlock._lock.base import BaseLock, patience_of
from celery_dlock._lock.requests import Requests, finished, requests_for
from celery_dlock._lock.sleeping import Sleeper, wake_first
from celery_dlock._process.asyncio_scope import current_task, scope_of
from celery_dlock._process.store import Store
from celery_dlock.backends import Backend
from celery_dlock.errors import BackendUnavailable, ConfigurationError, LockLost, LockNotHeld

T = TypeVar("T")
#: How long a cancellation waits for its clean-up, which then goes on in the background.
_CLEAN_UP = 0.25


class AsyncLock(BaseLock):
    """`Lock` for asyncio. It never blocks the event loop, and its owner is the asyncio task."""

    @property
    def acquired(self) -> bool:
        """Whether this asyncio task has acquired this object and not released it."""
        return bool((task := current_task()) and self in scope_of(task).locks)

    async def holders(self) -> list[Holder]:
        app = internals.app_of_this_thread()
        return await self._requests.make(lambda: self._store(app).holders(self._key))

    # These two note their caller when they are called. `asyncio.wait_for` before Python 3.12, and
    # `asyncio.shield`, run the coroutine in a task of their own, which ends at once.

    def acquire(
        self, blocking: bool = True, timeout: float | timedelta = -1
    ) -> Coroutine[Any, Any, bool]:
        """As `Lock.acquire`."""
        patience, caller = patience_of(blocking, timeout), current_task()

        async def acquire() -> bool:
            return isinstance(await self._acquire(patience, caller), Lease)

        return acquire()

    def release(self) -> Coroutine[Any, Any, None]:
        """As `Lock.release`. Cancelling it does not keep the key."""
        released = self._release()

        async def release() -> None:
            if failure := await _outcome(released):
                raise failure

        return release()

    async def __aenter__(self) -> Lease:
        return self._lease_or_timeout(await self._acquire(self._wait))

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A fork holds nothing, and a coroutine that is being collected has no task.
        if self._pid == os.getpid() and (self.acquired or kind is not GeneratorExit):
            await _outcome(self._release())

    def _check_backend(self, backend: str | Backend) -> None:
        if not isinstance(backend, str):  # Opening a URL imports its client, which takes long.
            super()._check_backend(backend)

    @property
    def _requests(self) -> Requests:
        return requests_for(self._backend)

    async def _acquire(self, patience: float, owner: asyncio.Task | None = None) -> Lease | Busy:
        self._pid, running = os.getpid(), asyncio.current_task()
        assert running
        scope = scope_of(running)
        contender = _Contender(partial(self._store, internals.app_of_this_thread()), self._requests)
        got: HeldLease | Busy | None = None
        if not scope.is_empty:  # Else the first attempt finds the store, and saves a thread's turn.
            store = await self._requests.make(lambda: contender.store)
            got = _reenter(held) if (held := scope.find(store.backend, self._need)) else None
        try:
            got = got or await self._contend(contender, scope, patience)
        except BackendUnavailable as error:
            if contender.found:
                self._report(contender.found, error)
            raise
        if isinstance(got, Busy):
            return got
        got.asks_when_read, lease = False, Lease([got], (self._need,))
        scope = scope_of(owner or running)
        scope.add(got)
        scope.locks.setdefault(self, []).append(Acquisition(contender.store.locker, lease, None))
        if owner and owner.done():
            scope.abandon()
        return lease

    async def _contend(
        self, contender: "_Contender", scope: ReentryScope, patience: float
    ) -> HeldLease | Busy:
        no_one, first = ReentryScope(), Try(Place())
        try:
            got = await contender.ask(
                lambda: self._attempt(contender.store, no_one, patience, first)
            )
            if isinstance(got, Busy):
                if held := scope.find_among(self._need, got.holders):
                    return _reenter(held)
                if patience == math.inf:
                    self._refuse_deadlock(got)
                store = contender.store
                steps = self._waiting(
                    store, no_one, patience, got, first, nested=bool(scope.held())
                )
                got = await contender.wait(
                    steps, Sleeper(store, self._key, self._requests, patience)
                )
        except asyncio.CancelledError:
            await finished(contender.withdraw(), _CLEAN_UP)
            raise
        except BaseException:
            contender.withdraw()
            raise
        return got if isinstance(got, Busy) else got[0]

    def _refuse_deadlock(self, busy: Busy) -> None:
        owners = {tenure.owner for tenure in busy.holders}
        for held in current_scope().held():
            excludes = held.need.is_exclusive or self._need.is_exclusive
            is_shut_out = excludes or held.need.kind != self._need.kind
            is_of_a_task = held.caller.task_name and held.name == self._need.name
            if is_of_a_task and held.owner in owners and is_shut_out:
                raise ConfigurationError(
                    f"key {self._key!r} is held by task {held.caller.task_name}, which runs this "
                    f"event loop, so {self!r} would wait for ever. Give one of them another key"
                )

    def _release(self) -> Future[Exception | None] | None:
        """Begins the release. ``None`` if the task still holds the key."""
        task = current_task()
        if not task or self not in (scope := scope_of(task)).locks:
            raise LockNotHeld(f"this asyncio task has not acquired {self!r}")
        last = scope.pop(self)
        (held,) = parts_of(last.lease)
        held.depth -= 1
        if held.depth:
            return None
        scope.discard(held)
        last.locker.stop_renewing(held)
        released = self._requests.submit(
            partial(last.locker.close, held), partial(last.locker.close_later, held)
        )
        wake_first(held.env.backend, self._key, released)
        return released


class _Contender:
    """The requests of one acquisition, one at a time."""

    def __init__(self, find_store: Callable[[], Store], requests: Requests) -> None:
        self._find_store, self._requests = find_store, requests
        self.found: Store | None = None
        self._steps: Steps | None = None
        self._last: Future[Any] | None = None

    @property
    def store(self) -> Store:
        """Read it first in a request, since finding a store may import its client."""
        self.found = self.found or self._find_store()
        return self.found

    async def ask(self, request: Callable[[], T]) -> T:
        self._last = answer = self._requests.submit(request)
        await finished(answer)
        return answer.result()

    async def wait(self, steps: Steps, sleeper: Sleeper) -> Got:
        self._steps = steps
        with sleeper:
            while isinstance(step := await self.ask(partial(next_step, steps)), Sleep):
                await sleeper.sleep(step)
            sleeper.shares = is_shared(step)
        return step

    def withdraw(self) -> Future[None]:
        """Once the last request has ended, leave the line and release what that has acquired."""
        done: Future[None] = Future()

        def undo(last: Future[Any]) -> None:
            try:
                undone = self._requests.submit(
                    partial(self._undo, last), partial(self._undo_later, last)
                )
            except RuntimeError:  # The interpreter is ending, and starts no more work in threads.
                self._undo(last)
            else:
                undone.add_done_callback(lambda _: done.set_result(None))

        if self._last:
            self._last.cancel()  # If it has not begun.
            self._last.add_done_callback(undo)
        else:
            done.set_result(None)
        return done

    def _undo(self, last: Future[Any]) -> None:
        if self._steps:
            self._steps.close()
        for held in _acquired_by(last):
            self.store.locker.close(held)

    def _undo_later(self, last: Future[Any], outage: Exception) -> None:
        """Its entry is soon due, and is removed."""
        if self._steps:
            with suppress(Unanswered):
                self._steps.throw(Unanswered())
        for held in _acquired_by(last):
            self.store.locker.close_later(held, outage)


def _acquired_by(request: Future[Any]) -> list[HeldLease]:
    got = None if request.cancelled() or request.exception() else request.result()
    return got if isinstance(got, list) else []


def _reenter(held: HeldLease) -> HeldLease:
    if held.is_lost():
        raise LockLost(held.loss)
    held.depth += 1
    return held


async def _outcome(release: Future[Exception | None] | None) -> Exception | None:
    if release is None:
        return None
    try:
        await finished(release)
    except asyncio.CancelledError:
        await finished(release, _CLEAN_UP)
        raise
    return release.result()
