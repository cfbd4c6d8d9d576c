"""`Lock`: the keys of tasks, for code that is not a task."""

import math
import os
from datetime import timedelta
from functools import cache
from logging import ERROR, WARNING
from types import TracebackType
from typing import Any, cast

from celery_dlock._celery.app import locker_at, overrides, site_of
from celery_dlock._celery.broker.publisher import find_publisher
from celery_dlock._celery.config.settings import address_of, prefix_of
from celery_dlock._celery.current import find_app, running_request, this_thread_s_app
from celery_dlock._core.events import Event, emit, logger
from celery_dlock._core.holders import Busy, Caller, token
from celery_dlock._holder import Holder
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.locker import LARGEST_LIMIT, Locker, check_key
from celery_dlock._leases.scope import Acquisition, current_scope
from celery_dlock._values import count, seconds
from celery_dlock.backends import Backend, Claim
from celery_dlock.errors import BackendUnavailable, ConfigurationError, LockNotHeld, LockTimeout

_CALLER = Caller()
_TTL, _ONE = 30, 1
_by_url: dict[str, tuple[Any, dict[str, Any], Locker]] = {}


class _BadTimeout(ConfigurationError, ValueError):
    """`threading.RLock` raises the second."""


class Lock:
    """A re-entrant lock on one key, renewed for as long as it is held.

    ``backend`` is a URL or a backend, by default the current app's. ``with`` waits for ``wait``
    seconds, or for ever, and gives the `Lease`.
    """

    def __init__(
        self,
        key: str,
        *,
        backend: str | Backend | None = None,
        ttl: float | timedelta = _TTL,
        limit: int = _ONE,
        wait: float | timedelta | None = None,
    ) -> None:
        self._key = check_key(key)
        # A lock is often made for one use, and reading a default again would show in its cost.
        self._ttl = _TTL if ttl is _TTL else seconds("ttl", ttl, least=0.1)
        self._limit = 1 if limit is _ONE else count("limit", limit, least=1, most=LARGEST_LIMIT)
        self._wait = math.inf if wait is None else seconds("wait", wait)
        # Celery's current app is per thread, and at import time there may be none yet.
        self._app = this_thread_s_app()
        self._backend = backend
        self._pid = 0
        if backend is not None:
            _locker_for(backend, self._app).check_ttl("ttl", self._ttl)

    def __repr__(self) -> str:
        return f"<Lock {self._key!r}>"

    @property
    def acquired(self) -> bool:
        """Whether this thread or greenlet has acquired this object and not released it."""
        return self in current_scope().locks

    def holders(self) -> list[Holder]:
        return self._locker().holders(self._key)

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
        return isinstance(self._enter(patience), Lease)

    def release(self) -> None:
        """If the backend is away this raises, and the release is repeated in the background."""
        if failure := self._leave():
            raise failure

    def __enter__(self) -> Lease:
        got = self._enter(self._wait)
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
            self._leave()  # The block has run: an error now would tell the caller that it has not.

    def _enter(self, patience: float) -> Lease | Busy:
        self._pid = os.getpid()
        locker, info = self._locker(), _info(self._pid)

        def attempt(waited: float) -> Lease | Busy:
            claim = Claim(token(), self._ttl, info, self._limit)
            return locker.take((self._key,), claim, _CALLER, waited=waited)

        try:
            got = locker.poll(attempt, patience)
        except BackendUnavailable as error:
            emit(Event("backend_error", self._key, reason=str(error)))
            raise
        if isinstance(got, Busy):
            emit(
                Event("conflict", got.key, None, None, patience, "timed_out", got.holder, str(got))
            )
        else:
            current_scope().locks.setdefault(self, []).append(
                Acquisition(locker, got, running_request())
            )
        return got

    def _leave(self) -> Exception | None:
        locks = current_scope().locks
        if self not in locks:
            raise LockNotHeld(f"this thread has not acquired {self!r}")
        last = locks[self].pop()
        if not locks[self]:
            del locks[self]
        return last.locker.release(last.lease)

    def _locker(self) -> Locker:
        if self._backend is not None and not overrides:
            return _locker_for(self._backend, self._app)
        site = overrides[-1] if overrides else site_of(self._app or find_app(_store_of))
        site.locker.check_ttl("ttl", self._ttl)
        return site.locker


def settle_locks(task: Any, *, failed: bool) -> None:
    """As a task ends, release the locks that it has left if it failed, and else warn of them."""
    for lock, acquisitions in list(current_scope().locks.items()):
        if not (left := [each for each in acquisitions if each.request is task.request]):
            continue
        for acquisition in left:
            acquisition.request = None
            if failed:
                cast(Lock, lock)._leave()
        level, what = (ERROR, "raised, so it is released") if failed else (WARNING, "returned")
        logger.log(level, "%s[%s] still had %r when it %s", task.name, task.request.id, lock, what)


def _store_of(app: Any) -> tuple[str, str]:
    return address_of(app).url, prefix_of(app)


def _locker_for(backend: str | Backend, app: Any) -> Locker:
    if not isinstance(backend, str):
        if isinstance(backend, Backend):
            return Locker(backend, find_publisher)
        raise ConfigurationError(f"backend is a {type(backend).__name__}: give a URL or a Backend")
    app = app or find_app(prefix_of)
    # Reading Celery's settings costs as much as a round trip, so do it when they have changed.
    conf, known = app.conf, _by_url.get(backend)
    if known is None or known[0] is not conf or known[1] != conf.changes:
        options = address_of(app).options if backend == conf.get("dlock_backend_url") else {}
        locker = locker_at(backend, options, prefix_of(app))
        known = _by_url[backend] = conf, dict(conf.changes), locker
    return known[2]


@cache
def _info(pid: int) -> str:
    return _CALLER.info()
