"""Our header: what a call has been through. A message without one is an ordinary message."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

HEADER = "dlock"
_FORMAT = 1


def _number(most: float, kinds: tuple[type, ...] = (int, float)) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds and 0 <= value <= most


def _text(pattern: str) -> Callable[[Any], bool]:
    matches = re.compile(pattern).fullmatch
    return lambda value: isinstance(value, str) and bool(matches(value))


_SWITCHES = ("from_holder", "reserved", "twin", "copied", "shown", "warned")
#: For each field, whether a value is one that a release could have written.
_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("sending", "on_conflict", "reason", "turn"), _text("[ -~]{0,2048}")),
    **dict.fromkeys(_SWITCHES, _number(1, (bool, int))),
    **dict.fromkeys(("sent", "since"), _number(1e10)),
    **dict.fromkeys(("waits", "misses", "rank"), _number(2**53, (int,))),
    "delay": _number(60),
    "entry": _text("[0-9a-f]{0,64}"),
}


@dataclass
class Header:
    #: The task id. Headers get copied from one call to another, and then this one is not theirs.
    id: str
    #: Tells this sending from another with the same task id.
    sending: str = ""
    #: Unix time on the sender.
    sent: float = 0.0
    on_conflict: str = ""
    #: The key's own holder sent it.
    from_holder: bool = False
    #: It owns the key's reservation.
    reserved: bool = False

    #: It has met another delivery of itself at work.
    twin: bool = False
    #: There may be more copies of it, so it must leave a finished mark.
    copied: bool = False
    #: Unix time of its first wait.
    since: float = 0.0
    #: RETRY was stored for it.
    shown: bool = False
    #: Its failure to park was logged.
    warned: bool = False
    #: How often it went back to the broker.
    waits: int = 0
    #: Seconds that the worker that receives it should let pass. An ETA would need clocks to agree.
    delay: float = 0.0
    #: How many turns it came too late for.
    misses: int = 0

    # What it was told when it last left the waitlist: see `Wake`.
    reason: str = ""
    entry: str = ""
    rank: int = 0
    turn: str = ""

    #: What a later release has added. It travels on.
    unknown: dict[str, Any] = field(default_factory=dict)
    #: Why a part of the header was ignored, if one was.
    fault: str = ""

    @classmethod
    def read(cls, headers: dict[str, Any] | None, task_id: str) -> "Header":
        """Never fails: a field with a wrong value gets its default."""
        stored = headers.get(HEADER) if headers else None
        if stored is None:
            return cls(task_id)
        if not isinstance(stored, dict):
            return cls(task_id, fault=f"it is a {type(stored).__name__}, not a map")
        if stored.get("v") != _FORMAT:
            return cls(task_id, fault=f"its version is {stored.get('v')!r:.40}, not {_FORMAT}")
        header = cls(task_id)
        if stored.get("id") == task_id:
            for name, value in stored.items():
                header._accept(name, value)
        return header

    def header(self) -> dict[str, Any]:
        known = {name: value for name in _VALID if (value := getattr(self, name))}
        return {**self.unknown, "v": _FORMAT, "id": self.id, **known}

    def _accept(self, name: str, value: object) -> None:
        if name not in _VALID:
            if name not in ("v", "id"):
                self.unknown[name] = value
        elif _VALID[name](value):
            setattr(self, name, value)
        else:
            self.fault += f"{', ' if self.fault else ''}{name} can't be {value!r:.40}"
