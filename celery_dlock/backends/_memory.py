"""A store inside one process, for tests and eager mode."""

import itertools
import os
import time
from _thread import LockType
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from celery_dlock._native import mutex
from celery_dlock.backends._contract import Capabilities, Name
from celery_dlock.backends._swap import Cell, SwapBackend, digest
from celery_dlock.backends._waitlist import Entry, Waitlist
from celery_dlock.backends._wake_ups import Listeners, Sleep

#: Turns a reading of the monotonic clock into Unix time.
EPOCH = time.time() - time.monotonic()


class _Mutex:
    """A forked child gets a new mutex, since a thread of its parent may have held the old one."""

    def __init__(self) -> None:
        self._by_process: dict[int, LockType] = {}

    def __call__(self) -> LockType:
        return self._by_process.setdefault(os.getpid(), mutex())


class MemoryBackend(SwapBackend):
    def __init__(
        self,
        url: str,
        prefix: str,
        *,
        clock: Callable[[], float] = time.monotonic,
        **options: object,
    ) -> None:
        super().__init__(url, prefix, **options)
        self._clock = clock
        self._mutex = _Mutex()
        self._versions = itertools.count(1)
        self._stored: dict[Name, tuple[str, int]] = {}
        self.waitlist = _MemoryWaitlist(clock)

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, across_processes=False)

    def _read(self, name: Name) -> Cell | None:
        if stored := self._stored.get(name):
            text, version = stored
            return Cell(text, version, int((EPOCH + self._clock()) * 1000), floor=version)
        return None

    def _create(self, name: Name) -> None:
        with self._mutex():
            self._stored.setdefault(name, ("", next(self._versions)))

    def _swap(self, name: Name, cell: Cell, text: str, expires: int) -> bool:
        with self._mutex():
            if unchanged := self._stored.get(name) == (cell.text, cell.version):
                self._stored[name] = (text, next(self._versions))
            return unchanged

    def _delete(self, name: Name, cell: Cell) -> bool:
        with self._mutex():
            if unchanged := self._stored.get(name) == (cell.text, cell.version):
                del self._stored[name]
            return unchanged

    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        return ((name, cell) for name in self._stored.copy() if (cell := self._read(name)))


class _MemoryWaitlist(Waitlist):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._mutex = _Mutex()
        self._last_rank = 0
        self._lists: dict[Name, dict[str, tuple[float, Entry]]] = {}
        self._listeners = Listeners()
        self.wake_ups = clock is time.monotonic  # A real sleep would not move another clock.

    def park(
        self, name: Name, id: str, data: bytes, *, due: float, room: int, rank: int | None = None
    ) -> bool:
        with self._mutex():
            if self.length(name) >= room:
                return False
            now = self._clock()
            if rank is None:
                rank = self._last_rank = max(self._last_rank + 1, int((EPOCH + now) * 1e6))
            self._lists.setdefault(name, {})[id] = (now + due, Entry(id, rank, data))
            return True

    def first(self, name: Name, count: int, skip: int = 0) -> list[Entry]:
        return sorted(self.find(name, ""), key=lambda e: (e.rank, e.id))[skip : skip + count]

    def find(self, name: Name, id_prefix: str) -> list[Entry]:
        return [entry for _, entry in self._all(name) if entry.id.startswith(id_prefix)]

    def due(self, name: Name, count: int) -> list[Entry]:
        return [entry for due, entry in sorted(self._all(name)) if due <= self._clock()][:count]

    def remove(self, name: Name, id: str) -> None:
        with self._mutex():
            entries = self._lists.get(name, {})
            if entries.pop(id, None) and not entries:
                del self._lists[name]

    def length(self, name: Name) -> int:
        return len(self._lists.get(name, ()))

    def names(self, most: int | None = None) -> list[Name]:
        return list(self._lists)[:most]

    def notify(self, name: Name, id: str) -> None:
        self._listeners.wake([digest(*name, id)])

    def listen(self, name: Name, id: str) -> AbstractContextManager[Sleep]:
        return self._listeners.listen(digest(*name, id))

    def _all(self, name: Name) -> list[tuple[float, Entry]]:
        return list(self._lists.get(name, {}).values())
