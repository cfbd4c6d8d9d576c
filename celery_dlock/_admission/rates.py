"""A rate is a time at which the next start is due if no burst is used. This is GCRA.

It is kept twice. One time spaces the wake-ups, so that waiters leave the line at the rate. The
other spaces the starts, so that the rate holds however long a woken call takes to reach a worker.
"""

from celery_dlock._admission.state import OVERRIDE, START, WAKE, View, limits_of
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import Need
from celery_dlock.backends._step import Batch, Delete, EndsWithin, Guard, Has, Push, micros

#: A waiter is woken this long before its start, plus the time for two requests. It sleeps in its
#: worker slot for what is left.
LEAD = 0.04
#: Several calls can arrive at once, and then some have to book a little further ahead.
FURTHEST = 2.5


def wait_for(need: Need, view: View, rows: tuple[str, ...] = (WAKE, START)) -> float:
    """Seconds until the call may start."""
    times = (row.at for id in rows if (row := view[need.name].get(id)))
    return view.seconds_until(max(times, default=0) - _burst(need))


def within(need: Need, seconds: float, rows: tuple[str, ...] = (WAKE, START)) -> list[Guard]:
    return [EndsWithin(need.name, id, _burst(need) + micros(seconds)) for id in rows]


def booking(need: Need, id: str, waiter: Waiter, view: View, lead: float = 0.0) -> Push:
    data = f"{need.seconds!r} {_asker(need, waiter, view)}"
    return Push(need.name, id, data, micros(need.cost * need.seconds), micros(lead))


def booked_start(need: Need, view: View, lead: float) -> int:
    """The store's time for which the call has just booked its start."""
    booked = row.at - micros(need.cost * need.seconds) if (row := view[need.name].get(START)) else 0
    return max(booked - _burst(need), view.now + micros(lead))


def speeding_up(need: Need, waiter: Waiter, view: View) -> Batch | None:
    """A rate that has been raised does not wait out its old interval.

    Another task's slower rate on the same key is no such change.
    """
    for id in START, WAKE:
        if not (row := view[need.name].get(id)):
            continue
        interval, _, asker = row.data.partition(" ")
        mine = _asker(need, waiter, view)
        if need.limit and interval and need.seconds < float(interval) and _alike(asker, mine):
            left = round((row.at - view.now) * need.seconds / float(interval))
            anew = booking(need, id, waiter, view)._replace(micros=max(left, 1))
            unchanged: list[Guard] = [
                Has(need.name, id),
                EndsWithin(need.name, id, row.at - view.now),
            ]
            return Batch(unchanged, [Delete(need.name, id), anew])
    return None


def _burst(need: Need) -> int:
    return micros(max(need.limit - need.cost, 0) * need.seconds)


def _asker(need: Need, waiter: Waiter, view: View) -> str:
    return "" if view[limits_of(need.key)].get(OVERRIDE) else digest(waiter.task_name)[:8]


def _alike(one: str, other: str) -> bool:
    return one == other or not (one and other)
