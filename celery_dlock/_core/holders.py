"""Who owns a lease, as stored with it and as shown to an operator."""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from celery_dlock._holder import Holder
from celery_dlock.backends import Tenure

_HOST = socket.gethostname()
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Caller(NamedTuple):
    task_name: str | None = None
    task_id: str | None = None

    def info(self, **more: object) -> str:
        return _to_json(
            {"task": self.task_name, "id": self.task_id, "host": _HOST, "pid": os.getpid(), **more}
        )


def token() -> str:
    return os.urandom(12).hex()


#: What is stored with a lease. ``last`` is the last of its keys, if it needs several.
_INFO = {
    **dict.fromkeys(("task", "id", "host", "sending", "last"), str),
    "pid": int,
    "rank": int,
    "attempt": list,
    "due": int | float,
}


def info_of(tenure: Tenure) -> dict[str, Any]:
    """Without what can't be read: such a lease still excludes, but says nothing of its holder."""
    try:
        stored = json.loads(tenure.info).items()
    except (ValueError, AttributeError, TypeError):
        return {}
    return {name: x for name, x in stored if isinstance(x, _INFO.get(name, object))}


def holder_of(tenure: Tenure) -> Holder:
    info = info_of(tenure)
    return Holder(
        task_name=info.get("task"),
        task_id=info.get("id"),
        host=info.get("host"),
        pid=info.get("pid"),
        since=tenure.since,
        expires_in=tenure.remaining,
        state="turn" if "rank" in info else "running" if tenure.running else "hold",
    )


class Busy(NamedTuple):
    """Why keys were not taken."""

    key: str
    holders: Sequence[Tenure] = ()
    #: The leases of the facet that had to be empty.
    marks: Sequence[Tenure] = ()

    @property
    def holder(self) -> Holder | None:
        return holder_of(self.holders[0]) if self.holders else None

    def __str__(self) -> str:
        state = f"is held by {self.holder}" if self.holders else "is not free"
        return f"key {self.key!r} {state}"
