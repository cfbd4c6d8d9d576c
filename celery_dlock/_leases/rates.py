"""A rate is one stored time: when the next start is due, if no burst is used. This is GCRA.

The time is kept in a lease. To book a start is to replace that lease with one that has a later
time, which fails if someone else has replaced it first.
"""

import json
import math
import time
from typing import NamedTuple

from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock.backends import Backend, Claim, Name, Tenure

#: A waiter is woken this long before its start, and sleeps in its worker slot for what is left.
LEAD = 0.04
#: A store whose clock has coarser steps can't space starts, so the workers' clocks are used.
_COARSEST_CLOCK = 0.01


class RateState(NamedTuple):
    """A rate as it was read."""

    need: Need
    #: The lease that holds the time. Empty if the rate is idle.
    owner: str = ""
    #: Unix time of the reading, if it is known.
    now: float | None = None
    #: Seconds from then until the next start is due.
    due_in: float = 0.0

    @property
    def wait(self) -> float:
        """Seconds until a call may start. Below zero if part of the burst is unused."""
        return self.due_in - (self.need.limit - 1) * self.need.seconds


def read(backend: Backend, need: Need) -> RateState:
    coarse = backend.capabilities.clock_step > _COARSEST_CLOCK
    for tenure in backend.inspect(_name(need)):
        due, now = _times(tenure)
        now = time.time() if coarse else now
        return RateState(need, tenure.owner, now, max(due - now, 0))
    return RateState(need, now=time.time() if coarse else None)


def book(backend: Backend, state: RateState, start_in: float) -> RateState | None:
    """Count a start, so many seconds after the reading. ``None`` if the rate has changed since."""
    return _write(backend, state, max(state.due_in, start_in) + state.need.seconds)


def cancel(backend: Backend, booked: RateState, before: RateState) -> None:
    """Undo a booking, unless another has followed it."""
    _write(backend, booked, before.due_in)


def _write(backend: Backend, state: RateState, due_in: float) -> RateState | None:
    ttl = math.ceil(due_in) + 1
    # A store tells its time only through a lease, so the first one counts from its own start.
    due = {"after": due_in} if state.now is None else {"at": state.now + due_in}
    claim = Claim(token(), ttl, json.dumps({"v": 1, "ttl": ttl, **due}), replacing=state.owner)
    if backend.acquire(_name(state.need), claim).fence is None:
        return None
    return state._replace(owner=claim.owner, due_in=due_in)


def _times(tenure: Tenure) -> tuple[float, float]:
    """When the next start is due, and the store's time."""
    try:
        stored = json.loads(tenure.info)
        due = float(stored["at"] if "at" in stored else tenure.since + stored["after"])
        return due, tenure.since + stored["ttl"] - tenure.remaining
    except (ValueError, TypeError, KeyError):  # Then nothing starts until the lease has ended.
        return tenure.since + tenure.remaining, tenure.since


def _name(need: Need) -> Name:
    return Name(need.key, "rate.next")
