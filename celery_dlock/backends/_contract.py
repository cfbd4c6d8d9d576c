"""The lease primitives that every store provides.

A name has zero or more leases, each with its own owner. A lease is

* *running* until its TTL passes or its owner releases it, and then
* *resting* for whatever is left of its hold: it fills a slot, but can't be renewed.

Each call is one bounded attempt, atomic for one name, and timed by the store's clock.
Busy is a return value; unreachable is `BackendUnavailable`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from celery_dlock._values import seconds
from celery_dlock.backends._urls import redact, scrub
from celery_dlock.errors import BackendUnavailable

if TYPE_CHECKING:
    from celery_dlock.backends._waitlist import Waitlist

#: The facet of the lock itself.
LOCK = "lock"


class Name(NamedTuple):
    #: Any text.
    key: str
    #: Which of the things kept about the key: ASCII letters, digits and dots.
    facet: str = LOCK


class Claim(NamedTuple):
    owner: str
    ttl: float
    #: ASCII text, handed back in `Tenure`.
    info: str = ""
    #: Refuse if this many other leases exist.
    limit: int = 1
    #: Keep the slot for this long from now, however the lease ends.
    hold: float = 0.0
    #: Refuse if another running lease has this tag, and note that it was contested. ASCII.
    tag: str = ""
    #: An owner whose lease does not count, and ends if this claim is granted.
    replacing: str = ""
    #: Refuse if the name's waitlist is not empty.
    fair: bool = False


class Tenure(NamedTuple):
    """One stored lease."""

    owner: str
    info: str
    tag: str
    #: Unix time of the grant.
    since: float
    #: Seconds until the slot is free.
    remaining: float
    running: bool
    #: Whether `Backend.renew` has ever extended it.
    renewed: bool


class Answer(NamedTuple):
    #: Greater than that of every earlier grant of the name. ``None`` if refused.
    fence: int | None
    #: All leases of the name, if refused.
    holders: Sequence[Tenure] = ()
    #: The owner had a running lease already. It was extended, and keeps its fence.
    repeated: bool = False
    #: The leases of the second facet that was asked for.
    also: Sequence[Tenure] = ()


class Released(NamedTuple):
    #: The owner had a running lease.
    held: bool
    #: The name's waitlist is not empty.
    waiting: bool = False
    #: The lease was left as it is, because of ``unless_contested``.
    kept: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What a store can do."""

    #: Whether it can park messages. If so, `Backend.waitlist` is set.
    waitlist: bool
    #: The shortest ``lock_ttl`` that it can honour, in seconds.
    min_ttl: float
    #: Whether a lease excludes other processes too.
    across_processes: bool = True


class Backend(ABC):
    """One store, seen through one prefix. Thread-safe, fork-safe, and connected on first use."""

    #: The shortest ``lock_ttl`` that the store can honour.
    min_ttl: float = 0.1
    #: ``None`` if the store can't park messages.
    waitlist: "Waitlist | None" = None

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0) -> None:
        self._url = url
        self.prefix = prefix
        #: The bound on each exchange with the store.
        self.timeout = seconds("timeout", timeout, least=0.01)

    def __repr__(self) -> str:
        return redact(self._url)

    @property
    def capabilities(self) -> Capabilities:
        """What the store can do. By default it follows from `waitlist` and `min_ttl`."""
        return Capabilities(waitlist=self.waitlist is not None, min_ttl=self.min_ttl)

    @abstractmethod
    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        """Grant or refuse the claim; *then* read the facet ``also`` of the same key, if given."""

    @abstractmethod
    def renew(
        self, leases: Sequence[tuple[Name, str, float]], hurry: float
    ) -> Sequence[bool | None]:
        """Make each (name, owner, ttl) last at least ``ttl`` from now, if it is running.

        Says for each whether it was; ``None`` if the part of the store that knows is away.
        An answer is of little use after ``hurry`` seconds, so give up then if the client can.
        """

    @abstractmethod
    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        """End the owner's lease, and then look at the waitlist."""

    @abstractmethod
    def inspect(self, name: Name) -> list[Tenure]:
        """The name's leases, oldest first."""

    @abstractmethod
    def scan(self) -> Iterator[tuple[Name, list[Tenure]]]:
        """Every name that has a lease, once, in any order."""

    def purge(self) -> None:  # noqa: B027 (most stores have nothing to do)
        """Delete what has expired, if the store does not do so by itself."""

    def risks(self, *, parking: bool) -> list[str]:
        """A sentence for each setting of the server that could lose a lease or a parked message."""
        return []

    def unavailable(self, cause: object) -> BackendUnavailable:
        """The error to raise for a failed call, with no password in it."""
        reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else str(cause)
        return BackendUnavailable(f"{self!r} is unavailable: {scrub(reason, self._url)}")
