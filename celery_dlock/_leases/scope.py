"""What the current thread or greenlet holds, so that it can enter it again."""

import os
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from celery_dlock._leases.lease import HeldLease, Lease
from celery_dlock.backends import Backend

if TYPE_CHECKING:
    from celery_dlock._leases.locker import Locker


@dataclass
class Acquisition:
    """One `Lock.acquire` that has not been released."""

    locker: "Locker"
    lease: Lease
    #: The request of the task that acquired it, while that task runs.
    request: object


class ReentryScope:
    def __init__(self, ident: tuple[int, int]) -> None:
        self.ident = ident
        self.grants: dict[tuple[Backend, str], HeldLease] = {}
        self.locks: dict[object, list[Acquisition]] = {}

    def has_lock_on(self, grant: HeldLease) -> bool:
        return any(grant in each.lease._grants for held in self.locks.values() for each in held)

    def abandon(self) -> None:
        """Have every `Lock` released, since no one is left who could do it."""
        for acquisitions in list(self.locks.values()):
            for acquisition in acquisitions:
                acquisition.locker.abandon(acquisition.lease)

    __del__ = abandon


class _ThreadEnd:
    """Is collected when its thread ends. A scope may outlive that, in a copy of the context."""

    def __init__(self) -> None:
        self.strands: WeakSet[ReentryScope] = WeakSet()

    def __del__(self) -> None:
        for scope in self.strands:
            scope.abandon()


_current: ContextVar[ReentryScope | None] = ContextVar("celery_dlock.scope", default=None)
_thread = threading.local()


def current_scope() -> ReentryScope:
    # Each greenlet has its own context, but a context can be copied to a thread or a fork.
    ident = (os.getpid(), threading.get_ident())
    scope = _current.get()
    if scope is None or scope.ident != ident:
        _current.set(scope := ReentryScope(ident))
        vars(_thread).setdefault("end", _ThreadEnd()).strands.add(scope)
    return scope
