"""A need is one thing that a call must have before it starts. Each has a line to wait in."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from celery_dlock._base.values import LONGEST
from celery_dlock.backends import Name
from celery_dlock.backends._contract import LOCK
from celery_dlock.backends._contract import UNLIMITED as UNLIMITED

#: The owner of the lease that pauses a key, and its weight, beside which nothing fits.
PAUSE, PAUSED = "pause", 2**51
#: A reader weighs less than nothing. So a key's load alone says in which way the key is held.
_READER = -(2**20)
#: A timer ends with the lease of this owner.
UNTIL = "until"
#: The facet under which a task with no key of its own lists its running calls.
CALLS = "calls"
#: The largest cost, and the largest quota.
MOST_UNITS = 10**12

#: At a ``group``, a waiter only has to be the first of the waiters that are like it.
Kind = Literal["key", "shared", "rate", "quota", "unpaused", "timer", "group"]
_KINDS = get_args(Kind)


class Need(NamedTuple):
    key: str
    kind: Kind = "key"
    #: Names its line, and the record that goes with it.
    facet: str = LOCK
    #: How many units there are. For a rate, how many calls may start at once.
    limit: int = 1
    #: For a rate, the time between two starts. For a quota, its period.
    seconds: float = 0.0
    #: The call stays in this line until its body starts.
    stays: bool = False
    #: How many units the call takes.
    cost: int = 1
    #: It comes from ``lock_needs``. Then an operator may override its number.
    declared: bool = False
    #: For a rate, the period in which its number was given. An override is read in the same.
    per: float = 1.0

    @classmethod
    def shared(cls, key: str) -> "Need":
        return cls(key, "shared", limit=UNLIMITED)

    @classmethod
    def rate(cls, key: str, interval: float = 0.0, burst: int = 1) -> "Need":
        return cls(key, "rate", "rate.next", burst, interval)

    @classmethod
    def quota(cls, key: str, units: int = 1, period: float = 0.0) -> "Need":
        return cls(key, "quota", "quota", units, period)

    @classmethod
    def unpaused(cls, key: str) -> "Need":
        """Only that the key is not paused. The call's policy decides about the key itself."""
        return cls(key, "unpaused", "pause")

    @property
    def name(self) -> Name:
        return _name(self.key, self.facet)

    @property
    def line(self) -> Name:
        return _line(self.key, self.kind, self.facet)

    @property
    def is_lease(self) -> bool:
        return self.kind in ("key", "shared")

    @property
    def has_turns(self) -> bool:
        """Whether a row keeps it for a waiter that has been woken."""
        return self.is_lease or self.kind == "quota"

    @property
    def is_exclusive(self) -> bool:
        return self.kind == "key" and self.limit == 1

    @property
    def weight(self) -> int:
        return _READER if self.kind == "shared" else self.cost


# A hand-over asks for these hundreds of times, and to look one up is quicker than to make it.
_name = lru_cache(maxsize=256)(Name)


@lru_cache(maxsize=256)
def _line(key: str, kind: Kind, facet: str) -> Name:
    return Name(key, f"@group.{facet}") if kind == "group" else line_of(Name(key, facet))


@lru_cache(maxsize=256)
def line_of(record: Name) -> Name:
    return Name(record.key, "@line." + record.facet)


def is_group(line: Name) -> bool:
    return line.facet.startswith("@group")


def as_stored(needs: Iterable[Need]) -> list[list[object]]:
    return [list(need) for need in needs]


def read_needs(stored: object) -> tuple[Need, ...] | None:
    """``None`` unless a release could have written it. A later one may add items to each need."""
    if not isinstance(stored, list):
        return None
    needs = []
    for fields in stored:
        match fields:
            case [
                str(key),
                kind,
                str(facet),
                int(limit),
                int(s) | float(s),
                bool(stays),
                *more,
            ] if (
                kind in _KINDS
                and facet.isascii()
                and facet.replace(".", "").isalnum()
                and 0 <= limit <= MOST_UNITS
                and 0 <= s <= LONGEST
                and all(isinstance(x, int | float) and 0 <= x <= MOST_UNITS for x in more[:3])
                and all(isinstance(x, int) for x in more[:2])
            ):
                needs.append(Need(key, kind, facet, limit, s, stays, *more[:3]))
            case _:
                return None
    return tuple(needs)
