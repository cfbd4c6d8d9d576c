"""Who holds a key, as stored with the lease and as shown to an operator."""

import json
import math
import os
import socket
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypedDict, cast

from celery_dlock._core.needs import PAUSE, Need
from celery_dlock._holder import Holder, State
from celery_dlock.backends import Tenure

_HOST = socket.gethostname()
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Caller(NamedTuple):
    task_name: str | None = None
    task_id: str | None = None

    def info(self, **more: object) -> str:
        """The text to store with a lease of this caller."""
        return _to_json(
            {"task": self.task_name, "id": self.task_id, "host": _HOST, "pid": os.getpid(), **more}
        )


def as_shared(info: str) -> str:
    return info[:-1] + ',"shared":true}'


class Info(TypedDict, total=False):
    """What is stored with a lease."""

    task: str
    id: str
    host: str
    pid: int
    worker: str
    #: The lease's TTL, in milliseconds.
    ttl: int
    #: As in the call's header.
    sending: str
    #: How often the call was replaced, and how often it was retried.
    attempt: list[int]
    #: The last of the call's keys, if it has several.
    last: str
    #: The waiter's rank, if the lease is a turn.
    rank: int
    #: No one may take that turn over: a worker starts on it without asking, or it is a listener's.
    handed: bool
    #: The names of the call's leases from ``lock_needs``.
    leases: list[list[str]]
    #: It is held beside other readers.
    shared: bool
    #: A workflow may have lost its key. It renews the lease once it knows that it has not.
    tentative: bool
    #: The run raised, if the lease points to a shared result.
    failed: bool
    #: It is no lease, but the memory of a run.
    remembered: bool
    #: In a done marker: how the call has ended, if in an error.
    outcome: str


def info_of(tenure: Tenure) -> Info:
    """Leaves out what can't be read. Such a lease still excludes, but says less of its holder."""
    try:
        return _read_info(tenure.info)
    except (ValueError, AttributeError, TypeError, RecursionError):
        return {}


@lru_cache(maxsize=64)  # One conflict asks a dozen times.
def _read_info(text: str) -> Info:
    stored = json.loads(text).items()
    return cast(Info, {name: value for name, value in stored if _fits(name, value)})


def _fits(name: str, value: object) -> bool:
    if name == "attempt":
        return isinstance(value, list) and all(isinstance(count, int) for count in value)
    if name == "leases":
        return isinstance(value, list) and all(isinstance(x, list) and len(x) == 2 for x in value)
    return isinstance(value, Info.__annotations__.get(name, ()))


def holder_of(tenure: Tenure) -> Holder:
    info = info_of(tenure)
    return Holder(
        task_name=info.get("task"),
        task_id=info.get("id"),
        host=info.get("host"),
        pid=info.get("pid"),
        since=tenure.since,
        expires_in=tenure.remaining,
        state=_state(tenure, info),
        worker=info.get("worker"),
        # It is renewed when two thirds are left.
        overdue=tenure.running and tenure.remaining < info.get("ttl", 0) / 2000,
    )


def _state(tenure: Tenure, info: Info) -> State:
    if tenure.owner == PAUSE:
        return "pause"
    if "rank" in info:
        return "turn"
    if info.get("remembered"):
        return "remembered"
    return "shared" if info.get("shared") else "running" if tenure.running else "hold"


def pause_among(holders: Sequence[Tenure]) -> Tenure | None:
    return next((tenure for tenure in holders if tenure.owner == PAUSE), None)


class Busy(NamedTuple):
    """What the store said when a call did not get all that it needs."""

    need: Need
    holders: Sequence[Tenure] = ()
    #: The done markers of the call's message.
    markers: Sequence[Tenure] = ()
    #: The error, if the store did not answer.
    outage: str = ""
    #: Asking again at once would not help.
    final: bool = False
    #: Whether the holders run or have run. ``None`` until that has been checked.
    holders_run: bool | None = None
    #: It has looked for a result to share, and found none.
    no_result: bool = False
    #: A condition's own words for what is lacking.
    reason: str = ""
    #: Seconds after which the need may be had, even if no one releases anything.
    seconds: float = math.inf
    #: Only that time has to pass.
    timed: bool = False
    #: A later call has been sent, which replaces this one.
    is_superseded: bool = False
    #: False if the attempt has left leases, which its caller has to release.
    is_undone: bool = True

    @property
    def key(self) -> str:
        return self.need.key

    @property
    def remembered(self) -> Tenure | None:
        """The memory of an equal call that has succeeded, if that is what is in the way."""
        return next((x for x in self.holders[:1] if info_of(x).get("remembered")), None)

    @property
    def holder(self) -> Holder | None:
        """No one holds a key that a timer keeps."""
        return holder_of(self.holders[0]) if self.holders and self.need.kind != "timer" else None

    def __str__(self) -> str:
        if self.outage or self.reason:
            return self.outage or self.reason
        if pause := pause_among(self.holders):
            return f"key {self.key!r} is paused for another {pause.remaining:.1f} s"
        if self.need.kind in ("rate", "quota"):
            return f"{self.need.kind} {self.key!r} is used up for now"
        if self.need.kind == "timer" and self.holders:
            task_id = holder_of(self.holders[0]).task_id
            return f"key {self.key!r} is kept for the retry of call {task_id}"
        if self.need.kind == "timer":
            return f"key {self.key!r} is debounced for another {self.seconds:.1f} s"
        if not (holder := self.holder):
            return f"key {self.key!r} is not free"
        held = max(time.time() - holder.since, 0)
        if self.remembered:
            return f"key {self.key!r} is remembered: {holder} succeeded {held:.1f} s ago"
        return f"key {self.key!r} is held by {holder}, for {held:.1f} s so far"
