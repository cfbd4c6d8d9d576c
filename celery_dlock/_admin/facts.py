"""What an operator is told about a key. The fields are those of the command's JSON."""

import json
from dataclasses import dataclass, field
from typing import Literal

from celery_dlock._conditions import join
from celery_dlock._core.holders import info_of
from celery_dlock._core.needs import Need
from celery_dlock._holder import Holder
from celery_dlock._waitlist.waiter import read
from celery_dlock.backends import Entry, Name, Tenure

#: ``blocking`` is a `Lock` or a direct call. Only an ordered call is in line while it runs.
State = Literal["parked", "blocking", "retrying", "woken", "running", "unreadable"]
#: What a key stands for. ``beat`` is an entry of the schedule, under `dedupe_beat`.
Kind = Literal["lock", "rate", "beat"]


@dataclass(frozen=True)
class Waiting:
    """A waiter, without its message. One that can't be read has only its place."""

    entry: str
    task_name: str | None = None
    task_id: str | None = None
    broker: str | None = None
    state: State = "unreadable"
    #: Unix time of its first wait, if that is known.
    since: float | None = None
    #: The same for all of its entries.
    id: str = ""
    rank: int = 0
    #: The facet of the list that has this entry.
    line: str = ""
    needs: tuple[Need, ...] = ()

    @classmethod
    def in_line(cls, name: Name, entry: Entry) -> "Waiting":
        if not (waiter := read(entry, name.key)):
            return cls(entry.id, id=entry.id, rank=entry.rank, line=name.facet)
        info = waiter.info
        return cls(
            entry.id,
            info.task_name or None,
            info.task_id or None,
            info.broker,
            "parked" if waiter.has_message else "blocking",
            # Release 0.1.0 stored no time, but its ranks are the store's time in microseconds.
            _moment(info.since) or _moment(entry.rank / 1e6),
            info.id,
            entry.rank,
            name.facet,
            info.needs,
        )

    @classmethod
    def in_broker(cls, key: str, note: Tenure) -> "Waiting":
        info, stored = info_of(note), stored_with(note)
        keys = listed if isinstance(listed := stored.get("keys"), list) and listed else [key]
        return cls(
            entry="",
            task_name=info.get("task"),
            task_id=info.get("id"),
            state="retrying",
            since=_moment(stored.get("since")) or note.since,
            needs=tuple(Need(str(each)) for each in keys),
        )

    @property
    def is_ordered(self) -> bool:
        return any(need.stays for need in self.needs)

    @property
    def joins(self) -> bool:
        return any(need.facet == join.RETRY for need in self.needs)


@dataclass(frozen=True)
class Break:
    """One use of ``dlock break``."""

    user: str
    host: str | None
    #: Unix time, on the store's clock.
    at: float
    #: The holder that lost the key.
    task_name: str | None
    task_id: str | None

    @classmethod
    def of(cls, record: Tenure) -> "Break":
        info, user = info_of(record), str(stored_with(record).get("user"))
        return cls(user, info.get("host"), record.since, info.get("task"), info.get("id"))


@dataclass(frozen=True)
class Pace:
    """The state of a rate. The store has its numbers only while a call waits for it."""

    #: Seconds until the next start is due. Without the numbers, any burst is left out.
    next_in: float
    #: Seconds between two starts.
    interval: float | None = None
    burst: int | None = None


@dataclass
class Summary:
    key: str
    holders: list[Holder]
    #: In its lines, or kept aside.
    waiting: int
    #: Waiting in the broker.
    retrying: int = 0
    kind: Kind = "lock"


@dataclass
class Detail:
    key: str
    holders: list[Holder] = field(default_factory=list)
    reservation: Holder | None = None
    waiters: list[Waiting] = field(default_factory=list)
    aside: list[Waiting] = field(default_factory=list)
    retrying: list[Waiting] = field(default_factory=list)
    rate: Pace | None = None
    broken: list[Break] = field(default_factory=list)
    #: Sentences about what else the store has on the key.
    notes: list[str] = field(default_factory=list)

    @property
    def is_idle(self) -> bool:
        return self == Detail(self.key, broken=self.broken, notes=self.notes)


def stored_with(tenure: Tenure) -> dict[str, object]:
    """All of a lease's info, with what only one feature knows. Empty if it is damaged."""
    try:
        stored = json.loads(tenure.info)
    except (ValueError, RecursionError):
        return {}
    return stored if isinstance(stored, dict) else {}


def _moment(value: object) -> float | None:
    """``None`` unless it can be a Unix time."""
    return value if isinstance(value, int | float) and 1e9 < value < 1e10 else None
