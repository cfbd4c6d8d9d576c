"""A call that has booked a start at a rate sleeps until that time."""

from celery_dlock._admission import rates
from celery_dlock._admission.arrival import Attempt
from celery_dlock._admission.link import Link
from celery_dlock._admission.state import START, View
from celery_dlock._core.holders import Busy
from celery_dlock.backends._step import Batch

#: A start that is later than booked comes too close to the next. Past this it is booked again.
_TOLERANCE = 0.01
_TRIES = 8


def await_start(link: Link, attempt: Attempt, view: View, *, is_booked: bool) -> Busy | None:
    """After a lost reply the booked time is not known, since others may have booked since."""
    if not (needs := attempt.rates):
        return None
    tolerance, delay = max(_TOLERANCE, min(x.seconds for x in needs) / 10), attempt.delay
    for _ in range(_TRIES):
        if is_booked:
            start = link.local(max(rates.booked_start(x, view, delay) for x in needs))
            link.clock.sleep(max(start - link.clock.now(), 0))
            if link.clock.now() - start <= tolerance:
                return None
        lead = link.lead
        waits = (rates.wait_for(need, view.as_of(link.clock.now()), (START,)) for need in needs)
        delay = max(lead - rates.LEAD, *waits)
        guards = [x for n in needs for x in rates.within(n, lead * rates.FURTHEST, (START,))]
        bookings = [rates.booking(x, START, attempt.waiter, view, delay) for x in needs]
        stamps, view = link.ask([Batch(guards, bookings)], attempt.reads(0))
        if not (is_booked := bool(stamps[0])):
            break
    return Busy(needs[0], is_undone=False)
