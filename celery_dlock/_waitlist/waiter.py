"""A waitlist entry: one line of JSON that says who waits, and then the stored message.

A waiter with several needs can be in several lines. Each of its entries has the whole message, and
an id that starts with the waiter's.
"""

import json
import math
import re
import time
from typing import NamedTuple

from celery_dlock._core.needs import Need, as_stored, read_needs
from celery_dlock._values import LONGEST
from celery_dlock.backends import Entry, Name

_FORMAT = 1
_HEX = re.compile("[0-9a-f]{0,64}")
#: Stands in for the message of a waiter that blocks in its own process.
NO_MESSAGE = b"lingering"
#: Workers forget a revocation after three hours, so a parked message visits one before that.
LONGEST_STAY = 3600.0


class WaiterInfo(NamedTuple):
    #: Names the broker that the message belongs on. Never has a password.
    broker: str
    task_name: str
    task_id: str
    limit: int
    #: Seconds for which the key is kept once this waiter is woken.
    turn: float
    #: Its coalesce group, of which only the call sent last stays. The waiter's id starts with it.
    group: str = ""
    sent: float = 0.0
    id: str = ""
    needs: tuple[Need, ...] = ()
    #: Unix time of its first wait.
    since: float = 0.0
    #: It blocks in its own process, and listens for its turn.
    listens: bool = False
    #: Unix time at which it expires or has waited for ``lock_max_wait``. 0 if it has no such time.
    until: float = 0.0

    @property
    def due_in(self) -> float:
        """Seconds until an entry that is stored now is to be taken off its list."""
        if self.listens:
            return self.turn
        return max(min(self.until - time.time(), LONGEST_STAY), 0) if self.until else LONGEST_STAY

    @property
    def order(self) -> tuple[float, str]:
        """Equal for two copies of one message, so neither supersedes the other."""
        return self.sent, self.task_id

    @property
    def has_one_line(self) -> bool:
        """Then it has one entry, whose id is its own."""
        return len(self.needs) == 1

    @property
    def stays(self) -> bool:
        """Whether it is still in line after it was woken."""
        return any(need.stays for need in self.needs)

    @property
    def turns(self) -> list[Name]:
        """What is kept for it once it is woken."""
        return [need.name for need in self.needs if need.has_turns]

    @property
    def departure(self) -> Name:
        """A listener with several needs takes this lease before it removes its entries."""
        return Name(self.needs[0].key, f"left.{self.id}")

    def need_for(self, line: Name) -> Need | None:
        return next((need for need in self.needs if need.name == line), None)

    def wrap(self, message: bytes) -> bytes:
        fields = {"v": _FORMAT, **self._asdict(), "needs": as_stored(self.needs)}
        fields["lane"] = fields.pop("group")
        return json.dumps(fields).encode() + b"\n" + message


class Waiter(NamedTuple):
    entry: Entry
    info: WaiterInfo
    message: bytes

    @property
    def has_message(self) -> bool:
        return self.message != NO_MESSAGE

    @property
    def has_moved(self) -> bool:
        """Whether it came to this line from another."""
        return self.entry.id != self.info.id

    @property
    def place(self) -> tuple[int, str]:
        """Lower goes first, in every line."""
        return self.entry.rank, self.info.id


def read(entry: Entry, key: str = "") -> Waiter | None:
    """``None`` for an entry that is damaged, or that a later release wrote.

    Release 0.1.0 stored no needs. Such a waiter needs the ``key`` of its line.
    """
    line, _, message = entry.data.partition(b"\n")
    try:
        stored = json.loads(line)
        if stored["v"] != _FORMAT or (needs := read_needs(stored.get("needs", []))) is None:
            return None
        info = WaiterInfo(
            broker=str(stored["broker"]),
            task_name=str(stored["task_name"]),
            task_id=str(stored["task_id"]),
            limit=int(stored["limit"]),
            turn=float(stored["turn"]),
            group=str(stored["lane"]),
            sent=float(stored["sent"]),
            id=str(stored.get("id") or entry.id),
            needs=needs or (Need(key, limit=int(stored["limit"])),),
            since=float(stored.get("since", 0)),
            until=float(stored.get("until", 0)),
            listens=stored.get("listens") is True,
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    if not entry.id.startswith(info.id):
        info = info._replace(id=entry.id)
    usable = info.limit >= 1 and 0 < info.turn <= LONGEST and 0 <= info.until < math.inf
    usable = usable and bool(_HEX.fullmatch(info.group))
    return Waiter(entry, info, message) if usable else None
