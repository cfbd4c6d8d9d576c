"""Lets a message wait for a moment in its worker slot, instead of parking.

Parking and waking cost more than a brief body does. So a message spins for the key, if all those
ahead of it do the same. Its entry only keeps the order. If its process dies, the sweep removes it.
"""

from collections.abc import Callable, Sequence

from celery_dlock._clock import Clock
from celery_dlock._core.holders import Busy
from celery_dlock._core.ids import token
from celery_dlock._leases.lease import Lease
from celery_dlock._waitlist.line import Line
from celery_dlock._waitlist.waiter import SPINNING, WaiterInfo, read
from celery_dlock.backends import Entry, Name, Waitlist

#: The longest that a message spins.
PATIENCE = 0.1
#: Each of them polls, so more would cost more than they save.
_MOST_SPINNING = 16
_PAUSE = 0.001


class Spin:
    #: The rank to park with, if the key does not come. 0 until it is known.
    rank = 0
    _listed = False

    def __init__(self, line: Line, waitlist: Waitlist, clock: Clock, key: str) -> None:
        self._line, self._waitlist, self._clock = line, waitlist, clock
        self._name, self._id = Name(key), token()

    def run(self, info: WaiterInfo, attempt: Callable[[], Lease | Busy]) -> Lease | Busy | None:
        """Returns the last attempt, or ``None`` if it never came to the front."""
        clock, got = self._clock, None
        give_up = clock.now() + PATIENCE
        if not self._join(info):
            return None
        while (ahead := self._ahead()) is not None and _all_spin(ahead) and clock.now() < give_up:
            if not ahead and (isinstance(got := attempt(), Lease) or got.markers):
                break
            clock.sleep(_PAUSE * (1 + len(ahead)))
        return got

    def leave(self) -> None:
        """Call it once the message has the key or has parked, or the next in line would pass it."""
        if self._listed:
            self._listed = False
            self._line.leave(self._name.key, self._id)

    def _join(self, info: WaiterInfo) -> bool:
        if not _all_spin(self._waitlist.first(self._name, 1)):
            return False
        self._listed = True  # Even if only the reply is lost.
        data = info.wrap(SPINNING)
        return self._waitlist.park(
            self._name, self._id, data, due=2 * PATIENCE, room=_MOST_SPINNING
        )

    def _ahead(self) -> list[Entry] | None:
        entries = self._waitlist.first(self._name, _MOST_SPINNING)
        for index, entry in enumerate(entries):
            if entry.id == self._id:
                self.rank = entry.rank
                return entries[:index]
        return None


def _all_spin(entries: Sequence[Entry]) -> bool:
    return all(waiter and waiter.spins for waiter in map(read, entries))
