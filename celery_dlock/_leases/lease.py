"""A holder's view of its lease.

A lease is *held*, then perhaps *lost*, and in the end *closed*.

* The holder trusts it, without asking, until its TTL has passed since the start of the last
  successful request, less a margin for drift. That time is measured on this process's monotonic
  clock, so no blocked socket and no frozen thread can stretch it.
* After that, the store is asked once more, unless an event loop would have to wait for it. Anything
  but a yes is a loss.
* Loss is final, and is reported once.
* The lease is closed before the release is sent. So a renewal that comes after it is no loss.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from celery_dlock._admission.state import View
from celery_dlock._core.environment import Environment
from celery_dlock._core.events import Event, Kind
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import Need
from celery_dlock.backends._contract import LOCK, Name
from celery_dlock.backends._step import Batch
from celery_dlock.errors import BackendUnavailable, ConfigurationError, LockLost, LockNotHeld

RENEWALS_PER_TTL = 3
TAKEN_AWAY = "it expired or was broken"


class Holding(NamedTuple):
    """Who holds a lease, and for how long at a time and in all."""

    owner: str
    caller: Caller
    ttl: float
    max_hold: float


class Watching(Protocol):
    """See `Watch`."""

    is_deferred: bool

    def interrupt(self) -> None: ...


class HeldLease:
    """One key, as held by one owner."""

    closed = False
    #: Its thread or asyncio task has ended, so no one can release it.
    abandoned = False
    #: How often its holder has acquired it and not yet released it.
    depth = 1
    #: Why it is lost, if it is.
    loss = ""
    #: Its acquisition and release are events. A call's private lease is, if it has no other.
    is_reported = True
    #: An exclusive workflow holds the key, so a delivered call in this scope enters it too.
    is_of_workflow = False
    #: The asyncio task that has acquired it with a `Lock`. Others in its thread must not enter.
    coroutine: asyncio.Task[object] | None = None
    #: Reading it may ask the store. An event loop must not wait for that.
    asks_when_read = True
    #: It stands for all that its call holds, where a call is to count once.
    is_first = True
    #: The log has said that it is held for unusually long.
    was_long = False
    #: One for each running body that is to be interrupted if it is lost.
    watches: tuple[Watching, ...] = ()
    #: What else is to change in the step that releases it.
    with_release: tuple[Batch, ...] = ()
    #: Its lines as it was acquired, if it had to wait. Then its release knows who is next.
    view: View | None = None

    def __init__(
        self, env: Environment, need: Need, fence: int, holding: Holding, started: float
    ) -> None:
        self.env, self.need, self.name = env, need, need.name
        self.fence, self.started = fence, started
        self.owner, self.caller, self.ttl, max_hold = holding
        self._ends = started + max_hold
        self._pid = os.getpid()
        #: Releases it, given its name and its owner, without waiting for a broker.
        self.free: Callable[[Name, str], object] = env.backend.release
        self._losses: list[object] = []
        self._trusted_until = started
        self._trust(started)

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the holder. It must neither renew nor release."""
        return self._pid != os.getpid()

    def term(self, now: float) -> float:
        """For how long to renew it."""
        return min(self.ttl, self._ends - now)

    def is_lost(self) -> bool:
        if not (self.loss or self.closed) and (now := self.env.clock.now()) >= self._trusted_until:
            if self.inherited:
                if not self._is_stored():
                    self._mark(TAKEN_AWAY)
            elif self.asks_when_read:
                renew([self], now)
            else:
                self.distrust()
                self.report_loss()
        return bool(self.loss)

    def is_trusted(self, now: float) -> bool:
        return now < self._trusted_until

    def is_used_up(self, now: float) -> bool:
        """Whether its maximum hold is over."""
        return now >= (self._trusted_until if self._is_last_term else self._ends)

    def distrust(self) -> None:
        """Count it as lost, since its time has run out. `report_loss` has to follow."""
        if self.is_used_up(self.env.clock.now()):
            self._mark(
                f"it was held for {'lock_max_hold' if self.caller.task_name else 'max_hold'}"
            )
        else:
            self._mark("it could not be renewed in time")

    def lose(self, reason: str) -> None:
        self._mark(reason)
        self.report_loss()

    def report_loss(self) -> None:
        mine = object()
        self._losses.append(mine)  # Atomic, so only one of two threads reports the loss.
        if self._losses[0] is mine:
            self.report("lost", self.loss)

    def report(self, kind: Kind, reason: str = "") -> None:
        held = self.env.clock.now() - self.started
        self.env.events.emit(
            Event(kind, self.name.key, *self.caller, held, reason=reason, is_first=self.is_first)
        )

    def report_release(self) -> None:
        if self.env.events.are_heard and self.is_reported:
            self.report("released", self.loss)

    def on_answer(self, asked: float, renewed: bool | None) -> None:
        if renewed:
            self._trust(asked)
        elif renewed is None:
            self.on_no_answer(asked, "the store gave no answer for this key")
        elif not self.closed:
            self.lose(TAKEN_AWAY)

    def on_no_answer(self, asked: float, error: object) -> None:
        self.due = min(self.env.clock.now() + self.ttl / 10, self._trusted_until)
        if asked >= self._trusted_until and not self.closed:
            self.lose(f"it could not be renewed in time ({error})")

    def _mark(self, reason: str) -> None:
        self.loss = self.loss or f"the lease on key {self.name.key!r} is gone: {reason}"

    def _is_stored(self) -> bool:
        try:
            tenures = self.env.backend.inspect(self.name)
        except BackendUnavailable:
            return False
        return any(tenure.running and tenure.owner == self.owner for tenure in tenures)

    def _trust(self, asked: float) -> None:
        term = self.term(asked)
        self._trusted_until = max(self._trusted_until, asked + term * 0.98 - 0.002)
        self._is_last_term = term < self.ttl
        #: When to renew it.
        self.due = min(asked + self.ttl / RENEWALS_PER_TTL, self._trusted_until)


