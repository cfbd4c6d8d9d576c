"""Finds out whether a waiter can have one of its needs now, and keeps that need for it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from celery_dlock._core.holders import Caller, clashes, pause_among
from celery_dlock._core.needs import UNLIMITED, Kind, Need
from celery_dlock._leases import rates
from celery_dlock._waitlist.dispatch import waitlist_of
from celery_dlock._waitlist.waiter import Waiter, read
from celery_dlock.backends import Backend, Claim, Name, Tenure

#: A waiter with this many ahead of it waits, whatever they need.
_MOST_AHEAD = 50
#: A timer ends with the lease of this owner.
UNTIL = "until"


class Lack(NamedTuple):
    need: Need
    #: Seconds after which it may be had, even if no one releases anything.
    seconds: float = math.inf
    #: Only time has to pass.
    timed: bool = False
    #: That time is a pause's.
    paused: bool = False
    #: Older waiters come first.
    behind: bool = False
    #: It lacks nothing, but has its turn already.
    woken: bool = False


def lack_of(backend: Backend, need: Need, waiter: Waiter) -> Lack | None:
    return _LOOKS[need.kind](backend, need, waiter)


def turn_for(need: Need, waiter: Waiter, owner: str) -> Claim | None:
    """The lease that keeps a need for a woken waiter. Its tag keeps it from getting two."""
    entry, info, _ = waiter
    shared = {"shared": True} if need.kind == "shared" else {}
    who = Caller(info.task_name or None, info.task_id or None).info(rank=entry.rank, **shared)
    if need.kind == "rate":  # Brief, or a call that is stuck in a backlog would leave it unused.
        return Claim(
            owner, min(max(10 * need.seconds, 0.25), info.turn), who, UNLIMITED, tag=info.id
        )
    return Claim(owner, info.turn, who, need.limit, tag=info.id) if need.is_lease else None


def lack_among(need: Need, waiter: Waiter, holders: Sequence[Tenure]) -> Lack | None:
    """As far as the holders of a key go."""
    if pause := pause_among(holders):
        return Lack(need, pause.remaining, timed=True, paused=True)
    if _has_turn(waiter, holders):
        return Lack(need, min(tenure.remaining for tenure in holders), woken=True)
    if len(holders) < need.limit and not clashes(need, holders):
        return None
    in_hold = not any(tenure.running for tenure in holders)
    return Lack(need, min(tenure.remaining for tenure in holders), timed=in_hold)


def _key(backend: Backend, need: Need, waiter: Waiter) -> Lack | None:
    holders = backend.inspect(need.name)
    lack = lack_among(need, waiter, holders)
    if lack and (lack.timed or lack.woken):
        return lack
    ahead = _ahead(backend, need, waiter, holders, min(need.limit, _MOST_AHEAD))
    is_full = len(holders) + len(ahead) >= need.limit or len(ahead) == _MOST_AHEAD
    if ahead and (lack or is_full or any(other.kind != need.kind for other in ahead)):
        return (lack or Lack(need))._replace(behind=True)
    return lack


def _rate(backend: Backend, need: Need, waiter: Waiter) -> Lack | None:
    if paused := _unpaused(backend, need, waiter):
        return paused
    turns = backend.inspect(need.name)
    if _has_turn(waiter, turns):
        return Lack(need, woken=True)
    if _ahead(backend, need, waiter, turns, len(turns) + 1):
        return Lack(need, behind=True)
    wait = rates.read(backend, need).wait + len(turns) * need.seconds - rates.LEAD
    if wait <= 0:
        return None
    return Lack(need, min([wait, *(turn.remaining for turn in turns)]), timed=True)


def _unpaused(backend: Backend, need: Need, waiter: Waiter) -> Lack | None:
    pause = pause_among(backend.inspect(Name(need.key)))
    return pause and Lack(need, pause.remaining, timed=True, paused=True)


def _timer(backend: Backend, need: Need, waiter: Waiter) -> Lack | None:
    left = time_left(backend, need)
    return Lack(need, left, timed=True) if left > 0 else None


def time_left(backend: Backend, timer: Need) -> float:
    leases = backend.inspect(timer.name)
    return next((tenure.remaining for tenure in leases if tenure.owner == UNTIL), 0.0)


def _has_turn(waiter: Waiter, leases: Sequence[Tenure]) -> bool:
    return any(tenure.tag == waiter.info.id for tenure in leases)


def _ahead(
    backend: Backend, need: Need, waiter: Waiter, holders: Sequence[Tenure], most: int
) -> list[Need]:
    """What the older waiters in the need's line want of it, apart from those that have a turn."""
    others = filter(None, (read(e, need.key) for e in waitlist_of(backend).first(need.name, most)))
    older = (x for x in others if x.place < waiter.place and not _has_turn(x, holders))
    return [other.info.need_for(need.name) or need for other in older]


_LOOKS: dict[Kind, Callable[[Backend, Need, Waiter], Lack | None]] = {
    "key": _key,
    "shared": _key,
    "rate": _rate,
    "unpaused": _unpaused,
    "timer": _timer,
}
