"""A waitlist entry: one line of JSON that says who waits, and then the stored message."""

import json
import re
from typing import NamedTuple

from celery_dlock._values import LONGEST
from celery_dlock.backends import Entry

_FORMAT = 1
_GROUP = re.compile("[0-9a-f]{0,40}")
_STORED_AS = {"group": "lane"}
#: Stands in for a message that is still in a worker.
SPINNING = b"lingering"


class WaiterInfo(NamedTuple):
    #: Names the broker that the message belongs on. Never has a password.
    broker: str
    task_name: str
    task_id: str
    limit: int
    #: Seconds for which the key is kept once this waiter is woken.
    turn: float
    #: Its coalesce group, of which only the call sent last stays. The entry's id starts with it.
    group: str = ""
    sent: float = 0.0

    @property
    def order(self) -> tuple[float, str]:
        """Equal for two copies of one message, so neither supersedes the other."""
        return self.sent, self.task_id

    def wrap(self, message: bytes) -> bytes:
        fields = {_STORED_AS.get(name, name): value for name, value in self._asdict().items()}
        return json.dumps({"v": _FORMAT, **fields}).encode() + b"\n" + message


class Waiter(NamedTuple):
    entry: Entry
    info: WaiterInfo
    message: bytes

    @property
    def spins(self) -> bool:
        return self.message == SPINNING


def read(entry: Entry) -> Waiter | None:
    """``None`` for an entry that is damaged, or that a later release wrote."""
    line, _, message = entry.data.partition(b"\n")
    try:
        stored = json.loads(line)
        if stored["v"] != _FORMAT:
            return None
        fields = WaiterInfo.__annotations__.items()
        info = WaiterInfo(*(kind(stored[_STORED_AS.get(name, name)]) for name, kind in fields))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    usable = info.limit >= 1 and 0 < info.turn <= LONGEST and _GROUP.fullmatch(info.group)
    return Waiter(entry, info, message) if usable else None
