"""The optional second contract: ordered lists of entries.

The store does not look into an entry's data, and an entry never expires.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from celery_dlock.backends._contract import Name

#: An earlier release does not say when a list needs a look. So `Waitlist.neglected` checks this
#: many random lists for being unknown, and returns `SPOT_CHECKS` of them in any case.
SCANNED = 200
SPOT_CHECKS = 1


class Entry(NamedTuple):
    #: Lower-case hex digits, at most 64.
    id: str
    #: Lower goes first.
    rank: int
    data: bytes


class Waitlist(ABC):
    #: Set it if the store implements `notify` and `listen`.
    wake_ups = False

    @abstractmethod
    def park(
        self, name: Name, id: str, data: bytes, *, due: float, room: int, rank: int | None = None
    ) -> bool:
        """Store an entry that is due in ``due`` seconds, or overwrite the one with its id.

        Without a rank it goes last. It then gets a rank above 0 and below 2**53, and higher than
        that of any entry which was parked so before, on any list: the store's time in
        microseconds, for example.
        Returns false, and stores nothing, if the list has ``room`` entries or more.
        """

    @abstractmethod
    def first(self, name: Name, count: int, skip: int = 0) -> list[Entry]:
        """Up to ``count`` entries in order of rank, after the first ``skip``."""

    @abstractmethod
    def find(self, name: Name, id_prefix: str) -> list[Entry]:
        """The entries whose id starts with the prefix, in any order."""

    @abstractmethod
    def due(self, name: Name, count: int) -> list[Entry]:
        """Entries whose time has come, longest overdue first."""

    @abstractmethod
    def remove(self, name: Name, id: str) -> None:
        """Remove the entry, if it is there."""

    @abstractmethod
    def length(self, name: Name) -> int:
        """The number of entries."""

    def lengths(self, names: Sequence[Name]) -> list[int]:
        """The length of each list, or 0 if it can't be read. Override it to save round trips."""
        return [self.length(name) for name in names]

    @abstractmethod
    def names(self, most: int | None = None) -> list[Name]:
        """The names of all lists that have entries, or of any ``most`` of them."""

    def neglected(self, most: int) -> list[Name]:
        """The lists that need a look now. By default, all that have entries.

        A store that implements `postpone` returns at most ``most``, the longest neglected first.
        """
        return self.names()

    def postpone(self, name: Name, seconds: float) -> None:  # noqa: B027 (it is optional)
        """Say that a list, which the last `neglected` returned, needs no look for this long.

        It needs one sooner if an entry is due or is parked, or if a lease of the name is released.
        That includes all that has happened since the call of `neglected`.
        """

    def notify(self, name: Name, id: str) -> None:
        """End the wait of whoever listens for this entry. It does nothing if no one does."""
        raise NotImplementedError

    def listen(self, name: Name, id: str) -> AbstractContextManager[Callable[[float], object]]:
        """Gives a function that sleeps for at most so many seconds, until the entry is notified.

        A notification that comes anywhere inside the ``with`` block ends the next sleep.
        A sleep may also end early for no reason, or raise `BackendUnavailable`.
        """
        raise NotImplementedError