def renew(leases: Sequence[HeldLease], now: float) -> None:
    """Renew leases of one store in one request."""
    for held in leases:
        if held.is_used_up(now) and not held.closed:
            held.distrust()
            held.report_loss()
    if not (leases := [held for held in leases if not (held.loss or held.closed)]):
        return
    hurry = min(held.ttl for held in leases) / RENEWALS_PER_TTL
    try:
        answers = leases[0].env.backend.renew(
            [(h.name, h.owner, h.term(now)) for h in leases], hurry
        )
    except Exception as error:  # A third party's store may raise anything.
        leases[0].report("backend_error", f"a renewal failed: {error}")
        for held in leases:
            held.on_no_answer(now, error)
    else:
        for held, renewed in zip(leases, answers, strict=True):
            held.on_answer(now, renewed)


class Lease:
    """The right to run one body. Safe to read from any thread."""

    def __init__(self, held: Sequence[HeldLease], own: Sequence[Need]) -> None:
        """The leases on the holder's ``own`` keys come first."""
        self._held = held
        self._own = own

    def __repr__(self) -> str:
        return f"<Lease {self.fences}>"

    @property
    def key(self) -> str:
        """The task's own key. If it has several, or only needs, the first in sorted order."""
        return next(iter(self.fences), self._held[0].name.key)

    @property
    def fences(self) -> dict[str, int]:
        """For each key, a number that is greater than that of every earlier holder."""
        return {held.name.key: held.fence for held in self._held if held.name.facet == LOCK}

    @property
    def fence(self) -> int:
        """The fence, for a lease on one key that has one holder at a time."""
        if self._own[0].facet != LOCK:
            raise ConfigurationError(
                "this task has no key of its own, and so no fence: use .fences"
            )
        if len(self._own) > 1:
            raise ConfigurationError("a lease on several keys has a fence for each: use .fences")
        if self._own[0].limit > 1:
            raise ConfigurationError(
                "a shared key, or a limit above 1, lets several hold the key at once. Then a fence "
                "can't tell a stale holder from a rightful one"
            )
        return self._held[0].fence

    @property
    def lost(self) -> bool:
        """Whether someone else may hold a key by now. Once true, it stays true."""
        return any(held.is_lost() for held in self._held)

    def check(self) -> None:
        """Raise `LockLost` if the lease is lost, or `LockNotHeld` if it was released."""
        for held in self._held:
            if held.is_lost():
                for watch in held.watches:  # Now, or it would land in the body's clean-up.
                    watch.interrupt()
                raise LockLost(held.loss)
            if held.closed:
                raise LockNotHeld(f"the lease on key {held.name.key!r} was released")


def parts_of(lease: Lease) -> Sequence[HeldLease]:
    """Not a member of `Lease`, which is public."""
    return lease._held  # noqa: SLF001
