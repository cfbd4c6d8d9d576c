"""What releases 0.1 and 0.2 stored: one JSON record for each name, and lists of entries.

A store keeps something of its own where such a release would look for a name's record, for as long
as that record has rows. An old worker can't read it, and so waits instead of acquiring the key.

A step that meets an old record there changes nothing, and raises `OldRecord`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from celery_dlock.backends._contract import Name
from celery_dlock.backends._step import Row


class OldRecord(Exception):
    """A record of version 1, as it was read. Its leases may all have ended."""

    def __init__(self, name: Name, text: str, now: int, version: object = None) -> None:
        """``now`` is the store's time in milliseconds. ``version`` is any value of the store's."""
        super().__init__(name)
        self.name, self.text, self.now, self.version = name, text, now, version


class OldEntry(NamedTuple):
    id: str
    #: Below the stamp of every batch that is applied later.
    rank: int
    data: bytes


class OldData(ABC):
    """A store's access to its data of version 1. It creates nothing if there is none."""

    @abstractmethod
    def records(self) -> Iterator[OldRecord]:
        """Every old record under the prefix."""

    @abstractmethod
    def swap(self, record: OldRecord, text: str, expires: int) -> bool:
        """Overwrite it with another old record, unless it has changed. Returns whether it did.

        ``expires`` is the end of its last lease, in Unix milliseconds.
        """

    @abstractmethod
    def convert(self, record: OldRecord, rows: Sequence[Row]) -> None:
        """Atomically replace it with these rows, or with nothing, unless it has changed."""

    @abstractmethod
    def lists(self) -> list[Name]:
        """The old waitlists that have entries. One cheap request if there are none."""

    @abstractmethod
    def entries(self, name: Name, count: int, skip: int = 0) -> list[OldEntry]:
        """Up to ``count`` entries in order of rank, after the first ``skip``."""

    @abstractmethod
    def remove(self, name: Name, ids: Sequence[str]) -> None:
        """Remove those of the entries that are still there."""
