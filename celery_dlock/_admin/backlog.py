"""How many calls wait, by queue and task. The cost does not grow with their number."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from celery_dlock._admin.lists import names_of, read_all
from celery_dlock._admission import state
from celery_dlock._admission.waiter import Waiter, waiter_in
from celery_dlock._process.store import Store
from celery_dlock.backends import Name, _step
from celery_dlock.backends._step import Read

#: A worker's sweep is never this far behind, in microseconds.
_UNSWEPT = 2_000_000
_MOST_UNSWEPT = 20


@dataclass(frozen=True)
class Row:
    queue: str
    task: str
    waiting: int
    #: For how many seconds the oldest of them has waited.
    oldest: float


def read(store: Store) -> list[Row]:
    """The longest backlog is first."""
    if not store.capabilities.waitlist:
        return []
    parts = names_of(store, state.BACKLOG)
    reads = [Read(name, count=1) for name in (state.DUE, *parts)]
    view, left = read_all(store, reads), set[Waiter]()
    if _unswept(view) and (left := set(_left_by_dead_workers(store))):
        # A call that was counted may have run meanwhile. So count anew, between two such looks.
        view = read_all(store, reads)
        left &= set(_left_by_dead_workers(store))
    found: list[tuple[Any, ...]] = [
        (*json.loads(name.key)[:2], seen.load, seen.rows[0].at / 1e6)
        for name in parts
        if (seen := view[name]).rows
    ]
    found += [(x.queue, x.task_name, 1, x.since) for x in left]
    waiting, oldest = Counter[tuple[str, str]](), dict[tuple[str, str], float]()
    for queue, task, count, since in found:
        waiting[queue, task] += count
        oldest[queue, task] = max(oldest.get((queue, task), 0.0), view.now / 1e6 - since)
    rows = (Row(*which, count, round(oldest[which], 3)) for which, count in waiting.items())
    return sorted(rows, key=lambda row: (-row.waiting, row.queue, row.task))


def _unswept(view: state.View) -> list[_step.Row]:
    return [row for row in view[state.DUE].rows if row.at < view.now - _UNSWEPT]


def _left_by_dead_workers(store: Store) -> Iterator[Waiter]:
    """Calls that had started and must run again. Only a worker would count them anew, and if the
    last one has died, an autoscaler would see no reason to start another.
    """
    due = read_all(store, [Read(state.DUE, count=_MOST_UNSWEPT)])
    places = (json.loads(row.data) for row in _unswept(due))
    view = read_all(store, [Read(Name(key, state.WAITERS), id) for id, key, *_ in places])
    stored = (waiter_in(row) for seen in view.values() for row in seen.rows)
    waiters = [waiter for waiter in stored if waiter and waiter.tag and not waiter.listener]
    reads = [(Read(state.backlog_of(x), x.id), Read(x.home, x.tag)) for x in waiters]
    view = read_all(store, [read for pair in reads for read in pair])
    for waiter, pair in zip(waiters, reads, strict=True):
        if not any(view[read.name].get(read.id) for read in pair):
            yield waiter
