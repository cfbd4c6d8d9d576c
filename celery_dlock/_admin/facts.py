"""What an operator is told about a key. The fields are those of the command's JSON."""

import json
import time
from dataclasses import dataclass, field
from typing import Literal

from celery_dlock._admission.describing import JOINERS
from celery_dlock._admission.waiter import ORDINARY, UNKNOWN_TASK, Waiter, waiter_in
from celery_dlock._core.holders import info_of
from celery_dlock._core.needs import CALLS, Need
from celery_dlock._holder import Holder
from celery_dlock.backends import Tenure
from celery_dlock.backends._step import Row

#: ``blocking`` is a `Lock` or a direct call. ``away`` is in no line, and has no turn.
State = Literal["parked", "blocking", "retrying", "woken", "running", "away", "unreadable"]
#: What a key stands for. ``beat`` is an entry of the schedule, under `dedupe_beat`.
Kind = Literal["lock", "rate", "quota", "beat"]
#: Why a call is stranded: no worker knows its task, or none takes its message from the queue.
Trouble = Literal["unknown_task", "not_picked_up"]
#: For how many seconds a message may be in its queue before that is worth a word.
_PICK_UP = 10.0


@dataclass(frozen=True)
class Waiting:
    """A waiter, without its message. One that can't be read has only its entry."""

    entry: str
    task_name: str | None = None
    task_id: str | None = None
    broker: str | None = None
    queue: str | None = None
    state: State = "unreadable"
    #: Unix time of its first wait, if that is known.
    since: float | None = None
    needs: tuple[Need, ...] = ()
    priority: int = 0
    #: Stands for its group under ``lock_fair_by``, whose name is not stored.
    tenant: str | None = None
    trouble: Trouble | None = None
    stored: Waiter | None = field(default=None, repr=False)

    @classmethod
    def of(cls, row: Row) -> "Waiting":
        if not (waiter := waiter_in(row)):
            return cls(row.id)
        in_line: State = "blocking" if waiter.listener else "parked"
        return cls(
            row.id,
            waiter.task_name or None,
            waiter.task_id or None,
            waiter.broker,
            waiter.queue or None,
            "woken" if waiter.turn else in_line if waiter.lines else "away",
            _moment(waiter.since) or _moment(waiter.rank / 1e6),
            tuple(need for need in waiter.needs if need.facet != CALLS),
            abs(waiter.tier - ORDINARY),
            waiter.tenant[:6] or None,
            _trouble_of(waiter, changed=row.since / 1e6),
            waiter,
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
        return bool(self.stored and self.stored.peers == JOINERS)

    @property
    def is_waiting(self) -> bool:
        return self.state not in ("woken", "running")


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


@dataclass(frozen=True)
class Usage:
    """How much of a key's slots, or of a quota, is taken. The store has the limit as for `Pace`."""

    taken: int
    limit: int | None = None
    #: A quota's period, in seconds.
    per: float | None = None


@dataclass(frozen=True)
class Override:
    """What `set_limit` has left."""

    number: float
    #: A rate's period in seconds, if it was given one.
    per: float | None
    #: Unix time, on the store's clock.
    since: float


@dataclass
class Summary:
    key: str
    holders: list[Holder]
    #: In its lines, or out of line with no turn.
    waiting: int
    #: Waiting in the broker.
    retrying: int = 0
    kind: Kind = "lock"
    #: Unix time since which its oldest waiter has waited.
    since: float | None = None
    override: Override | None = None


@dataclass
class Detail:
    key: str
    holders: list[Holder] = field(default_factory=list)
    reservation: Holder | None = None
    waiters: list[Waiting] = field(default_factory=list)
    aside: list[Waiting] = field(default_factory=list)
    retrying: list[Waiting] = field(default_factory=list)
    rate: Pace | None = None
    usage: Usage | None = None
    override: Override | None = None
    #: The run that has succeeded, under ``lock_remember``.
    remembered: Holder | None = None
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


def _trouble_of(waiter: Waiter, changed: float) -> Trouble | None:
    if waiter.reason == UNKNOWN_TASK:
        return "unknown_task"
    is_sent = not waiter.listener and (waiter.turn or not waiter.lines)
    is_late = waiter.misses or time.time() - changed > _PICK_UP
    return "not_picked_up" if is_sent and is_late else None


def _moment(value: object) -> float | None:
    """``None`` unless it can be a Unix time."""
    return value if isinstance(value, int | float) and 1e9 < value < 1e10 else None
