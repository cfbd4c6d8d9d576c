"""Waitlists for ZooKeeper and Consul, which can list all children of a path, but not the first few.

An entry is stored under its id. Two indexes lead to it, by rank and by due time. In an index, the
number's hex digits are split over three levels, so that no level has many children.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import NamedTuple

from celery_dlock.backends._contract import Backend, Name
from celery_dlock.backends._swap import attempts, digest
from celery_dlock.backends._waitlist import Entry, Waitlist
from celery_dlock.backends._wake_ups import Sleep, Subscription, WakeUps

#: A notification is a write to one of these paths. So they take no more room as time goes on, and
#: a listener is sometimes woken for another.
TOPICS = [f"{number:02x}" for number in range(64)]
_LARGEST = 16**14 - 1


class Stored(NamedTuple):
    entry: Entry
    #: In Unix milliseconds. ``None`` if the entry is damaged.
    due: int | None
    #: The store's version of the entry.
    version: int = 0

    @classmethod
    def load(cls, id: str, value: bytes, version: int) -> "Stored":
        """The caller gets a damaged entry as it is, and sets it aside."""
        line, _, data = value.partition(b"\n")
        try:
            rank, due = map(int, line.split())
        except ValueError:
            return cls(Entry(id, 0, value), None, version)
        return cls(Entry(id, rank, data), due, version)

    def dump(self) -> bytes:
        return b"%d %d\n%b" % (self.entry.rank, self.due or 0, self.entry.data)

    def index_paths(self, name: Name) -> list[str]:
        if self.due is None:
            return []
        numbers = {"order": self.entry.rank, "due": self.due}
        return [
            f"{index}/{digest(*name)}/{_levels(number)}-{self.entry.id}"
            for index, number in numbers.items()
        ]


def _levels(number: int) -> str:
    digits = f"{min(max(number, 0), _LARGEST):014x}"
    return f"{digits[:10]}/{digits[10:12]}/{digits[12:]}"


def topic_of(name: Name, id: str) -> str:
    return TOPICS[int(digest(*name, id), 16) % len(TOPICS)]


class TreeWaitlist(Waitlist):
    wake_ups = True

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._wake_ups = WakeUps(self._subscribe)

    @abstractmethod
    def _children(self, path: str) -> list[str]:
        """The last part of each path directly below this one."""

    @abstractmethod
    def _fetch(self, name: Name, ids: Sequence[str]) -> list[Stored]:
        """Those of the entries that exist, in any order."""

    @abstractmethod
    def _now(self) -> int:
        """The store's time in milliseconds."""

    @abstractmethod
    def _subscribe(self) -> Subscription: ...

    def first(self, name: Name, count: int, skip: int = 0) -> list[Entry]:
        return self._lowest(name, "order", skip, count, _LARGEST)

    def due(self, name: Name, count: int) -> list[Entry]:
        return self._lowest(name, "due", 0, count, self._now())

    def listen(self, name: Name, id: str) -> AbstractContextManager[Sleep]:
        return self._wake_ups.listen(topic_of(name, id))

    def _lowest(self, name: Name, index: str, skip: int, count: int, most: int) -> list[Entry]:
        root, stale = f"{index}/{digest(*name)}", set[str]()
        tries = attempts(self._backend, name)
        while True:
            next(tries)
            walk = self._walk(root, 3, f"{root}/{_levels(most)}~")
            paths = islice((path for path in walk if path not in stale), skip, skip + count)
            ids = {path: path.rpartition("-")[2] for path in paths}
            found = {x.entry.id: x for x in self._fetch(name, list(ids.values()))} if ids else {}
            moved = {path for path, id in ids.items() if not _is_at(found.get(id), name, path)}
            if not moved:
                return [found[id].entry for id in ids.values()]
            # Start again, since another entry may have taken the rank of one that is gone.
            stale |= moved

    def _walk(self, path: str, depth: int, last: str = "~") -> Iterator[str]:
        """The paths at that depth below this one, in order, up to ``last``."""
        for child in sorted(f"{path}/{child}" for child in self._children(path)):
            if child > last:
                return
            yield from self._walk(child, depth - 1, last) if depth > 1 else [child]


def _is_at(stored: Stored | None, name: Name, path: str) -> bool:
    return stored is not None and (stored.due is None or path in stored.index_paths(name))
