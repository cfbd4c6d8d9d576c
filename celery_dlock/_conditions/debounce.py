"""``lock_debounce``: a call waits until no further call of its task has come for its key.

The timer has two leases. Each new call extends `UNTIL`, and the waiter is woken when that ends.
The first waiting call acquires `DEADLINE`, past which `UNTIL` is not extended. A start releases it.
The waiters are a coalesce group, so only the newest is left to be woken.
"""

import math
import time

from celery_dlock._conditions.base import Condition
from celery_dlock._core.call import Call
from celery_dlock._core.holders import Busy
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import Need
from celery_dlock._core.options import Options
from celery_dlock._store import Store
from celery_dlock._waitlist.needs import UNTIL, time_left
from celery_dlock.backends import Claim

DEADLINE = "deadline"
#: The lease outlives the deadline by this much, since the key may still be held then.
OVERDUE = 3600.0


class Debounce(Condition):
    @staticmethod
    def applies(options: Options) -> bool:
        return options.debounce > 0

    def when_arrived(self, call: Call, store: Store) -> Call:
        if not _is_debounced(call):
            return call
        call, header = call.also_needing(timer_of(call)), call.header
        is_new = not (header.rank or header.warned or header.met_duplicate)
        if is_new and (seconds := min(call.options.debounce, _until_deadline(call, store))) > 0:
            _set(call, store, UNTIL, seconds)
        return call

    def may_start(self, call: Call, store: Store) -> Busy | None:
        since, timer = call.header.since, timer_of(call)
        # A call that can't be parked is in no line, so it has to keep its own deadline.
        if not _is_debounced(call) or (since and time.time() - since >= call.options.debounce_max):
            return None
        if (left := time_left(store.backend, timer)) > 0:
            return Busy(timer, reason=f"key {call.key!r} is debounced for another {left:.1f} s")
        return None

    def before_starting(self, call: Call, store: Store) -> None:
        if _is_debounced(call) and call.options.debounce_max < math.inf:
            store.backend.release(timer_of(call).name, DEADLINE)
            # A call that came after the deadline has set no timer, and would run right after this.
            _set(call, store, UNTIL, call.options.debounce)


def timer_of(call: Call) -> Need:
    """Tasks that share a ``lock_key`` have a timer each."""
    return Need(call.key, "timer", f"debounce.{digest(str(call.caller.task_name))}")


def _is_debounced(call: Call) -> bool:
    """No later call could replace a direct or eager one, whose caller blocks."""
    return not (call.local or call.continues)


def _until_deadline(call: Call, store: Store) -> float:
    """Sets the deadline if this is the first call to wait."""
    if (most := call.options.debounce_max) == math.inf:
        return most
    leases = {tenure.owner: tenure for tenure in store.backend.inspect(timer_of(call).name)}
    # A waiter that was revoked or lost has left its deadline behind.
    if DEADLINE in leases and (UNTIL in leases or _is_in_use(call, store)):
        return leases[DEADLINE].remaining - OVERDUE
    _set(call, store, DEADLINE, most + OVERDUE)
    return most


def _is_in_use(call: Call, store: Store) -> bool:
    """Whether a call may be waiting, in a line or with a turn."""
    lines = [need.name for need in (*call.own, *call.needs)]
    return not all(map(store.line.is_empty, lines)) or bool(store.holders(call.key))


def _set(call: Call, store: Store, owner: str, seconds: float) -> None:
    store.backend.acquire(timer_of(call).name, Claim(owner, seconds, call.caller.info(), limit=2))
