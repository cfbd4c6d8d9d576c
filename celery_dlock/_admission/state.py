"""What the store holds for a key, and the part of it that a process has seen.

===================  ==============================================================================
``lock``             the key's holders, the turns of woken waiters, minimum holds, and a pause
``rate.next``        a rate's two times: when the next call may be woken, and when it may start
``quota``            what has been spent of a quota, and the turns of woken waiters
``limit``            the number that each task last asked for, and an operator's override
``latest.*``         when the latest of the calls that replace each other was sent, or let go
``quiet.*``          the time until which a task's collected calls wait for one more
``memory``           the run that has succeeded, under ``lock_remember``
``@items.*``         a task's debounced, collected calls, each with the weight of its items
``@line.*``          the waiters that stand in line for one of the first three
``@group.*``         waiters that need the same things
``@peers.*``         waiters that replace each other, or share a result
``@waiters``         every waiter whose home is this key
``@messages``        their messages
===================  ==============================================================================
"""

import json
import zlib
from bisect import insort
from collections.abc import Iterable, Sequence
from copy import copy
from functools import lru_cache

from celery_dlock._admission.waiter import UNSTAMPED, Waiter
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import line_of
from celery_dlock.backends import Name
from celery_dlock.backends._contract import LOCK
from celery_dlock.backends._rows import change_rows
from celery_dlock.backends._step import Change, Found, Notify, Read, Row, is_list

#: Each waiter, by the time at which the sweep is to look at it.
DUE = Name("", "@due")
#: Each line, likewise.
SCHEDULE = Name("", "@schedule")
#: Other names of a broker, as senders have spelt it.
ALIASES = Name("", "@brokers")
WAITERS, MESSAGES, BACKLOG, ASIDE = "@waiters", "@messages", "@backlog", "@aside"
#: Stands in for a message that only its broker may deliver again.
IN_THE_BROKER = "in the broker"
#: The rows of a rate.
WAKE, START = "wake", "start"
#: The row of a ``limit`` that an operator has set, and the one that spaces visits to a worker.
OVERRIDE, VISITED = "override", "visited"
#: The row of a ``limit`` which says that a group has lately had a backlog there.
GROUPED = "grouped"
#: How many waiters at the front of a line are read, unless more have lately been needed.
DEPTH = 3
#: Steps that share a key wait for each other, so one task's backlog is counted under several.
_BACKLOG_PARTS = 8
_UNSEEN = (WAITERS, MESSAGES, BACKLOG, DUE.facet, SCHEDULE.facet)


@lru_cache(maxsize=256)
def limits_of(key: str) -> Name:
    return Name(key, "limit")


def latest_of(waiter: Waiter) -> Name:
    return latest_among(waiter.home.key, waiter.peers)


def latest_among(key: str, peers: str) -> Name:
    return Name(key, f"latest.{peers}")


def last_run_of(waiter: Waiter) -> Name:
    """Its load is the store's time at which a debounced peer was last let go."""
    return latest_among(waiter.home.key, f"{waiter.peers}.run")


def items_of(waiter: Waiter) -> Name:
    return Name(waiter.home.key, f"@items.{digest(waiter.task_name)}")


def quiet_of(waiter: Waiter) -> Name:
    return Name(waiter.home.key, f"quiet.{digest(waiter.task_name)}")


def sign_of_life(listener: str) -> Name:
    """Has a row for as long as this process, in which waiters block, is alive."""
    return Name(listener, "listening")


def workers_of(broker: str) -> Name:
    """Has a row while workers with an ordered task know their broker by this name."""
    return Name(broker, "sweep.workers")


def roster_of(waiter: Waiter) -> Name:
    return Name(waiter.home.key, WAITERS)


def messages_of(waiter: Waiter) -> Name:
    return Name(waiter.home.key, MESSAGES)


def backlog_of(waiter: Waiter) -> Name:
    part = zlib.crc32(waiter.id.encode()) % _BACKLOG_PARTS
    return Name(json.dumps([waiter.queue, waiter.task_name, part]), BACKLOG)


def due_id(waiter: Waiter) -> str:
    return digest(f"{waiter.id} {waiter.home.key}")


@lru_cache(maxsize=64)
def schedule_id(line: Name) -> str:
    return digest(f"{line.facet} {line.key}")


