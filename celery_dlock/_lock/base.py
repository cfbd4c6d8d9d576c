"""What both kinds of lock have in common: their arguments, their store and their attempts."""

import math
import os
from datetime import timedelta
from functools import lru_cache, partial

from celery import Celery

from celery_dlock._admission.arrival import Request
from celery_dlock._admission.waiter import Waiter
from celery_dlock._base.values import count, seconds, switch, wrong
from celery_dlock._celery import internals
from celery_dlock._celery.app import find_app, find_courier, find_store, runtime_of
from celery_dlock._celery.config.settings import prefix_of
from celery_dlock._core.events import Event
from celery_dlock._core.holders import Busy, Caller
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._keys.limits import LARGEST_LIMIT, check_key
from celery_dlock._leases.blocking import BlockingWait, Got, Steps, Try
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.scope import ReentryScope
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store
from celery_dlock.backends import Backend, Claim
from celery_dlock.errors import BackendUnavailable, ConfigurationError, LockTimeout

_CALLER = Caller()
_TTL, _ONE = 30, 1


class _BadTimeout(ConfigurationError, ValueError):
    """`threading.RLock` raises the second."""


class BaseLock:
    _pid = 0

    def __init__(
        self,
        key: str,
        *,
        backend: str | Backend | None = None,
        ttl: float | timedelta = _TTL,
        limit: int = _ONE,
        wait: float | timedelta | None = None,
        shared: bool = False,
        max_hold: float | timedelta | None = None,
    ) -> None:
        self._key = check_key(key)
        # A lock is often made for one use, and checking a default again would show in its cost.
        self._ttl = _TTL if ttl is _TTL else seconds("ttl", ttl, least=0.1)
        self._need = Need(self._key) if limit is _ONE and not shared else _need(key, limit, shared)
        self._waiter = Waiter("", self._need.name, (self._need,), self._ttl)
        self._wait = math.inf if wait is None else seconds("wait", wait)
        self._max_hold = math.inf if max_hold is None else seconds("max_hold", max_hold, least=0.1)
        # Celery's current app is per thread, and at import time there may be none yet.
        self._app = internals.app_of_this_thread()
        self._backend = backend
        if backend is not None:
            self._check_backend(backend)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._key!r}>"

    def _check_backend(self, backend: str | Backend) -> None:
        if not (isinstance(backend, str) and self._ttl >= runtime.min_ttls.get(backend, math.inf)):
            _store_on(backend, self._app).check_ttl("ttl", self._ttl)

    def _store(self, app: Celery | None = None) -> Store:
        """``app`` is the current one of the thread that this one works for."""
        if self._backend is None or runtime.overrides:
            store = find_store(self._app or app)
        else:
            store = _store_on(self._backend, self._app or app)
        if self._ttl < store.capabilities.min_ttl:
            store.check_ttl("ttl", self._ttl)
        return store

    def _attempt(self, store: Store, scope: ReentryScope, patience: float, this: Try) -> Got:
        need = self._need
        if shared := need.kind == "shared":
            store.check_waitlist("Lock(shared=True)")
        # A reader never passes the line, or a stream of readers would starve a writer.
        passes = (need,) if this.passes or not (patience > 0 or shared) else ()
        claim = Claim(token(), self._ttl, _info(os.getpid(), self._ttl))
        request = Request(self._waiter, claim, this.place, None, passes)
        return store.locker.acquire(
            request, _CALLER, reenter=scope, max_hold=self._max_hold, waited=this.waited
        )

    def _waiting(
        self,
        store: Store,
        scope: ReentryScope,
        patience: float,
        busy: Busy,
        first: Try,
        nested: bool,
    ) -> Steps:
        gate, clock = store.locker.gate, store.clock
        wait = BlockingWait(gate, clock, first.place, patience, lambda _: self._waiter, nested)
        got = yield from wait.steps(partial(self._attempt, store, scope, patience), busy)
        if isinstance(got, Busy):
            store.events.emit(
                Event("conflict", got.key, None, None, patience, "timed_out", got.holder, str(got))
            )
        return got

    def _report(self, store: Store, error: BackendUnavailable) -> None:
        store.events.emit(Event("backend_error", self._key, reason=str(error)))

    def _lease_or_timeout(self, got: Lease | Busy) -> Lease:
        if isinstance(got, Busy):
            raise LockTimeout(f"after {self._wait:g} s, {got}", got.key, got.holder)
        return got


def patience_of(blocking: bool, timeout: float | timedelta) -> float:
    """Reads the arguments of `threading.RLock.acquire`."""
    if timeout == -1:
        return math.inf if blocking else 0.0
    if not blocking:
        raise ValueError("can't specify a timeout for a non-blocking call")
    try:
        return seconds("timeout", timeout)
    except ConfigurationError as error:
        raise _BadTimeout(f"{error}, or -1 for no limit") from None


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
        return runtime.store_given(backend, find_courier)
    raise ConfigurationError(f"backend is a {type(backend).__name__}: give a URL or a Backend")


@lru_cache(maxsize=64)
def _info(pid: int, ttl: float) -> str:
    return _CALLER.info(ttl=round(ttl * 1000))
