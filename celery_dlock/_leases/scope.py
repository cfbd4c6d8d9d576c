"""What a thread, a greenlet or an asyncio task holds, so that it can acquire it again at once."""

import asyncio
import gc
import os
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet, ref

from celery_dlock._core.needs import Need
from celery_dlock._leases.lease import HeldLease, Lease, parts_of
from celery_dlock.backends import Backend, Name, Tenure
from celery_dlock.errors import ConfigurationError


class Releaser(Protocol):
    def release(self, lease: Lease) -> Exception | None: ...

    def abandon(self, lease: Lease) -> None: ...

    def stop_renewing(self, held: HeldLease) -> None: ...

    def close(self, held: HeldLease) -> Exception | None: ...

    def close_later(self, held: HeldLease, error: Exception) -> Exception: ...


@dataclass
class Acquisition:
    """One `Lock.acquire` that has not been released."""

    locker: Releaser
    lease: Lease
    #: The request of the task that acquired it, while that task runs.
    request: object
    #: That task has returned.
    is_left: bool = False


class ReentryScope:
    def __init__(self, ident: tuple[int, int] = (0, 0)) -> None:
        self.ident = ident
        #: By `Lock`, oldest first.
        self.locks: dict[object, list[Acquisition]] = {}
        #: The key that a local call lacked first, while it waits.
        self.waits_for = ""
        self._held: dict[tuple[Backend, Name], HeldLease] = {}

    @property
    def is_empty(self) -> bool:
        return not self._held

    def add(self, held: HeldLease) -> None:
        self._held[held.env.backend, held.name] = held

    def discard(self, held: HeldLease) -> None:
        if self._held.get(place := (held.env.backend, held.name)) is held:
            del self._held[place]

    def held(self) -> list[HeldLease]:
        return [held for held in self._held.values() if not held.closed]

    def of_workflows(self) -> "ReentryScope | None":
        """The part that a delivered call may enter. The rest is what earlier tasks have kept."""
        part = None
        for held in self._held.values():
            if held.is_of_workflow:
                (part := part or ReentryScope()).add(held)
        return part

    def find(self, backend: Backend, need: Need) -> HeldLease | None:
        held = self._held.get((backend, need.name))
        return _serving(need, held) if held and not held.closed else None

    def find_among(self, need: Need, holders: Sequence[Tenure]) -> HeldLease | None:
        """A lease in the same store, acquired through another spelling of its URL."""
        owners = {tenure.owner for tenure in holders}
        mine = (held for held in self.held() if held.name == need.name and held.owner in owners)
        return next((_serving(need, held) for held in mine), None)

    def has_lock_on(self, held: HeldLease) -> bool:
        return any(held in parts_of(each.lease) for some in self.locks.values() for each in some)

    def release(self, lock: object) -> Exception | None:
        """Undo the last acquisition of this `Lock`. Returns the error if the store is away."""
        last = self.pop(lock)
        return last.locker.release(last.lease)

    def pop(self, lock: object) -> Acquisition:
        last = self.locks[lock].pop()
        if not self.locks[lock]:
            del self.locks[lock]
        return last

    def release_unreachable(self, *, collect: bool) -> list[str]:
        """Release, and describe, each `Lock` that a task has left and that nothing refers to."""
        left = [(ref(x), repr(x), some) for x, some in self.locks.items() if some[0].is_left]
        for lock, _, _ in left:
            del self.locks[lock()]
        if collect and any(lock() for lock, _, _ in left):
            gc.collect()  # It may be in a cycle.
        self.locks.update((kept, some) for lock, _, some in left if (kept := lock()))
        gone = [(name, some) for lock, name, some in left if lock() not in self.locks]
        for _, acquisitions in gone:
            for each in acquisitions:
                each.locker.release(each.lease)
        return [name for name, _ in gone]

    def abandon(self) -> None:
        """Have every `Lock` released, since no one is left who could do it."""
        for acquisitions in list(self.locks.values()):
            for acquisition in acquisitions:
                acquisition.locker.abandon(acquisition.lease)

    __del__ = abandon


def _serving(need: Need, held: HeldLease) -> HeldLease:
    """Acquiring again never gives more than is held. To wait would be to wait for oneself."""
    has = held.need
    if not (has.is_exclusive or (has.kind == need.kind and has.limit <= need.limit)):
        raise ConfigurationError(
            f"key {need.key!r} is held {_way(has)} here, so others may hold it too, and it can't "
            f"be acquired {_way(need)}. Release it first"
        )
    if need.kind != "shared" and _is_another_coroutine(held.coroutine):
        raise ConfigurationError(
            f"key {need.key!r} is held by another coroutine of this thread, and waiting would "
            "block the event loop that it needs. Use AsyncLock in coroutines"
        )
    return held


def _way(need: Need) -> str:
    return "as a reader" if need.kind == "shared" else f"with a limit of {need.limit}"


def _is_another_coroutine(holder: asyncio.Task[object] | None) -> bool:
    if holder is None or holder.done() or not holder.get_loop().is_running():
        return False
    return holder is not asyncio.current_task(holder.get_loop())


class _ThreadEnd:
    """Is collected when its thread ends. A scope may outlive that, in a copy of the context."""

    def __init__(self) -> None:
        self.scopes: WeakSet[ReentryScope] = WeakSet()

    def __del__(self) -> None:
        for scope in self.scopes:
            scope.abandon()


_current: ContextVar[ReentryScope | None] = ContextVar("celery_dlock.scope", default=None)
_thread = threading.local()


def forget(held: HeldLease) -> None:
    """For a closed lease, which no scope has a use for. So it does not matter whose this one is."""
    if scope := _current.get():
        scope.discard(held)


def current_scope() -> ReentryScope:
    # Each greenlet has its own context, but a context can be copied to a thread or a fork.
    ident = (os.getpid(), threading.get_ident())
    scope = _current.get()
    if scope is None or scope.ident != ident:
        _current.set(scope := ReentryScope(ident))
        vars(_thread).setdefault("end", _ThreadEnd()).scopes.add(scope)
    return scope
