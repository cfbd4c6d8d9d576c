"""Does what a process that died would have done, and sends the messages that are due."""

import json
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from math import inf
from typing import NamedTuple

from celery_dlock._admission import changes, limits, migration, state, transitions
from celery_dlock._admission.changes import LONGEST_STAY
from celery_dlock._admission.lines import TIMER_HORIZON, Lines
from celery_dlock._admission.plan import Stop
from celery_dlock._admission.state import DUE, SCHEDULE, View
from celery_dlock._admission.transitions import Move
from celery_dlock._admission.waiter import Waiter, waiter_in
from celery_dlock._core.events import Event
from celery_dlock._core.ids import token
from celery_dlock._core.needs import UNLIMITED, is_group
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._step import Batch, Delete, Has, Lacks, Load, Put, Read, Row, micros
from celery_dlock.errors import BackendUnavailable

SWEEP_INTERVAL = 1.0
_SHORTEST_INTERVAL = 0.25
#: How long a free key waits for the workers of another broker to wake their own message.
_PATIENCE = 10.0
#: How often a line that a number holds up sends its first call to a worker, to ask for it anew.
_VISIT_INTERVAL = 40.0
_LOOK_INTERVAL = 10.0
_MIGRATION_INTERVAL = 5.0
_PAGE, _MOST_PAGES = 100, 30


class _Due(NamedTuple):
    id: str
    home: Name
    tag: str


