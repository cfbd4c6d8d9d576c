"""What a waitlist entry holds: a line of JSON that a waker reads, then a parcel that it doesn't."""

import json
import re
from typing import NamedTuple

from celery_dlock._values import LONGEST
from celery_dlock.backends import Entry

_FORMAT = 1
_LANE = re.compile("[0-9a-f]{0,40}")
#: In place of a parcel, for a message that is still in a worker.
LINGERING = b"lingering"


class Ticket(NamedTuple):
    #: Names the broker that the parcel belongs on. Never has a password.
    broker: str
    task_name: str
    task_id: str
    limit: int
    #: Seconds for which the key is kept once this waiter is woken.
    turn: float
    #: Of the entries in one lane only the one sent last stays. It starts the entry's id.
    lane: str = ""
    sent: float = 0.0

    @property
    def order(self) -> tuple[float, str]:
        """Equal for two copies of one message, so neither supersedes the other."""
        return self.sent, self.task_id

    def wrap(self, parcel: bytes) -> bytes:
        return json.dumps({"v": _FORMAT, **self._asdict()}).encode() + b"\n" + parcel


class Waiter(NamedTuple):
    entry: Entry
    ticket: Ticket
    parcel: bytes

    @property
    def lingers(self) -> bool:
        return self.parcel == LINGERING


def read(entry: Entry) -> Waiter | None:
    """``None`` for an entry that is damaged, or from a later release."""
    line, _, parcel = entry.data.partition(b"\n")
    try:
        stored = json.loads(line)
        if stored["v"] != _FORMAT:
            return None
        ticket = Ticket(*(kind(stored[field]) for field, kind in Ticket.__annotations__.items()))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    usable = ticket.limit >= 1 and 0 < ticket.turn <= LONGEST and _LANE.fullmatch(ticket.lane)
    return Waiter(entry, ticket, parcel) if usable else None
