"""Our message header: what a call has been through. A message without one is an ordinary message.

Anyone may have written it, so each field is checked as it is read.
"""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

HEADER = "dlock"
_FORMAT = 1


class Header(NamedTuple):
    #: The task id. Celery copies headers from one call to another, and then this one is ignored.
    id: str

    # Set by the sender.
    #: Tells this message from another that was sent with the same task id.
    sending: str = ""
    #: Unix time on the sender.
    sent: float = 0.0
    #: The store's time then, in microseconds, if a later call may replace this one.
    order: int = 0
    on_conflict: str = ""
    #: The key's own holder sent it.
    from_holder: bool = False
    #: It has the key's reservation.
    reserved: bool = False
    #: Under ``lock_collect``: its own list stands for those of the calls up to this rank.
    covers: int = 0

    # Set by a worker that makes it wait.
    #: It has found another delivery of the same message running.
    met_duplicate: bool = False
    #: There may be copies of it, so it must leave a done marker.
    copied: bool = False
    #: Unix time of its first wait.
    since: float = 0.0
    #: RETRY was stored for it.
    shown: bool = False
    #: The log has said why it waits outside the line.
    warned: bool = False
    #: How often it went back to the broker.
    waits: int = 0
    #: Seconds that the next worker should let pass. An ETA would need the clocks to agree.
    delay: float = 0.0
    #: How many turns it came too late for.
    misses: int = 0
    #: The key that it lacked when it was last parked, unless that is its own.
    awaited: str = ""
    #: Names the key's latest shared result when it arrived. It joins any later one.
    seen: str = ""

    # Set as it leaves the waitlist: see `Wake`.
    reason: str = ""
    entry: str = ""
    rank: int = 0
    turn: str = ""
    waiter: str = ""

    #: Fields that a later release has added. They are passed on.
    unknown: Mapping[str, object] = MappingProxyType({})
    #: Why a part of the header was ignored, if one was. Not stored.
    fault: str = ""

    @classmethod
    def read(cls, headers: Mapping[str, object] | None, task_id: str) -> "Header":
        """Never fails. A field with a wrong value gets its default."""
        stored = headers.get(HEADER) if headers else None
        if stored is None:
            return cls(task_id)
        if not isinstance(stored, dict):
            return cls(task_id, fault=f"it is a {type(stored).__name__}, not a map")
        if stored.get("v") != _FORMAT:
            return cls(task_id, fault=f"its version is {stored.get('v')!r:.40}, not {_FORMAT}")
        if stored.get("id") != task_id:
            return cls(task_id)
        known: dict[str, Any] = {}
        unknown, faults = {}, []
        for name, value in stored.items():
            if name in _VALID and _VALID[name](value):
                known[_RENAMED.get(name) or name] = value
            elif name in _VALID:
                faults.append(f"{name} can't be {value!r:.40}")
            elif name not in ("v", "id"):
                unknown[name] = value
        return cls(task_id, **known, unknown=unknown, fault=", ".join(faults))

    def as_stored(self) -> dict[str, object]:
        known = {name: x for name in _VALID if (x := getattr(self, _RENAMED.get(name, name)))}
        return {**self.unknown, "v": _FORMAT, "id": self.id, **known}

    def parked(self) -> "Header":
        """Even a failure to park may leave an entry, so from now on there may be a copy."""
        misses = self.misses + bool(self.turn)
        return self._replace(copied=True, misses=misses, delay=0, reason="", turn="", waiter="")

    def sent_back(self) -> "Header":
        """A publishing that fails may still arrive, so from now on there may be a copy."""
        return self._replace(copied=True, waits=self.waits + 1, delay=0)


def _number(most: float, kinds: tuple[type, ...] = (int, float)) -> Callable[[object], bool]:
    return lambda x: isinstance(x, int | float) and type(x) in kinds and 0 <= x <= most


def _text(pattern: str) -> Callable[[object], bool]:
    matches = re.compile(pattern).fullmatch
    return lambda value: isinstance(value, str) and bool(matches(value))


_RENAMED = {"twin": "met_duplicate"}
_SWITCHES = ("from_holder", "reserved", "twin", "copied", "shown", "warned")
#: By a field's stored name: whether a release could have written this value.
_VALID: dict[str, Callable[[object], bool]] = {
    **dict.fromkeys(("sending", "on_conflict", "reason", "turn", "seen"), _text("[ -~]{0,2048}")),
    **dict.fromkeys(_SWITCHES, _number(1, (bool, int))),
    **dict.fromkeys(("sent", "since"), _number(1e10)),
    **dict.fromkeys(("waits", "misses", "rank", "order", "covers"), _number(2**53, (int,))),
    "delay": _number(60),
    "entry": _text("[0-9a-f]{0,64}"),
    "awaited": _text("(?s).{0,4096}"),
    "waiter": _text("[ -~]*"),
}
