"""A store inside one process, for tests and eager mode."""

import os
import time
from _thread import LockType
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from celery_dlock._base.native import mutex
from celery_dlock.backends._contract import Capabilities, Name
from celery_dlock.backends._rows import carry_out, notified
from celery_dlock.backends._step import Reply, Row, Step, family_of, is_index, is_list, micros
from celery_dlock.backends._stepping import StepBackend
from celery_dlock.backends._wake_ups import Listeners, Sleep

#: Turns a reading of the monotonic clock into Unix time.
EPOCH = time.time() - time.monotonic()


class SortedRows:
    """See `Rows`."""

    def __init__(self) -> None:
        self.load = 0
        self.by_id: dict[str, Row] = {}
        self._order: list[tuple[int, int, str]] = []

    def get(self, id: str) -> Row | None:
        return self.by_id.get(id)

    def front(self, count: int, skip: int) -> Sequence[Row]:
        return [self.by_id[id] for *_, id in self._order[skip : skip + count]]

    def put(self, row: Row) -> None:
        self.delete(row.id)
        self.by_id[row.id] = row
        self.load += row.weight
        insort(self._order, (row.tier, row.at, row.id))

    def delete(self, id: str) -> None:
        if row := self.by_id.pop(id, None):
            self.load -= row.weight
            del self._order[bisect_left(self._order, (row.tier, row.at, id))]

    def end_until(self, now: int) -> None:
        while self._order and self._order[0][1] <= now:
            self.delete(self._order[0][2])


class MemoryBackend(StepBackend):
    def __init__(
        self,
        url: str,
        prefix: str,
        *,
        clock: Callable[[], float] = time.monotonic,
        **options: object,
    ) -> None:
        super().__init__(url, prefix, **options)
        self._clock, self._stamp = clock, 0
        self._mutexes: dict[int, LockType] = {}
        self._stored: dict[Name, SortedRows] = {}
        self._listeners = Listeners()
        self.wake_ups = clock is time.monotonic  # A real sleep would not move another clock.

    @property
    def capabilities(self) -> Capabilities:
        return replace(super().capabilities, across_processes=False)

    def names(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, int]]:
        for name, rows in self._stored.copy().items():
            if not is_index(name) and (families is None or family_of(name) in families):
                yield name, rows.load

    def listen(self, id: str) -> AbstractContextManager[Sleep]:
        return self._listeners.listen(id)

    def purge(self) -> None:
        for name in self._stored.copy():
            if not is_list(name):
                self.inspect(name)

    def _apply(self, step: Step) -> Reply:
        touched: dict[Name, SortedRows] = {}

        def rows_of(name: Name) -> SortedRows:
            rows = touched[name] = touched.get(name) or self._stored.get(name) or SortedRows()
            if not is_list(name):
                rows.end_until(now)
            return rows

        # A forked child gets a new mutex, since a thread of its parent may have held the old one.
        with self._mutexes.setdefault(os.getpid(), mutex()):
            now = micros(EPOCH + self._clock())
            stamp = max(self._stamp + 1, now)
            self._stamp = stamp + len(step.batches)
            reply = carry_out(step, rows_of, now, stamp)
            for name, rows in touched.items():
                if rows.by_id:
                    self._stored[name] = rows
                else:
                    self._stored.pop(name, None)
        self._listeners.wake(notified(step, reply))
        return reply
