"""The Lua scripts, and the Python side of their arguments and replies."""

import hashlib
import json
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias, TypedDict, cast

from celery_dlock.backends._contract import Released
from celery_dlock.backends._record import StoredLease

#: One word of a command.
Part = bytes | str | int
#: A reply, whose type depends on the command.
Reply: TypeAlias = Any
#: What ``renew`` returns for one lease: its fence, nothing, or why its record can't be read.
Renewal = bytes | list[bytes]


class Script(NamedTuple):
    text: bytes
    sha: bytes


def _script(*names: str) -> Script:
    text = b"".join(files(__package__).joinpath(name).read_bytes() for name in names)
    return Script(text, hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())


STEP = _script("alone.lua", "rows.lua", "step.lua")
UPKEEP = _script("rows.lua", "upkeep.lua")
OLD = _script("old.lua")
REDLOCK = _script("leases.lua", "redlock.lua")


class Call(NamedTuple):
    """One run of a script. The first argument names the operation."""

    script: Script
    keys: Sequence[bytes]
    args: Sequence[Part]
    #: Whether a reply counts only once the replicas have caught up.
    needs_replicas: Callable[[Reply], bool] | None = None


#: Indexed by the bits that ``release`` returns.
RELEASED = tuple(Released(bool(bits & 1), bool(bits & 2)) for bits in range(4))


class Report(TypedDict, total=False):
    """A script's JSON reply. Which members it has depends on the operation."""

    now: int
    fence: str
    repeated: bool
    holders: list[StoredLease]
    also: list[StoredLease]
    records: list[list[StoredLease]]
    agreed: bool
    young: bool


def load_report(reply: bytes) -> Report:
    # Lua passes on any bytes that a damaged record has in its texts.
    return cast(Report, json.loads(reply.decode(errors="replace")))
