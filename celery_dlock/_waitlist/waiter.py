"""What a waitlist entry holds: a line of JSON that a waker reads, then a message that it doesn't."""

import json
import re
from typing import NamedTuple

from celery_dlock._values import LONGEST
from celery_dlock.backends import Entry

_FORMAT = 1
_LANE = re.compile("[0-9a-f]{0,40}")
#: In place of a message, for a message that is still in a worker.
SPINNING = b"lingering"


class WaiterInfo(NamedTuple):
    #: Names the broker that the message belongs on. Never has a password.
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

    def wrap(self, message: bytes) -> bytes:
        return json.dumps({"v": _FORMAT, **self._asdict()}).encode() + b"\n" + message


class Waiter(NamedTuple):
    entry: Entry
    info: WaiterInfo
    message: bytes

    @property
    def spins(self) -> bool:
        return self.message == SPINNING


def read(entry: Entry) -> Waiter | None:
    """``None`` for an entry that is damaged, or from a later release."""
    line, _, message = entry.data.partition(b"\n")
    try:
        stored = json.loads(line)
        if stored["v"] != _FORMAT:
            return None
        info = WaiterInfo(
            *(kind(stored[field]) for field, kind in WaiterInfo.__annotations__.items())
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    usable = info.limit >= 1 and 0 < info.turn <= LONGEST and _LANE.fullmatch(info.lane)
    return Waiter(entry, info, message) if usable else None
