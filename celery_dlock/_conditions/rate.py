"""`Rate`: a call books its start, and sleeps for the few milliseconds until then."""

from collections.abc import Sequence

from celery_dlock._conditions.base import Condition
from celery_dlock._core.call import Call
from celery_dlock._core.holders import Busy, pause_among
from celery_dlock._core.needs import Need
from celery_dlock._core.options import Options
from celery_dlock._leases import rates
from celery_dlock._leases.rates import LEAD, RateState
from celery_dlock._store import Store
from celery_dlock.backends import Name

_TRIES = 20
#: A start that is later than booked comes too close to the next. Past this it is booked again.
_TOLERANCE = 0.01
#: At an interval this short, busy workers wake the waiters too late for many starts. So a new call
#: may book a start that they have left free.
_FAST = LEAD / 2
#: Each rate as it was before a booking, and after it.
_Bookings = list[tuple[RateState, RateState]]


class Rates(Condition):
    @staticmethod
    def applies(options: Options) -> bool:
        return options.needs is not None

    def may_start(self, call: Call, store: Store) -> Busy | None:
        if not (needs := [need for need in call.needs if need.kind == "rate"]):
            return None
        # Several calls can be woken at once, and then some have to book a little further ahead.
        furthest = LEAD * (2.5 if call.header.turn else 1)
        for need in needs:
            if not (call.may_pass(need) or store.line.is_empty(need.name)):
                if need.seconds > _FAST:
                    return Busy(need)
                furthest = min(furthest, LEAD - need.seconds)  # So a waiter can still be woken.
        return _paused(store, needs) or _Start(store, needs, call.header.turn, furthest).wait()


class _Start:
    def __init__(self, store: Store, needs: Sequence[Need], turn: str, furthest: float) -> None:
        """The start is booked at most ``furthest`` seconds ahead."""
        self._store, self._backend, self._clock = store, store.backend, store.clock
        self._needs, self._turn, self._furthest = needs, turn, furthest
        self._tolerance = max(_TOLERANCE, min(need.seconds for need in needs) / 10)

    def wait(self) -> Busy | None:
        """Returns ``None`` once the call may start."""
        for _ in range(_TRIES):
            began = self._clock.now()
            states = [rates.read(self._backend, need) for need in self._needs]
            read = self._clock.now()
            slowest = max(states, key=lambda state: state.wait)
            if slowest.wait > self._furthest:
                return Busy(slowest.need)
            margin = 4 * (read - began)  # For the requests that follow.
            start_in = max(slowest.wait, min(margin, self._furthest))
            if bookings := self._book(states, start_in):
                self._end_turn()
                if paused := self._sleep_until(read + start_in):
                    self._cancel(bookings)
                    return paused
                if self._clock.now() - read - start_in <= max(self._tolerance, margin - start_in):
                    return None
        return Busy(self._needs[0])

    def _book(self, states: list[RateState], start_in: float) -> _Bookings:
        """On all of the rates, or on none."""
        bookings: _Bookings = []
        for state in states:
            if not (booked := rates.book(self._backend, state, start_in)):
                self._cancel(bookings)
                return []
            bookings.append((state, booked))
        return bookings

    def _cancel(self, bookings: _Bookings) -> None:
        for before, booked in bookings:
            rates.cancel(self._backend, booked, before)

    def _end_turn(self) -> None:
        """The booking takes its place, so the timer that wakes the next waiter is still right."""
        turn, self._turn = self._turn, ""
        for need in self._needs if turn else ():
            self._backend.release(need.name, turn)

    def _sleep_until(self, start: float) -> Busy | None:
        """A pause may begin meanwhile."""
        if (left := start - self._clock.now()) <= 0:
            return None
        self._clock.sleep(left)
        return _paused(self._store, self._needs) if left > _TOLERANCE / 2 else None


def _paused(store: Store, needs: Sequence[Need]) -> Busy | None:
    for need in needs:
        if pause := pause_among(store.backend.inspect(Name(need.key))):
            return Busy(need, [pause])
    return None
