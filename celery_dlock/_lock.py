"""`Lock`: the same keys as tasks use, for code that is not a task."""

import math
import os
from datetime import timedelta
from functools import cache
from types import TracebackType

from celery import Celery

from celery_dlock._blocking import BlockingWait, Try
from celery_dlock._celery import internals
from celery_dlock._celery.app import find_app, find_publisher, find_store, runtime_of
from celery_dlock._celery.config.settings import prefix_of
from celery_dlock._core.events import Event
from celery_dlock._core.holders import Busy, Caller
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._holder import Holder
from celery_dlock._keys.limits import LARGEST_LIMIT, check_key
from celery_dlock._leases.lease import HeldLease, Lease
from celery_dlock._leases.scope import Acquisition, current_scope
from celery_dlock._runtime import runtime
from celery_dlock._store import Store
from celery_dlock._values import count, seconds, switch, wrong
from celery_dlock.backends import Backend, Claim
from celery_dlock.errors import BackendUnavailable, ConfigurationError, LockNotHeld, LockTimeout

_CALLER, _FIRST = Caller(), Try()
_TTL, _ONE = 30, 1


class _BadTimeout(ConfigurationError, ValueError):
    """`threading.RLock` raises the second."""


class Lock:
    """A re-entrant lock on one key, renewed for as long as it is held.

    ``backend`` is a URL or a backend, by default the current app's. ``with`` waits for ``wait``
    seconds, or for ever, and gives the `Lease`. While it waits, it stands in the key's line.
    A ``shared`` lock is a reader: see `Shared`.
    """

    def __init__(
        self,
        key: str,
        *,
        backend: str | Backend | None = None,
        ttl: float | timedelta = _TTL,
        limit: int = _ONE,
        wait: float | timedelta | None = None,
        shared: bool = False,
    ) -> None:
        self._key = check_key(key)
        # A lock is often made for one use, and checking a default again would show in its cost.
        self._ttl = _TTL if ttl is _TTL else seconds("ttl", ttl, least=0.1)
        self._need = Need(self._key) if limit is _ONE and not shared else _need(key, limit, shared)
        self._wait = math.inf if wait is None else seconds("wait", wait)
        # Celery's current app is per thread, and at import time there may be none yet.
        self._app = internals.app_of_this_thread()
        self._backend = backend
        self._pid = 0
        if backend is not None:
            _store_on(backend, self._app).check_ttl("ttl", self._ttl)

    def __repr__(self) -> str:
        return f"<Lock {self._key!r}>"

    @property
    def acquired(self) -> bool:
        """Whether this thread or greenlet has acquired this object and not released it."""
        return self in current_scope().locks

    def holders(self) -> list[Holder]:
        return self._store().holders(self._key)

    def acquire(self, blocking: bool = True, timeout: float | timedelta = -1) -> bool:
        """As `threading.RLock.acquire`."""
        if timeout == -1:
            patience = math.inf if blocking else 0.0
        elif blocking:
            try:
                patience = seconds("timeout", timeout)
            except ConfigurationError as error:
                raise _BadTimeout(f"{error}, or -1 for no limit") from None
        else:
            raise ValueError("can't specify a timeout for a non-blocking call")
        return isinstance(self._acquire(patience), Lease)

    def release(self) -> None:
        """If the store is away this raises, and the release is repeated in the background."""
        if failure := self._release():
            raise failure

    def __enter__(self) -> Lease:
        got = self._acquire(self._wait)
        if isinstance(got, Busy):
            raise LockTimeout(f"after {self._wait:g} s, {got}", got.key, got.holder)
        return got

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._pid == os.getpid():  # A fork leaves the block too, and holds nothing.
            self._release()  # The block has run. An error would say that it has not.

    def _acquire(self, patience: float) -> Lease | Busy:
        self._pid = os.getpid()
        store, scope, need = self._store(), current_scope(), self._need
        if shared := need.kind == "shared":
            store.check_waitlist("Lock(shared=True)")
        # A reader never passes the line, or a stream of readers would starve a writer.
        info, in_line = _info(self._pid, shared), patience > 0 or shared

        def attempt(this: Try) -> list[HeldLease] | Busy:
            fair = in_line and not this.turn
            claim = Claim(token(), self._ttl, info, need.limit, 0.0, "", this.turn, fair)
            return store.locker.acquire(
                ((need, claim),), _CALLER, reenter=scope, waited=this.waited
            )

        try:
            if isinstance(got := attempt(_FIRST), Busy):
                got = BlockingWait(store, _CALLER, patience, lambda _: (need,)).run(attempt, got)
        except BackendUnavailable as error:
            store.events.emit(Event("backend_error", self._key, reason=str(error)))
            raise
        if isinstance(got, Busy):
            store.events.emit(
                Event("conflict", got.key, None, None, patience, "timed_out", got.holder, str(got))
            )
            return got
        lease = Lease(got, (need,))
        acquisition = Acquisition(store.locker, lease, internals.running_request())
        scope.locks.setdefault(self, []).append(acquisition)
        return lease

    def _release(self) -> Exception | None:
        if self not in (scope := current_scope()).locks:
            raise LockNotHeld(f"this thread has not acquired {self!r}")
        return scope.release(self)

    def _store(self) -> Store:
        if self._backend is not None and not runtime.overrides:
            return _store_on(self._backend, self._app)
        store = find_store(self._app)
        store.check_ttl("ttl", self._ttl)
        return store


def _need(key: str, limit: object, shared: object) -> Need:
    holders = count("limit", limit, least=1, most=LARGEST_LIMIT)
    if not switch("shared", shared):
        return Need(check_key(key), limit=holders)
    if holders > 1:
        raise wrong("limit", limit, "a shared lock has no limit. Give one of the two")
    return Need.shared(check_key(key))


def _store_on(backend: str | Backend, app: Celery | None) -> Store:
    if isinstance(backend, str):
        return runtime_of(app or find_app(prefix_of)).store_at(backend)
    if isinstance(backend, Backend):
        return runtime.store_on(backend, find_publisher)
    raise ConfigurationError(f"backend is a {type(backend).__name__}: give a URL or a Backend")


@cache
def _info(pid: int, shared: bool) -> str:
    return _CALLER.info(shared=True) if shared else _CALLER.info()
