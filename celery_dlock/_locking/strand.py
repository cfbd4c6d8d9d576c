"""What the current thread or greenlet holds, so that it can enter it again."""

import os
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from celery_dlock._locking.lease import Grant, Lease
from celery_dlock.backends import Backend

if TYPE_CHECKING:
    from celery_dlock._locking.locker import Locker


@dataclass
class Acquisition:
    """One `Lock.acquire` that has not been released."""

    locker: "Locker"
    lease: Lease
    #: The request of the task that acquired it, while that task runs.
    request: object


class Strand:
    def __init__(self, ident: tuple[int, int]) -> None:
        self.ident = ident
        self.grants: dict[tuple[Backend, str], Grant] = {}
        self.locks: dict[object, list[Acquisition]] = {}

    def has_lock_on(self, grant: Grant) -> bool:
        return any(grant in each.lease._grants for held in self.locks.values() for each in held)

    def abandon(self) -> None:
        """Have every `Lock` released, since no one is left who could do it."""
        for acquisitions in list(self.locks.values()):
            for acquisition in acquisitions:
                acquisition.locker.abandon(acquisition.lease)

    __del__ = abandon


class _ThreadEnd:
    """Is collected when its thread ends. A strand may outlive that, in a copy of the context."""

    def __init__(self) -> None:
        self.strands: WeakSet[Strand] = WeakSet()

    def __del__(self) -> None:
        for strand in self.strands:
            strand.abandon()


_current: ContextVar[Strand | None] = ContextVar("celery_dlock.strand", default=None)
_thread = threading.local()


def current_strand() -> Strand:
    # Each greenlet has its own context, but a context can be copied to a thread or a fork.
    ident = (os.getpid(), threading.get_ident())
    strand = _current.get()
    if strand is None or strand.ident != ident:
        _current.set(strand := Strand(ident))
        vars(_thread).setdefault("end", _ThreadEnd()).strands.add(strand)
    return strand
