"""Reads what a backend has on its keys, and changes nothing."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from celery_dlock._admin import breaking, notes, workflows
from celery_dlock._admin.facts import Break, Detail, Kind, Pace, Summary, Waiting
from celery_dlock._celery.beat import record as beat
from celery_dlock._celery.worker.direct.copies import UNACKNOWLEDGED
from celery_dlock._conditions import reservation, retrying
from celery_dlock._core.holders import holder_of
from celery_dlock._core.needs import Need
from celery_dlock._holder import Holder
from celery_dlock._leases import rates
from celery_dlock._store import Store
from celery_dlock._waitlist.dispatch import ASIDE, waitlist_of
from celery_dlock.backends import Name, Tenure
from celery_dlock.backends._contract import LOCK

_PAGE = 200
#: The facets of a rate: its line with the turns, and the time of its next start.
_RATE, _NEXT_START = Need.rate("").facet, "rate.next"
#: The private lease of a call that has no key of its own.
_PRIVATE = "call"

Caller = Holder | Waiting


class Survey:
    """One reading of the store. Each part is read when it is first needed, and then kept."""

    def __init__(self, store: Store) -> None:
        self.store, self.backend = store, store.backend
        self._holders: dict[str, list[Holder]] = {}
        self._entries: dict[tuple[Name, int], list[Waiting]] = {}

    @cached_property
    def leases(self) -> dict[str, dict[str, list[Tenure]]]:
        """By key and facet. Done markers are many, and say nothing to an operator."""
        found: dict[str, dict[str, list[Tenure]]] = defaultdict(dict)
        for name, tenures in self.backend.scan():
            if not name.facet.startswith("mark."):
                found[name.key][name.facet] = tenures
        return dict(found)

    @cached_property
    def lines(self) -> dict[str, dict[Name, int]]:
        """By key: its lists, and their lengths."""
        found: dict[str, dict[Name, int]] = defaultdict(dict)
        if waitlist := self.backend.waitlist:
            names = sorted(waitlist.names())
            for name, length in zip(names, waitlist.lengths(names), strict=True):
                found[name.key][name] = length
        return dict(found)

    @cached_property
    def retrying(self) -> dict[str, list[Waiting]]:
        """By key, oldest first. A call's note is still there while it runs."""
        notes = [
            Waiting.in_broker(key, note)
            for key in self.leases
            for note in self.tenures(key, retrying.FACET)
        ]
        found: dict[str, list[Waiting]] = defaultdict(list)
        for waiter in sorted(notes, key=lambda each: each.since or 0):
            if not any(h.task_id == waiter.task_id for h in self.holders(waiter.needs[0].key)):
                for need in waiter.needs:
                    found[need.key].append(waiter)
        return dict(found)

    @cached_property
    def in_use(self) -> list[str]:
        """The keys that are held, paused or waited for, with the rates and the beat entries."""
        held = (key for key in self.leases if self.holders(key) or self.kind(key) != "lock")
        return sorted({*held, *self.lines, *self.retrying} - {UNACKNOWLEDGED.key})

    def tenures(self, key: str, kind: str) -> list[Tenure]:
        """Of the facet ``kind``, and of each facet ``kind.*``."""
        facets = self.leases.get(key, {}).items()
        return [x for facet, each in facets if facet.partition(".")[0] == kind for x in each]

    def holders(self, key: str) -> list[Holder]:
        if key not in self._holders:
            facets = self.leases.get(key, {})
            tenures = [tenure for facet in (LOCK, _RATE) for tenure in facets.get(facet, ())]
            self._holders[key] = [holder for _, holder in workflows.as_holders(tenures)]
        return self._holders[key]

    def steps(self, key: str) -> list[Holder]:
        """The running tasks of the workflow that holds the key."""
        return workflows.running_steps(self.tenures(key, LOCK))

    def keyless(self, task_name: str) -> list[Holder]:
        """The running calls of a task that has no key of its own."""
        return [holder_of(tenure) for tenure in self.tenures(task_name, _PRIVATE)]

    def reservation(self, key: str) -> Holder | None:
        return next(map(holder_of, self.tenures(key, reservation.FACET)), None)

    def breaks(self, key: str) -> list[Break]:
        return [Break.of(record) for record in self.tenures(key, breaking.FACET)]

    def kind(self, key: str) -> Kind:
        facets = self.leases.get(key, {})
        if _NEXT_START in facets or Name(key, _RATE) in self.lines.get(key, ()):
            return "rate"
        return "beat" if beat.FACET in facets else "lock"

    def entries(self, name: Name, most: int | None = None) -> list[Waiting]:
        """One list in order, or the front of it."""
        length = self.lines.get(name.key, {}).get(name, 0)
        count = length if most is None else min(most, length)
        if (name, count) not in self._entries:
            # From the back: as waiters leave, the others move towards the pages yet to be read.
            found = (
                Waiting.in_line(name, entry)
                for skip in reversed(range(0, count, _PAGE))
                for entry in waitlist_of(self.backend).first(name, min(_PAGE, count - skip), skip)
            )
            self._entries[name, count] = _once_each(found)
        return self._entries[name, count]

    def waiters(self, key: str, most: int | None = None) -> list[Waiting]:
        """Those in any of the key's lines, oldest first."""
        names = (name for name in self.lines.get(key, ()) if name.facet != ASIDE)
        found = _once_each(waiter for name in names for waiter in self.entries(name, most))
        return [self._as_of_now(waiter) for waiter in found[:most]]

    def summary(self, key: str, most: int | None = None) -> Summary:
        """A waiter counts once, if its entries are among the first ``most`` of their lists."""
        holders, lines = self.holders(key), self.lines.get(key, {})
        waiting = sum(lines.values())
        if len(lines) > 1:
            entries = [x for name in lines for x in self.entries(name, most)]
            waiting -= len(entries) - len(_once_each(entries))
        if holders:
            waiting -= sum(x.state in ("running", "woken") for x in self.waiters(key, most or 1))
        return Summary(key, holders, waiting, len(self.retrying.get(key, ())), self.kind(key))

    def detail(self, key: str, most: int | None = None) -> Detail:
        """With at most so many waiters of each kind."""
        waiters = self.waiters(key, most)
        tick = beat.read(self.store, key) if self.kind(key) == "beat" else None
        return Detail(
            key,
            self.holders(key),
            self.reservation(key),
            waiters,
            aside=self.entries(Name(key, ASIDE), most) if key else [],
            retrying=self.retrying.get(key, [])[:most],
            rate=self._pace(key, waiters) if self.kind(key) == "rate" else None,
            broken=self.breaks(key),
            notes=[notes.on_tick(tick)]
            if tick
            else notes.on_key(self.leases.get(key, {}), waiters),
        )

    def keys_with(self, wanted: Callable[[Caller], bool]) -> list[str]:
        """The keys that such a call holds, has reserved or waits for. It reads every line."""
        keys = sorted({*self.in_use, *self.leases} - {UNACKNOWLEDGED.key})
        return [key for key in keys if any(map(wanted, self._callers(key)))]

    def _callers(self, key: str) -> Iterator[Caller]:
        yield from self.holders(key)
        yield from self.steps(key)
        yield from map(holder_of, self.tenures(key, beat.FACET))
        yield from filter(None, [self.reservation(key)])
        yield from self.retrying.get(key, ())
        for name in self.lines.get(key, ()):
            yield from self.entries(name)

    def _as_of_now(self, waiter: Waiting) -> Waiting:
        """An entry does not say that its call has been woken, or runs. The leases do."""
        leases = (x for need in waiter.needs for x in self.tenures(need.key, need.facet))
        for tenure in leases if waiter.is_ordered or waiter.state == "blocking" else ():
            holder = holder_of(tenure)
            if tenure.tag == waiter.id:
                return replace(waiter, state="woken")
            if waiter.is_ordered and (holder.state, holder.task_id) == ("running", waiter.task_id):
                return replace(waiter, state="running")
        return waiter

    def _pace(self, key: str, waiters: list[Waiting]) -> Pace:
        needs = (need for waiter in waiters for need in waiter.needs)
        need = next((need for need in needs if need.name == Name(key, _RATE)), None)
        wait = max(rates.read(self.backend, need or Need.rate(key)).wait, 0)
        return Pace(wait, need.seconds, need.limit) if need else Pace(wait)


def matching(pattern: str, keys: Iterable[str]) -> list[str]:
    """The pattern is a glob, or a key as it is."""
    glob = re.compile(fnmatch.translate(pattern))
    return [key for key in keys if key == pattern or glob.match(key)]


def _once_each(waiters: Iterable[Waiting]) -> list[Waiting]:
    """In order. A waiter that is in the line of a timer or a pause too is shown as in that."""
    unique = {x.id: x for x in sorted(waiters, key=lambda x: x.line != LOCK)}
    return sorted(unique.values(), key=lambda waiter: (waiter.rank, waiter.id))