class Sweep:
    def __init__(self, lines: Lines, broker: str = "", wide: Collection[str] = ()) -> None:
        """``wide`` names the tasks whose ``lock_limit`` is above 1 in this worker."""
        self._lines, self._link, self._broker, self._wide = lines, lines.link, broker, wide
        self._claim = Claim(token(), SWEEP_INTERVAL * 0.9)
        #: By waiter: since when another broker's message has kept a free key idle.
        self._idle_since: dict[str, float] = {}
        self._still_idle: set[str] = set()
        self._has_sent = False
        self._failing: set[str] = set()
        self._migrated = -_MIGRATION_INTERVAL

    def run(self) -> float:
        """Unless another worker of this broker is at it. Returns the seconds until the next run."""
        if self._link.clock.now() - self._migrated >= _MIGRATION_INTERVAL:
            self._migrated = self._link.clock.now()  # Old workers may still be parking calls.
            migration.run(self._link)
        _, view = self._link.ask(reads=[Read(DUE, count=1), Read(SCHEDULE, count=1)])
        due, scheduled = (min((x.at for x in view[y].rows), default=inf) for y in (DUE, SCHEDULE))
        if min(due, scheduled) > view.now:
            return min(max((due - view.now) / 1e6, _SHORTEST_INTERVAL), SWEEP_INTERVAL)
        election = Name(self._broker or "listeners", "sweep")
        if self._link.backend.acquire(election, self._claim).fence:
            self._still_idle, self._has_sent = set(), False
            # Waiters first, so that one that returns to its line does so before the line moves.
            if due <= view.now:
                self._go_through(DUE, view.now, self._look_at_waiters)
            self._go_through(SCHEDULE, view.now, self._look_at_lines)
            self._idle_since = {k: x for k, x in self._idle_since.items() if k in self._still_idle}
            if self._has_sent:  # Waiters that came in a stream fall due in one.
                return _SHORTEST_INTERVAL
        return SWEEP_INTERVAL

    def _go_through(self, index: Name, now: int, look: Callable[[Sequence[Row]], None]) -> None:
        seen: set[str] = set()
        for _ in range(_MOST_PAGES):
            _, view = self._link.ask(reads=[Read(index, count=_PAGE)])
            until = now if seen else view.now
            rows = [row for row in view[index].rows if row.at <= until and row.id not in seen]
            seen.update(row.id for row in rows)
            self._look_apart(index, rows, look)
            if len(rows) < _PAGE // 2:
                return

    def _look_apart(
        self, index: Name, rows: Sequence[Row], look: Callable[[Sequence[Row]], None]
    ) -> None:
        """One key that can't be read must not hold up the others."""
        try:
            if rows:
                look(rows)
        except (BackendUnavailable, ValueError, TypeError) as error:
            self._link.now()  # Raises if the whole store is away, which ends the sweep.
            if len(rows) > 1:
                self._look_apart(index, rows[: len(rows) // 2], look)
                return self._look_apart(index, rows[len(rows) // 2 :], look)
            (row,) = rows
            later = Put(index, row.id, row.owner, row.data, micros(_LOOK_INTERVAL / 2))
            self._link.ask([Batch([Has(index, row.id, row.owner)], [later])])
            if row.id not in self._failing:
                reason = f"the sweep passes over {row.data:.200}: {error}"
                self._link.env.events.emit(Event("backend_error", "", reason=reason))
            self._failing.add(row.id)

    def _look_at_waiters(self, rows: Sequence[Row]) -> None:
        entries = [
            _Due(id, Name(*home), tag) for id, *home, tag in (json.loads(x.data) for x in rows)
        ]
        reads = [Read(Name(each.home.key, state.WAITERS), each.id) for each in entries]
        reads += [Read(each.home, each.tag) for each in entries if each.tag]
        _, view = self._link.ask(reads=reads)
        moves = []
        for row, entry in zip(rows, entries, strict=True):
            roster = Name(entry.home.key, state.WAITERS)
            if waiter := waiter_in(found) if (found := view[roster].get(entry.id)) else None:
                moves.append(self._when_due(waiter, view))
            else:
                unchanged = Has(roster, found.id, found.owner) if found else Lacks(roster, entry.id)
                moves.append(Move(Batch([unchanged], [Delete(DUE, row.id)])))
        self._lines.move(moves)
        self._has_sent |= any(move.sends for move in moves)

    def _when_due(self, waiter: Waiter, view: View) -> Move:
        if waiter.listener:  # If it is alive after all, it takes its place again.
            return transitions.removal(waiter)
        if lease := view[waiter.home].get(waiter.tag):  # Its turn lasts, or its body runs.
            return _postponement(waiter, view.seconds_until(lease.at))
        has_no_lease = [Lacks(waiter.home, waiter.tag)] if waiter.tag else []
        missed = waiter._replace(misses=waiter.misses + 1)
        if waiter.turn and waiter.is_ordered:
            return transitions.return_to_line(waiter, missed, *has_no_lease)
        if not self._lines.reach(waiter):
            self._lines.read_aliases()
            return _postponement(waiter, 0)  # It stays due for the workers of its own broker.
        if not waiter.lines or 0 < waiter.until <= time.time():
            return transitions.dismissal(missed, waiter.reason or "due", *has_no_lease)
        return transitions.visit(missed if waiter.reason else waiter)

    def _look_at_lines(self, rows: Sequence[Row]) -> None:
        lines = {Name(*json.loads(row.data)): row for row in rows}
        stops, batches, moves = self._lines.advance(lines, rounds=8), [], []
        for line, row in lines.items():
            if (stop := stops.get(line)) is None:
                continue
            if stop.waiter:
                unchanged = Has(SCHEDULE, row.id, row.owner)
                may_change = _is_held_up_by_a_number(stop, line, self._wide)
                later = changes.scheduled(line, _quiet_for(line, stop, may_change))
                batches.append(Batch([unchanged, Load(line, 1, UNLIMITED)], [later]))
                moves += self._for_foreign(stop.waiter) if stop.is_foreign else []
                moves += _visits(stop.waiter, line) if may_change else []
            else:
                batches.append(changes.unscheduling(line))
        self._lines.move([*map(Move, batches), *(x for x in moves if self._may_send(x))])

    def _may_send(self, move: Move) -> bool:
        return not (move.sends and move.after) or bool(self._lines.reach(move.after))

    def _for_foreign(self, waiter: Waiter) -> list[Move]:
        with suppress(BackendUnavailable):
            self._lines.read_aliases()
        now = self._link.clock.now()
        self._still_idle.add(waiter.id)
        if now - self._idle_since.setdefault(waiter.id, now) <= _PATIENCE:
            return []
        why = f"no worker of {waiter.broker} takes it"
        where = f"Entry {waiter.id} on key {waiter.home.key!r}"
        if waiter.is_ordered:
            self._idle_since[waiter.id] = now
            return [Move(Batch(), problem=f"{where} holds up its ordered line: {why}")]
        aside = transitions.dismissal(waiter, "due", again_in=0)
        return [aside._replace(problem=f"{where} is kept aside: {why}")]


def _postponement(waiter: Waiter, seconds: float) -> Move:
    return Move(Batch([changes.is_unchanged(waiter)], [changes.due(waiter, seconds)]))


def _is_held_up_by_a_number(stop: Stop, line: Name, wide: Collection[str]) -> bool:
    if not (stop.waiter and stop.lack):
        return False
    need = stop.lack.need
    may_change = need.declared or need.limit != 1 or stop.waiter.task_name in wide
    return may_change and limits.has_number(need) and need.line == line


def _visits(waiter: Waiter, line: Name) -> list[Move]:
    """A deploy may have changed that number, and no new call may come to say so."""
    if waiter.listener or waiter.reason or time.time() - waiter.since < _VISIT_INTERVAL:
        return []
    name, move = state.limits_of(line.key), transitions.visit(waiter)
    noted = Put(name, state.VISITED, "", "", micros(_VISIT_INTERVAL))
    guards, done = move.batch
    return [move._replace(batch=Batch([*guards, Lacks(name, state.VISITED)], [*done, noted]))]


def _quiet_for(line: Name, stop: Stop, number_may_change: bool) -> float:
    """Any step that changes the line, or frees what it waits for, asks for a look at once."""
    if not (stop.waiter and stop.lack):
        return 0 if stop.is_foreign or (stop.waiter and not stop.waiter.turn) else LONGEST_STAY
    if is_group(line) and stop.line != line:
        return LONGEST_STAY  # That other line is looked at.
    seconds = stop.lack.seconds
    if stop.lack.timed:  # The timer that has been set may end with its process.
        seconds = seconds - TIMER_HORIZON + SWEEP_INTERVAL if seconds > TIMER_HORIZON else seconds
    else:  # A deploy may raise a lock_limit of 1, under a holder with a long TTL.
        seconds = min(seconds, _VISIT_INTERVAL) if stop.lack.need.kind == "key" else seconds
    is_watched = number_may_change or stop.lack.behind
    if stop.waiter.listener:
        return min(seconds, 3 * SWEEP_INTERVAL)
    return min(seconds, _LOOK_INTERVAL if is_watched else LONGEST_STAY)
