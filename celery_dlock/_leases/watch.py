"""Watches the leases of a body that is to stop when one of them is lost."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from celery_dlock._leases.lease import HeldLease

#: How long the renewer gets once a lease is seen to be overdue. A process that was frozen, or in a
#: long C call, may still have its lease.
_GRACE = 0.25


class Interrupted(BaseException):
    """Not an `Exception`, so that neither ``except Exception`` nor ``autoretry_for`` stops it."""


class Watch:
    """It makes no request and writes no log, so a signal handler and an event hub can use it."""

    def __init__(self, leases: Sequence[HeldLease]) -> None:
        """Make it in the thread or greenlet of the body."""
        self._leases, self._body = leases, _here()
        self._overdue_since: dict[HeldLease, float] = {}
        #: The body has ended, or has had its one interruption.
        self.is_over = False
        self.is_deferred = False
        #: Something can interrupt the body's thread.
        self.is_armed = False
        self.interruption: Interrupted | None = None
        for held in leases:
            held.watches += (self,)

    @property
    def loss(self) -> str:
        return next((held.loss for held in self._leases if held.loss), "")

    def is_due(self) -> bool:
        """Whether to interrupt now. It does not wait for a renewer that a silent store holds up."""
        if self.is_over or self.is_deferred:
            return False
        for held in self._leases:
            now = held.env.clock.now()
            if held.is_trusted(now):
                self._overdue_since.pop(held, None)
            elif held.is_used_up(now) or now - self._overdue_since.setdefault(held, now) > _GRACE:
                held.distrust()
        return bool(self.loss)

    def take(self) -> Interrupted | None:
        """What to raise in the body now, if anything. There is one at most."""
        if not self.is_due():
            return None
        self.is_over, self.interruption = True, Interrupted(self.loss)
        return self.interruption

    def interrupt(self) -> None:
        """Raise the interruption if it is due, and if this is the body."""
        if _here() == self._body and (interruption := self.take()):
            raise interruption

    def close(self) -> None:
        for held in self._leases:
            held.watches = tuple(each for each in held.watches if each is not self)
            if held.loss:
                held.report_loss()


@contextmanager
def deferring(leases: Sequence[HeldLease]) -> Iterator[None]:
    """Interrupt for these leases as the block ends, and not during it."""
    watches = [watch for held in leases for watch in held.watches]
    for watch in watches:
        watch.is_deferred = True
    try:
        yield
    finally:
        for watch in watches:
            watch.is_deferred = False
    for watch in watches:
        watch.interrupt()


def _here() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
