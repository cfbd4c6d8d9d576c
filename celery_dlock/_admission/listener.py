"""A place in line for a `Lock` or a direct call, which waits in its own process.

Its entry holds no message. Its process leaves one sign of life for all of its waiters, so the
entries of a process that has died are removed as they come to the front.
"""

import math
import os
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from celery_dlock._admission import state, transitions
from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.changes import LONGEST_STAY
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._admission.gate import Gate
from celery_dlock._admission.siblings import Families
from celery_dlock._admission.sweep import Sweep
from celery_dlock._admission.waiter import Waiter, waiter_in
from celery_dlock._core.holders import Busy
from celery_dlock._core.ids import token
from celery_dlock.backends import Claim
from celery_dlock.backends._connections import going_first
from celery_dlock.backends._step import Batch, Put, micros
from celery_dlock.errors import BackendUnavailable

#: How long its process's sign of life lasts, and its turn.
TTL = 3.0
LONGEST_SLEEP = TTL / 3
#: The sweep removes an entry that has stayed for too long. Its waiter then takes its place again.
_LONGEST_FOLLOWING = LONGEST_STAY / 10


class Sleep(NamedTuple):
    """How long a waiter may sleep before it looks again."""

    #: If something wakes it when its turn comes.
    seconds: float
    #: If nothing does.
    poll: float
    #: Sleeps until the store's wake-up, if the store has those.
    listen: Callable[[float], object] | None = None
    #: Only time has to pass.
    timed: bool = False
    rank: int = 0
    #: Equal for waiters that may follow one another. See `Sibling`.
    wants: Hashable = None
    #: If it follows another.
    longest: float = 0.0
    #: Where the threads of this process find their siblings.
    families: Families | None = None


@dataclass
class Presence:
    """What the listeners of one process share."""

    id: str = field(default_factory=token)
    #: When its sign of life was last sent, and when the last one that has arrived was.
    asked: float = -math.inf
    shown: float = -math.inf
    sweep: Sweep | None = None
    families: Families = field(default_factory=Families)


class Listener:
    def __init__(self, gate: Gate, waiter: Waiter, place: Place) -> None:
        self._gate, self._link, self._place = gate, gate.lines.link, place
        known = self._link.known.presence
        self._presence: Presence = known.get(os.getpid()) or known.setdefault(
            os.getpid(), Presence()
        )
        self.waiter = waiter._replace(
            id=token(), ttl=TTL, tag="", listener=self._presence.id, since=time.time()
        )
        self._began = self._link.clock.now()
        self._listening = ExitStack()
        self._listen: Callable[[float], object] | None = None

    def wait(self, busy: Busy, seconds: float) -> Sleep:
        """After a refusal: keep its place, and return a sleep of at most that long."""
        place, is_overdue = self._place, self.show_life()
        if not place.waiter or place.waiter.turn:
            self._join()
        elif (view := place.view) and (is_overdue or _is_first(place.waiter, view)):
            self._gate.lines.try_to_advance(place.waiter.lines, view)
        seconds = min(seconds, busy.seconds + 0.001) if busy.timed else seconds
        if busy.timed and not (self._listen or self._link.backend.capabilities.across_processes):
            poll = seconds  # A test's clock, which may have days to go.
        else:
            waited = self._link.clock.now() - self._began
            poll = min(seconds, max(waited / 20, 0.002), 0.1)
        waiter = self.waiter
        return Sleep(
            min(seconds, LONGEST_SLEEP),
            poll,
            self._listen,
            busy.timed,
            waiter.rank,
            wants=(waiter.needs, waiter.tier, waiter.tenant),
            longest=min(seconds, _LONGEST_FOLLOWING),
            families=self._presence.families,
        )

    def expect_turn(self) -> None:
        """If the guess is right, the next attempt needs no look at the store first."""
        self.show_life()
        if waiter := self._place.waiter:
            turn = self._place.turn = transitions.turn_of(waiter)
            self._place.waiter = waiter._replace(turn=turn, version=turn, lines=())

    def is_held_up_for_another_key(self) -> bool:
        """Whether a line is kept idle for a waiter with several needs, and has been for a while."""
        view, lines = self._place.view, [need.line for need in self.waiter.needs]
        fronts = (waiter_in(row) for line in lines if view for row in view[line].front(1, 0))
        has_waited = self._link.clock.now() - self._began >= LONGEST_SLEEP
        return has_waited and any(each and len(each.needs) > 1 for each in fronts)

    def show_life(self) -> bool:
        """Returns whether it was time to. There may be no worker to sweep, so it starts a sweep."""
        presence, now = self._presence, self._link.clock.now()
        was_waiting, is_due = now - presence.shown < TTL, now - presence.asked >= LONGEST_SLEEP
        # While the last sign lasts, one waiter is enough to renew it.
        if was_waiting and not is_due:
            return False
        presence.asked = now if is_due else presence.asked
        sign = Put(state.sign_of_life(presence.id), "alive", "", "", micros(TTL))
        # Thousands of new waiters may be queueing for a connection.
        with going_first() if is_due else nullcontext():
            self._link.ask([Batch((), [sign])])
        presence.shown = max(presence.shown, now)
        if was_waiting:
            presence.sweep = presence.sweep or Sweep(self._gate.lines)
            # A sweep can outlast the sign, and the waiter's patience.
            self._link.env.run_apart(presence.id, partial(_run, presence.sweep))
        return True

    def leave(self) -> None:
        self.stop_listening()
        self._gate.leave(self._place, in_any_state=True)

    def stop_listening(self) -> None:
        self._listening.close()

    def _join(self) -> None:
        backend = self._link.backend
        if backend.capabilities.wake_ups and not self._listen:
            self._listen = self._listening.enter_context(backend.listen(self.waiter.id))
        request = Request(self.waiter, Claim("", TTL), self._place)
        self._gate.park(request, "", LONGEST_STAY, always=True)
        if parked := self._place.waiter:
            self.waiter = self.waiter._replace(rank=parked.rank, joined=parked.joined)


def _run(sweep: Sweep) -> None:
    with suppress(BackendUnavailable, BrokerUnavailable):
        sweep.run()


def _is_first(waiter: Waiter, view: state.View) -> bool:
    return any(view[line].is_first(waiter.id) for line in waiter.lines)
