"""Who holds a key, as stored with the lease and as shown to an operator."""

import json
import os
import socket
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict, cast

from celery_dlock._core.needs import PAUSE, Need
from celery_dlock._holder import Holder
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


class Info(TypedDict, total=False):
    """What is stored with a lease."""

    task: str
    id: str
    host: str
    pid: int
    #: As in the call's header.
    sending: str
    #: How often the call was replaced, and how often it was retried.
    attempt: list[int]
    #: The last of the call's keys, if it has several.
    last: str
    #: The waiter's rank, if the lease is a turn.
    rank: int
    #: It is held beside other readers.
    shared: bool
    #: The call may still lack another need. It renews the lease once it has them all.
    tentative: bool
    #: The run raised, if the lease points to a shared result.
    failed: bool


def info_of(tenure: Tenure) -> Info:
    """Leaves out what can't be read. Such a lease still excludes, but says less of its holder."""
    try:
        stored = json.loads(tenure.info).items()
    except (ValueError, AttributeError, TypeError, RecursionError):
        return {}
    return cast(Info, {name: value for name, value in stored if _fits(name, value)})


def _fits(name: str, value: object) -> bool:
    if name == "attempt":
        return isinstance(value, list) and all(isinstance(count, int) for count in value)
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
    )


def _state(tenure: Tenure, info: Info) -> Literal["running", "shared", "hold", "turn", "pause"]:
    if tenure.owner == PAUSE:
        return "pause"
    if "rank" in info:
        return "turn"
    return "shared" if info.get("shared") else "running" if tenure.running else "hold"


def pause_among(holders: Sequence[Tenure]) -> Tenure | None:
    return next((tenure for tenure in holders if tenure.owner == PAUSE), None)


def clashes(need: Need, holders: Sequence[Tenure]) -> bool:
    """Whether the key is paused, or held in another way. The store itself only counts holders."""
    shared = need.kind == "shared"
    return any(t.owner == PAUSE or info_of(t).get("shared", False) != shared for t in holders)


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

    @property
    def key(self) -> str:
        return self.need.key

    @property
    def holder(self) -> Holder | None:
        return holder_of(self.holders[0]) if self.holders else None

    def __str__(self) -> str:
        if self.outage or self.reason:
            return self.outage or self.reason
        if pause := pause_among(self.holders):
            return f"key {self.key!r} is paused for another {pause.remaining:.1f} s"
        if self.need.kind == "rate":
            return f"rate {self.key!r} is used up for now"
        if not (holder := self.holder):
            return f"key {self.key!r} is not free"
        held = max(time.time() - holder.since, 0)
        return f"key {self.key!r} is held by {holder}, for {held:.1f} s so far"
