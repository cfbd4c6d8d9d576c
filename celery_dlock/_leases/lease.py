"""A holder's view of its lease.

A grant is *held*, then perhaps *lost*, and in the end *closed*.

* It is trusted, without asking, until the start of its last successful request plus its TTL, less
  a margin for drift. That is measured on this process's monotonic clock, so no blocked socket and
  no frozen thread can stretch it.
* Past that, the backend is asked once more. Anything but a yes is a loss.
* Loss is final, and is reported once.
* It is closed before the release is sent, so a renewal that the release overtakes is no loss.
"""

import os
from collections.abc import Callable, Sequence

from celery_dlock._core.events import Event, Kind, emit
from celery_dlock._core.holders import Caller
from celery_dlock.backends import Backend, Name
from celery_dlock.errors import BackendUnavailable, ConfigurationError, LockLost, LockNotHeld

RENEWALS_PER_TTL = 3
TAKEN_AWAY = "it expired or was broken"


class HeldLease:
    """One key, as held by one owner."""

    closed = False
    #: Its thread has ended, so no one can release it.
    abandoned = False
    #: How often its thread has entered it.
    depth = 1
    #: Where its thread looks for it.
    home: dict[tuple[Backend, str], "HeldLease"]

    def __init__(
        self,
        backend: Backend,
        name: Name,
        owner: str,
        fence: int,
        caller: Caller,
        ttl: float,
        max_hold: float,
        started: float,
        now: Callable[[], float],
    ) -> None:
        self.backend, self.name, self.owner, self.fence = backend, name, owner, fence
        self.caller, self.ttl, self.started, self._now = caller, ttl, started, now
        self._ends = started + max_hold
        self._pid = os.getpid()
        self._losses: list[object] = []
        self.loss = ""
        self._trust(started)

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the holder. It must neither renew nor release."""
        return self._pid != os.getpid()

    def term(self, now: float) -> float:
        return min(self.ttl, self._ends - now)

    def is_lost(self) -> bool:
        if not (self.loss or self.closed) and self._now() >= self._trusted_until:
            if not self.inherited:
                renew([self], self._now())
            elif not self._is_stored():
                self.loss = f"the lease on key {self.name.key!r} is gone: {TAKEN_AWAY}"
        return bool(self.loss)

    def lose(self, reason: str) -> None:
        claim = object()
        self._losses.append(claim)  # Atomic, so one of two threads reports.
        self.loss = self.loss or f"the lease on key {self.name.key!r} is gone: {reason}"
        if self._losses[0] is claim:
            self.tell("lost", self.loss)

    def tell(self, kind: Kind, reason: str = "") -> None:
        emit(Event(kind, self.name.key, *self.caller, self._now() - self.started, reason=reason))

    def _is_stored(self) -> bool:
        try:
            return any(t.running and t.owner == self.owner for t in self.backend.inspect(self.name))
        except BackendUnavailable:
            return False

    def _trust(self, asked: float) -> None:
        term = self.term(asked)
        self._trusted_until = asked + term * 0.98 - 0.002
        if term < self.ttl:
            self._ends = self._trusted_until
        self.due = min(asked + self.ttl / RENEWALS_PER_TTL, self._ends)

    def _answered(self, asked: float, renewed: bool | None) -> None:
        if renewed:
            self._trust(asked)
        elif renewed is None:
            self._unanswered(asked, "the store gave no answer for this key")
        elif not self.closed:
            self.lose(TAKEN_AWAY)

    def _unanswered(self, asked: float, error: object) -> None:
        self.due = min(self._now() + self.ttl / 10, self._trusted_until)
        if asked >= self._trusted_until and not self.closed:
            self.lose(f"it could not be renewed in time ({error})")


def renew(grants: Sequence[HeldLease], now: float) -> None:
    """Renew grants of one backend in one request."""
    for grant in grants:
        if grant.term(now) <= 0 and not grant.closed:
            grant.lose("it was held for lock_max_hold")
    grants = [grant for grant in grants if not (grant.loss or grant.closed)]
    if not grants:
        return
    hurry = min(grant.ttl for grant in grants) / RENEWALS_PER_TTL
    try:
        answers = grants[0].backend.renew([(g.name, g.owner, g.term(now)) for g in grants], hurry)
    except Exception as error:  # A third party's store may raise anything.
        grants[0].tell("backend_error", f"a renewal failed: {error}")
        for grant in grants:
            grant._unanswered(now, error)
    else:
        for grant, renewed in zip(grants, answers, strict=True):
            grant._answered(now, renewed)


class Lease:
    """The right to run one body. Safe to read from any thread."""

    def __init__(self, grants: Sequence[HeldLease], limit: int) -> None:
        self._grants = grants
        self._limit = limit

    def __repr__(self) -> str:
        return f"<Lease {self.fences}>"

    @property
    def key(self) -> str:
        """The key; of several, the first in sorted order."""
        return self._grants[0].name.key

    @property
    def fences(self) -> dict[str, int]:
        """For each key, a number that is greater than that of every earlier grant."""
        return {grant.name.key: grant.fence for grant in self._grants}

    @property
    def fence(self) -> int:
        """The fence of the one key, held by one holder at a time."""
        if len(self._grants) > 1:
            raise ConfigurationError("a lease on several keys has a fence for each: use .fences")
        if self._limit > 1:
            raise ConfigurationError(
                "with a limit above 1 a fence can't tell a stale holder from a rightful one"
            )
        return self._grants[0].fence

    @property
    def lost(self) -> bool:
        """Whether another may hold a key by now. Once true, it stays true."""
        return any(grant.is_lost() for grant in self._grants)

    def check(self) -> None:
        """Raise `LockLost` if the lease is lost, or `LockNotHeld` if it was released."""
        for grant in self._grants:
            if grant.is_lost():
                raise LockLost(grant.loss)
            if grant.closed:
                raise LockNotHeld(f"the lease on key {grant.name.key!r} was released")
