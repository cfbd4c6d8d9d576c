"""A need is one thing that a call must have before it starts. Each has a line to wait in."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from celery_dlock._values import LONGEST
from celery_dlock.backends import Name
from celery_dlock.backends._contract import LOCK

UNLIMITED = 2**31 - 1
#: The owner of the lease that pauses a key.
PAUSE = "pause"

Kind = Literal["key", "shared", "rate", "unpaused", "timer"]
_KINDS = get_args(Kind)


class Need(NamedTuple):
    key: str
    kind: Kind = "key"
    #: Names its line, and the leases that go with it.
    facet: str = LOCK
    #: How many calls may hold the key at once. For a rate, how many may start at once.
    limit: int = 1
    #: For a rate, the time between two starts.
    seconds: float = 0.0
    #: The call stays in this line until it has ended.
    stays: bool = False

    @classmethod
    def shared(cls, key: str) -> "Need":
        return cls(key, "shared", limit=UNLIMITED)

    @classmethod
    def rate(cls, key: str, interval: float = 0.0, burst: int = 1) -> "Need":
        return cls(key, "rate", "rate", burst, interval)

    @classmethod
    def unpaused(cls, key: str) -> "Need":
        """Only that the key is not paused. The call's policy decides about the key itself."""
        return cls(key, "unpaused", "pause")

    @property
    def name(self) -> Name:
        return Name(self.key, self.facet)

    @property
    def is_lease(self) -> bool:
        return self.kind in ("key", "shared")

    @property
    def has_turns(self) -> bool:
        """Whether it is kept for a waiter that has been woken."""
        return self.is_lease or self.kind == "rate"

    @property
    def is_exclusive(self) -> bool:
        return self.kind == "key" and self.limit == 1


def as_stored(needs: Iterable[Need]) -> list[list[object]]:
    return [list(need) for need in needs]


def read_needs(stored: object) -> tuple[Need, ...] | None:
    """``None`` unless a release could have written it. A later one may add items to each need."""
    if not isinstance(stored, list):
        return None
    needs = []
    for fields in stored:
        match fields:
            case [str(key), kind, str(facet), int(limit), int(s) | float(s), bool(stays), *_] if (
                kind in _KINDS
                and facet.isascii()
                and facet.replace(".", "").isalnum()
                and 1 <= limit <= UNLIMITED
                and 0 <= s <= LONGEST
            ):
                needs.append(Need(key, kind, facet, limit, s, stays))
            case _:
                return None
    return tuple(needs)
