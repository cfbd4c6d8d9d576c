"""Reads what a backend has on its keys, and changes nothing."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from celery import Celery

from celery_dlock._admin import backlog, breaking, notes, workflows
from celery_dlock._admin.facts import Break, Detail, Kind, Summary, Waiting
from celery_dlock._admin.lists import FRONT, Lists, keys_of
from celery_dlock._admin.numbers import Numbers
from celery_dlock._admission.waiter import Waiter
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.beat import record as beat
from celery_dlock._conditions import join, reservation, retrying
from celery_dlock._core import memory
from celery_dlock._core.holders import holder_of
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import CALLS
from celery_dlock._holder import Holder
from celery_dlock._process.store import Store
from celery_dlock.backends import Tenure
from celery_dlock.backends._contract import LOCK
from celery_dlock.backends._step import family_of

#: Done markers and remembered runs are not among them, since there may be millions.
_FAMILIES = (
    *(LOCK, CALLS, reservation.FACET, retrying.FACET, breaking.FACET, beat.FACET),
    *(join.POINTER, join.RETRY, "workflow"),
)

Caller = Holder | Waiting


class Survey:
    """One reading of the store. Each part is read when it is first needed, and then kept."""

    def __init__(self, app: Celery, store: Store) -> None:
        self.app, self.store, self.backend = app, store, store.backend
        self.lists, self._numbers = Lists(store), Numbers(store)
        self._holders: dict[str, list[Holder]] = {}
        self._summaries: dict[str, Summary] = {}

    @cached_property
    def leases(self) -> dict[str, dict[str, list[Tenure]]]:
        """By key and facet."""
        found: dict[str, dict[str, list[Tenure]]] = defaultdict(dict)
        for name, tenures in self.backend.scan(_FAMILIES):
            if family_of(name) in _FAMILIES:
                found[name.key][name.facet] = tenures
        return dict(found)

    @cached_property
    def backlog(self) -> list[backlog.Row]:
        return backlog.read(self.store)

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
        """The keys that are held, paused or waited for, or have a number or a beat entry."""
        held = [key for key in self.leases if self.holders(key) or self.kind(key) == "beat"]
        sent = (key for key in self.lists.out_of_line if self._out_of_line(key))
        return sorted({*held, *self.lists.lines, *sent, *self.retrying, *self._numbers.keys})

    def is_ours(self, broker: str | None) -> bool:
        """Whether this names the app's broker, perhaps as some sender spells it."""
        names, lines = runtime_of(self.app).publisher.names, self.store.gate.lines
        if broker and broker not in names:
            lines.read_aliases()
            broker = lines.link.known.aliases.get(digest(broker))
        return broker in names

    def tenures(self, key: str, kind: str) -> list[Tenure]:
        """Of the facet ``kind``, and of each facet ``kind.*``."""
        facets = self.leases.get(key, {}).items()
        return [x for facet, each in facets if facet.partition(".")[0] == kind for x in each]

    def holders(self, key: str) -> list[Holder]:
        if key not in self._holders:
            self._holders[key] = [x for _, x in workflows.as_holders(self.tenures(key, LOCK))]
        return self._holders[key]

    def steps(self, key: str) -> list[Holder]:
        """The running tasks of the workflow that holds the key."""
        return workflows.running_steps(self.tenures(key, LOCK))

    def keyless(self, task_name: str) -> list[Holder]:
        """The running calls of a task that has no key of its own."""
        return [x for x in map(holder_of, self.tenures(task_name, CALLS)) if x.state != "turn"]

    def reservation(self, key: str) -> Holder | None:
        return next(map(holder_of, self.tenures(key, reservation.FACET)), None)

    def breaks(self, key: str) -> list[Break]:
        return [Break.of(record) for record in self.tenures(key, breaking.FACET)]

    def remembered(self, key: str) -> Holder | None:
        """Each is read by its key, since there may be millions."""
        return next(map(holder_of, self.backend.inspect(memory.name_of(key))), None)

    def kind(self, key: str) -> Kind:
        if beat.FACET in self.leases.get(key, {}):
            return "beat"
        return self._numbers.kind(key, self.lists.lines.get(key, ()))

    def waiters(self, key: str, most: int | None = None) -> list[Waiting]:
        """Those that are woken, and then those in the key's lines as they are likely to go."""
        rounds: dict[str, int] = defaultdict(int)
        found = {x.entry: x for x in self._out_of_line(key) if x.state == "woken"}
        for line in self.lists.lines.get(key, ()):
            for index, each in enumerate(self.lists.front(line, most)):
                found[each.entry] = self.as_of_now(each)
                rounds[each.entry] += index if family_of(line) == "@group" else 0

        def order(who: Waiting) -> tuple[int, ...]:
            return _order(who.stored, key, rounds[who.entry]) if who.stored else ()

        return sorted(found.values(), key=order)[:most]

    def aside(self, key: str) -> list[Waiting]:
        return [each for each in self._out_of_line(key) if each.is_waiting]

    def summary(self, key: str) -> Summary:
        """It reads only the front of each line, which has all that stand in several of them."""
        if key not in self._summaries:
            lines, aside = set(self.lists.lines.get(key, ())), self.aside(key)
            fronts = {x.entry: self.as_of_now(x) for y in lines for x in self.lists.front(y)}
            waiting = len(aside) + sum(self.lists.lengths[line] for line in lines)
            for each in fronts.values():
                if each.stored:
                    waiting -= max(len(lines.intersection(each.stored.lines)), 1) - each.is_waiting
            others = self.retrying.get(key, [])
            times = (x.since for x in (*fronts.values(), *aside, *others) if x.is_waiting)
            self._summaries[key] = Summary(
                key,
                self.holders(key),
                max(waiting, 0),
                len(others),
                self.kind(key),
                min(filter(None, times), default=None),
                self._numbers.override(key),
            )
        return self._summaries[key]

    def detail(self, key: str, most: int | None = None) -> Detail:
        """With at most so many waiters of each kind. A glance at the front reads no memory."""
        holders, waiters, kind = self.holders(key), self.waiters(key, most), self.kind(key)
        tick = beat.read(self.store, key) if kind == "beat" else None
        facets = self.leases.get(key, {})
        return Detail(
            key,
            holders,
            self.reservation(key),
            waiters,
            aside=self.aside(key)[:most],
            retrying=self.retrying.get(key, [])[:most],
            rate=self._numbers.pace(key, waiters) if kind == "rate" else None,
            usage=self._numbers.usage(key, kind, waiters),
            override=self._numbers.override(key),
            remembered=self.remembered(key) if most is None or most > FRONT else None,
            broken=self.breaks(key),
            notes=[notes.on_tick(tick)] if tick else notes.on_key(self.app, facets, waiters),
        )

    def keys_with(self, wanted: Callable[[Caller], bool]) -> list[str]:
        """The keys that such a call holds, has reserved or waits for. It reads every waiter."""
        keys = {key for who in filter(wanted, self.lists.everyone) for key in keys_of(who)}
        others = {*self.leases, *self.retrying}
        return sorted(keys | {key for key in others if any(map(wanted, self._callers(key)))})

    def as_of_now(self, who: Waiting) -> Waiting:
        """An entry does not say that its call runs. The leases do."""
        if not ((waiter := who.stored) and waiter.tag):
            return who
        leases = self.leases.get(waiter.home.key, {}).get(waiter.home.facet, ())
        mine = (holder_of(x).state for x in leases if x.tag == waiter.tag)
        return replace(who, state="running", trouble=None) if "running" in mine else who

    def _callers(self, key: str) -> Iterator[Caller]:
        yield from self.holders(key)
        yield from self.steps(key)
        yield from map(holder_of, self.tenures(key, beat.FACET))
        yield from filter(None, [self.reservation(key)])
        yield from self.retrying.get(key, ())

    def _out_of_line(self, key: str) -> list[Waiting]:
        found = map(self.as_of_now, self.lists.out_of_line.get(key, ()))
        return [each for each in found if each.state != "running"]


def matching(pattern: str, keys: Iterable[str]) -> list[str]:
    """The pattern is a glob, or a key as it is."""
    glob = re.compile(fnmatch.translate(pattern))
    return [key for key in keys if key == pattern or glob.match(key)]


def _order(waiter: Waiter, key: str, round: int) -> tuple[int, ...]:
    """Where groups take turns, the second of one group follows the first of each other."""
    takes_turns = any(x.key == key and waiter.takes_turns_at(x) for x in waiter.needs)
    place = (round, waiter.joined) if takes_turns else (0, waiter.rank)
    return not waiter.turn, waiter.tier, *place, waiter.rank
