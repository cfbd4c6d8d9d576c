"""The lease operations that every store provides.

A name has zero or more leases, and each lease has its own owner. A lease is *running* until its
TTL passes or its owner releases it. If it has a minimum hold, it then stays until the hold ends.
During that time it counts towards the limit, but it can't be renewed.

Each call is one attempt with a timeout. It is atomic for one name, and uses the store's clock.
If the name is busy, the call returns that as its answer. If the store can't be reached, the call
raises `BackendUnavailable`.

A record that can't be read affects only its own name. A call about that name raises
`BackendUnavailable`, with the key in the message. A call about many names logs it and goes on.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from celery_dlock._base.values import seconds
from celery_dlock.backends._urls import redact, scrub
from celery_dlock.errors import BackendUnavailable

#: The facet of the lock itself.
LOCK = "lock"
UNLIMITED = 2**31 - 1


class Name(NamedTuple):
    """What a record or a waitlist is stored under."""

    #: Any text.
    key: str
    #: Which of the key's records is meant. ASCII letters, digits and dots, after an optional @.
    facet: str = LOCK


class Claim(NamedTuple):
    """A request for a lease."""

    owner: str
    ttl: float
    #: ASCII text, which is returned in `Tenure`.
    info: str = ""
    #: Refuse if this many other leases exist.
    limit: int = 1
    #: The minimum hold: the lease counts for this long from now, even if it ends earlier.
    hold: float = 0.0
    #: Refuse if another running lease has this tag, and flag that lease as contested. ASCII.
    #: A `StepBackend` ignores it, since there a step does both.
    tag: str = ""
    #: An owner whose lease does not count. That lease ends if this claim succeeds.
    replacing: str = ""
    #: What the lease counts for. Only a `StepBackend` takes another number than 1.
    weight: int = 1


class Tenure(NamedTuple):
    """One stored lease."""

    owner: str
    info: str
    tag: str
    #: When it was acquired, in Unix time.
    since: float
    #: Seconds until it no longer counts towards the limit.
    remaining: float
    running: bool
    #: Whether `Backend.renew` has ever extended it.
    renewed: bool


class Answer(NamedTuple):
    """The result of `Backend.acquire`."""

    #: Greater than the fence of every earlier lease of the name. ``None`` if refused.
    fence: int | None
    #: The other leases of the name. If there are many, some are enough.
    holders: Sequence[Tenure] = ()
    #: The owner had a running lease already. It was extended, and keeps its fence.
    repeated: bool = False
    #: The leases of the second facet that was asked for.
    also: Sequence[Tenure] = ()


class Released(NamedTuple):
    """The result of `Backend.release`."""

    #: The owner had a running lease.
    held: bool
    #: The lease was left as it is, because of ``unless_contested``.
    kept: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What a store can do."""

    #: Whether it can park messages. A `StepBackend` can.
    waitlist: bool
    #: The shortest ``lock_ttl`` that it can honour, in seconds.
    min_ttl: float
    #: Whether a lease excludes other processes too.
    across_processes: bool = True
    #: Whether it can tell a waiting `Lock` of its turn. If not, that polls.
    wake_ups: bool = False
    #: The step of the store's clock, in seconds.
    clock_step: float = 0.001


class Backend(ABC):
    """The data under one prefix in one store. Thread-safe and fork-safe. Connects on first use."""

    #: The shortest ``lock_ttl`` that the store can honour.
    min_ttl: float = 0.1
    #: How many milliseconds the store's real time may be ahead of the time that it reports.
    _lag = 0

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0) -> None:
        self._url = url
        self.prefix = prefix
        #: The longest wait for one reply from the store, in seconds.
        self.timeout = seconds("timeout", timeout, least=0.01)

    def __repr__(self) -> str:
        return redact(self._url)

    @property
    def capabilities(self) -> Capabilities:
        """What the store can do. By default it follows from its attributes."""
        return Capabilities(
            waitlist=False,
            min_ttl=self.min_ttl,
            clock_step=max(self._lag, 1) / 1000,
        )

    @abstractmethod
    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        """Accept or refuse the claim. After that, read the facet ``also`` of the key, if given."""

    @abstractmethod
    def renew(
        self, leases: Sequence[tuple[Name, str, float]], hurry: float
    ) -> Sequence[bool | None]:
        """Make each (name, owner, ttl) last at least ``ttl`` from now, if it is running.

        Returns for each lease whether it was running. ``None`` means that this is not known,
        because its record can't be read or the server that has it does not answer.
        An answer is of little use after ``hurry`` seconds, so give up then if the client can.
        """

    @abstractmethod
    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        """End the owner's lease."""

    @abstractmethod
    def inspect(self, name: Name) -> list[Tenure]:
        """The name's leases, oldest first."""

    @abstractmethod
    def scan(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, list[Tenure]]]:
        """Every name that has a lease, once, in any order.

        With ``families``, it may leave out the names whose facet starts with none of them.
        """

    def prepare_renewal(self) -> None:
        """Open the connections that this thread needs to renew leases."""
        self.inspect(Name("", "none"))

    def purge(self) -> None:  # noqa: B027 (most stores have nothing to do)
        """Delete what has expired, if the store does not do so by itself."""

    def risks(self, *, parking: bool) -> list[str]:
        """A sentence for each setting of the server that could lose a lease or a parked message.

        This is only advice. A setting that the user may not read is left out, without an error.
        """
        return []

    def refusals(self, *, parking: bool) -> list[str]:
        """As `risks`, for settings under which no worker may start.

        ``parking`` says that calls may wait here which a more durable broker would have kept.
        """
        return []

    def unavailable(self, cause: object) -> BackendUnavailable:
        """The error to raise for a failed call, with no password in it."""
        reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else str(cause)
        return BackendUnavailable(f"{self!r} is unavailable: {scrub(reason, self._url)}")