@lru_cache(maxsize=256)
def reads_of_line(line: Name, depth: int = DEPTH, when: int = 0) -> tuple[Read, ...]:
    """The front of the line, and what its waiters wait for."""
    kind, _, facet = line.facet.partition(".")
    reads = [Read(line, "", depth, 0, when)]
    if kind == "@line":
        reads += [Read(Name(line.key, x), "", DEPTH, 0, when) for x in dict.fromkeys((facet, LOCK))]
        reads.append(Read(limits_of(line.key), "", 32, 0, when))
    return tuple(reads)


def reads_of_waiter(waiter: Waiter, depth: int = DEPTH, when: int = 0) -> list[Read]:
    """All that the rules look at to judge it."""
    reads = [read for need in waiter.stages for read in reads_of_line(need.line, depth, when)]
    if waiter.order:
        reads.append(Read(latest_of(waiter), count=1, when=when))
        reads.append(Read(last_run_of(waiter), when=when))
        reads.append(Read(waiter.peer_line, "", depth, 0, when))
    if waiter.quiet:
        reads += [Read(name(waiter), count=1, when=when) for name in (items_of, quiet_of)]
    if waiter.listener:
        reads.append(Read(sign_of_life(waiter.listener), when=when))
    return reads


def _place(row: Row) -> tuple[int, int, str]:
    return row.tier, row.at, row.id


class Seen:
    """The load of one name, and those of its rows that were read. See `Rows`."""

    def __init__(self) -> None:
        #: False if it was not read. It is then taken to have no rows.
        self.is_read = False
        self.load = 0
        self.rows: list[Row] = []
        #: In a list, the place after which there are rows that were not read.
        self._end: tuple[int, int, str] | None = None

    def take(self, read: Read, found: Found) -> None:
        self.is_read, self.load = True, found.load
        for row in found.rows:
            self.note(row)
        if read.count and is_list(read.name) and len(found.rows) == read.count < found.load:
            self._end = _place(found.rows[-1])

    def note(self, row: Row) -> None:
        """A row that the load counts already."""
        if not self.get(row.id):
            insort(self.rows, row, key=_place)

    @property
    def has_more(self) -> bool:
        return self._end is not None

    def get(self, id: str) -> Row | None:
        for row in self.rows:
            if row.id == id:
                return row
        return None

    def front(self, count: int, skip: int) -> Sequence[Row]:
        return self.rows[skip : skip + count]

    def is_first(self, id: str) -> bool:
        return bool(self.rows) and self.rows[0].id == id

    def before(self, place: tuple[int, int, str]) -> list[Row]:
        return [row for row in self.rows if _place(row) < place]

    def put(self, row: Row) -> None:
        self.delete(row.id)
        self.load += row.weight
        if self._end is None or _place(row) <= self._end:
            self.note(row)

    def delete(self, id: str) -> None:
        if row := self.get(id):
            self.rows.remove(row)
            self.load -= row.weight


class View(dict[Name, Seen]):
    """What one reply has shown. The rules change it, to see what their batches will lead to."""

    #: The store's time.
    now = 0
    #: This host's monotonic time as the reply came.
    received = 0.0
    #: Nothing has happened in this process since the reply.
    is_fresh = False
    depth = DEPTH

    def __missing__(self, name: Name) -> Seen:
        return self.setdefault(name, Seen())

    @classmethod
    def of(
        cls, reads: Iterable[Read], found: Iterable[Found | None], now: int, received: float
    ) -> "View":
        view = cls()
        view.now, view.received, view.is_fresh = now, received, True
        for read, each in zip(reads, found, strict=True):
            if each is not None:
                view[read.name].take(read, each)
        return view

    def copy(self) -> "View":
        """Rows never change, so they are shared."""
        twin = View({name: copy(seen) for name, seen in self.items()})
        vars(twin).update(vars(self))
        for seen in twin.values():
            seen.rows = seen.rows.copy()
        return twin

    def as_of(self, moment: float) -> "View":
        """The same view, as a guess at the state at a later monotonic time."""
        if self.now:
            self.now += round((moment - self.received) * 1e6)
        self.received, self.is_fresh = moment, False
        return self

    def apply(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if not (isinstance(change, Notify) or change.name.facet in _UNSEEN):
                change_rows(change, self[change.name], self.now, UNSTAMPED)

    def is_served_by_others(self, name: Name, weight: int) -> bool:
        """For a holder of this weight. If so, its guess at who is next would be out of date."""
        return self[name].load != weight and bool(self[line_of(name)].load)

    def seconds_until(self, at: int) -> float:
        return max(at - self.now, 0) / 1e6
