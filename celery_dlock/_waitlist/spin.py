"""A place on the waitlist, for a message that spins in its worker instead of parking.

Parking and waking cost more than a brief body does. So a message waits a moment for the key, if
all those ahead of it do the same. Its entry only keeps the order: a waker stops at it, and leaves
it to the lingerer to wake the rest. If the lingerer dies, the sweep removes the entry.
"""

from collections.abc import Callable, Sequence

from celery_dlock._core.holders import Busy, token
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.locker import Locker
from celery_dlock._waitlist.waiter import SPINNING, WaiterInfo, read
from celery_dlock.backends import Entry, Name

#: The longest that a message spins.
PATIENCE = 0.1
#: Each of them polls, so more would cost more than they save.
_MOST_LINGERERS = 16
_PAUSE = 0.001


class Spin:
    #: What to park with, if the key does not come. 0 until it is known.
    rank = 0
    _taken = False

    def __init__(self, locker: Locker, key: str) -> None:
        assert locker.backend.waitlist is not None
        self._locker, self._waitlist = locker, locker.backend.waitlist
        self._name, self._id = Name(key), token()

    def linger(self, info: WaiterInfo, attempt: Callable[[], Lease | Busy]) -> Lease | Busy | None:
        """Returns the last attempt, or ``None`` if it never came to the front."""
        clock, got = self._locker.renewer, None
        give_up = clock.now() + PATIENCE
        if not self._join(info):
            return None
        while (ahead := self._ahead()) is not None and _all_linger(ahead) and clock.now() < give_up:
            if not ahead and (isinstance(got := attempt(), Lease) or got.marks):
                break
            clock.sleep(_PAUSE * (1 + len(ahead)))
        return got

    def leave(self) -> None:
        """Call it once the message has the key or has parked, or the next in line would pass it."""
        if self._taken:
            self._taken = False
            self._locker.handover.vacate(self._name.key, self._id)

    def _join(self, info: WaiterInfo) -> bool:
        if not _all_linger(self._waitlist.first(self._name, 1)):
            return False
        self._taken = True  # Even if only the reply is lost.
        data = info.wrap(SPINNING)
        return self._waitlist.park(
            self._name, self._id, data, due=2 * PATIENCE, room=_MOST_LINGERERS
        )

    def _ahead(self) -> list[Entry] | None:
        entries = self._waitlist.first(self._name, _MOST_LINGERERS)
        for index, entry in enumerate(entries):
            if entry.id == self._id:
                self.rank = entry.rank
                return entries[:index]
        return None


def _all_linger(entries: Sequence[Entry]) -> bool:
    return all(waiter and waiter.spins for waiter in map(read, entries))
