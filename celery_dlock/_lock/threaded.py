"""`Lock`, whose owner is a thread or a greenlet."""

import asyncio
import os
from datetime import timedelta
from types import TracebackType

from celery_dlock._admission.arrival import Place
from celery_dlock._celery import internals
from celery_dlock._core.events import logger
from celery_dlock._core.holders import Busy
from celery_dlock._holder import Holder
from celery_dlock._leases.blocking import Try, sleep_through
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.scope import Acquisition, current_scope
from celery_dlock._lock.base import BaseLock, patience_of
from celery_dlock._process.runtime import runtime
from celery_dlock.errors import BackendUnavailable, LockNotHeld


class Lock(BaseLock):
    """A re-entrant lock on one key, renewed for as long as it is held, or for ``max_hold``.

    ``backend`` is a URL or a backend, by default the current app's. ``with`` waits for ``wait``
    seconds, or for ever, and gives the `Lease`. While it waits, it stands in the key's line.
    A ``shared`` lock is a reader: see `Shared`.
    """

    @property
    def acquired(self) -> bool:
        """Whether this thread or greenlet has acquired this object and not released it."""
        return self in current_scope().locks

    def holders(self) -> list[Holder]:
        return self._store().holders(self._key)

    def acquire(self, blocking: bool = True, timeout: float | timedelta = -1) -> bool:
        """As `threading.RLock.acquire`."""
        return isinstance(self._acquire(patience_of(blocking, timeout)), Lease)

    def release(self) -> None:
        """If the store is away this raises, and the release is repeated in the background."""
        if failure := self._release():
            raise failure

    def __enter__(self) -> Lease:
        return self._lease_or_timeout(self._acquire(self._wait))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._pid == os.getpid():  # A fork leaves the block too, and holds nothing.
            self._release()  # The block has run. An error would say that it has not.

    def _acquire(self, patience: float) -> Lease | Busy:
        if loop := asyncio._get_running_loop():  # noqa: SLF001 (it is exported, and does not raise)
            self._warn_of_the_loop()
        store, scope = self._store(), current_scope()
        self._pid = scope.ident[0]
        try:
            first = Try(Place())
            if isinstance(got := self._attempt(store, scope, patience, first), Busy):
                steps = self._waiting(store, scope, patience, got, first, nested=bool(scope.held()))
                got = sleep_through(steps, store.clock)
        except BackendUnavailable as error:
            self._report(store, error)
            raise
        if isinstance(got, Busy):
            return got
        if loop and got[0].depth == 1:
            got[0].coroutine = asyncio.current_task(loop)
        lease = Lease(got, (self._need,))
        acquisition = Acquisition(store.locker, lease, internals.running_request())
        scope.locks.setdefault(self, []).append(acquisition)
        return lease

    def _release(self) -> Exception | None:
        if self not in (scope := current_scope()).locks:
            raise LockNotHeld(f"this thread has not acquired {self!r}")
        return scope.release(self)

    def _warn_of_the_loop(self) -> None:
        if not runtime.has_warned_of_loop:
            runtime.has_warned_of_loop = True
            logger.warning(
                "%r is used in a running event loop. It blocks the loop. Use AsyncLock there",
                self,
                stacklevel=4,
            )
