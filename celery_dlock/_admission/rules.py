"""Who goes next, and why. Nothing here asks the store.

1. A call starts when it can have all of its needs at once, and no waiter ahead of it wants the same
   units. It holds none of them while it waits.
2. The more urgent waiter is ahead, and then the one that came first. At a need from ``lock_needs``,
   that is the one that first stood in such a line. Only the first of a group stands there, so the
   next of that group joins at the back, and groups take turns.
3. A waiter stands in the line of what it lacks. If it is first in that line, it also keeps its
   places in others, so that all come free for it. Otherwise it leaves them, and holds up no one. So
   no two wait for each other, and the oldest is not starved.

A name that the view does not have is taken to be free. That is safe, because each decision comes
with guards for all that it relies on.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

from celery_dlock._admission import changes, limits, quiet, rates, state, transitions
from celery_dlock._admission.state import START, WAKE, View
from celery_dlock._admission.transitions import Move
from celery_dlock._admission.waiter import UNSTAMPED, Waiter, waiter_in
from celery_dlock._core.needs import PAUSE, PAUSED, UNLIMITED, UNTIL, Need, is_group
from celery_dlock.backends import Name
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import (
    Batch,
    First,
    Guard,
    Has,
    Lacks,
    Load,
    Notify,
    Row,
)

_MOST_MOVES = 32
_ANY = 2**53 - 1
#: Seconds between two looks at a key that is held in an old record.
_OLD_HOLDER = 1.0

#: How this process can reach a waiter: it starts it itself, it can tell it, or it can't.
Reach = Literal["here", "there", ""]


class Lack(NamedTuple):
    need: Need
    #: Seconds after which it may be had, even if no one releases anything.
    seconds: float = inf
    #: Only time has to pass.
    timed: bool = False
    #: It is paused, or its limit is too low. So nothing else is kept idle for it.
    closed: bool = False
    #: Other waiters come first.
    behind: bool = False


class Standing(NamedTuple):
    """What a call has already, as it asks for its needs."""

    #: How many seconds before a rate's next start it may go.
    lead: float
    #: By name: a lease that it takes over, such as its turn.
    taken_over: Mapping[Name, Row] = {}
    #: The lines in which it need not wait.
    passes: Collection[Name] = ()
    #: The times of a rate that it goes by.
    rate_rows: tuple[str, ...] = (WAKE, START)


#: The waiters before it in a line, with ``None`` for any that were not read.
_Ahead = list[Row | None]
_Checked = tuple[Lack | None, list[Guard]]


def check(waiter: Waiter, view: View, standing: Standing) -> tuple[list[Lack], list[Guard]]:
    """What the call lacks. If that is nothing, it may start for as long as the guards hold."""
    lacks, (wait, guards) = [], quiet.wait_for(waiter, view)
    if wait := max(wait, view.seconds_until(waiter.not_before)):
        lacks.append(Lack(_timer_of(waiter), wait, timed=True))
    for asked in waiter.stages:
        need, unchanged = limits.in_force(asked, view)
        ahead, in_order = _ahead(waiter, need, view, standing)
        lack, fits = _CHECKS[need.kind](need, view, standing, ahead)
        guards += [*unchanged, *in_order, *fits]
        if lack:
            lacks.append(lack._replace(need=asked, behind=bool(ahead)))
    return lacks, guards


def as_last_dated(waiter: Waiter, view: View) -> Waiter:
    """If a message has no order, each delivery gives it one. It must not supersede itself."""
    rows = view[state.latest_of(waiter)].rows if waiter.order else ()
    own = (row.weight for row in rows if row.owner == waiter.id and row.weight > waiter.order)
    return waiter._replace(order=order) if (order := next(own, 0)) else waiter


def is_superseded(waiter: Waiter, view: View) -> bool:
    return bool(waiter.order) and view[state.latest_of(waiter)].load > waiter.order


def lines_for(waiter: Waiter, lacks: list[Lack]) -> tuple[Name, ...]:
    """Where a waiter is to stand."""
    lack, stages = foremost(waiter, lacks), waiter.stages
    lacking = {each.need for each in lacks}
    passed = stages[: stages.index(lack.need)] if lack.need in stages else ()
    lines = [
        need.line
        for need in stages
        if need == lack.need
        or need.stays
        or (need.kind == "group" and need in passed)
        or (need.line in waiter.lines and _keeps_place(waiter, need, lack, need in lacking))
    ]
    return (*lines, waiter.peer_line) if waiter.peers else tuple(lines)


def foremost(waiter: Waiter, lacks: list[Lack]) -> Lack:
    """A waiter does not leave a line in which it still lacks something."""
    return next((lack for lack in lacks if line_for(waiter, lack) in waiter.lines), lacks[0])


def line_for(waiter: Waiter, lack: Lack) -> Name:
    if lack.need in waiter.stages:
        return lack.need.line
    return (*waiter.fixed_lines, waiter.peer_line)[0]


def _timer_of(waiter: Waiter) -> Need:
    return Need(waiter.home.key, "timer", "debounce")


def _keeps_place(waiter: Waiter, here: Need, lack: Lack, is_lacking: bool) -> bool:
    """Whether what it can have ``here`` is to stand idle until it has what it lacks."""
    there = lack.need
    if here.kind == "group" or there.kind == "group" or lack.closed:
        return False
    if is_lacking or lack.behind:
        return is_lacking
    if not lack.timed:
        return here.is_lease
    # A busy key and a busy rate may never be free at the same moment. So once the waiter has had
    # to change lines, a key waits for the rate's next start, and a slower rate for a faster one.
    is_slower = here.kind in ("rate", "quota") and here.seconds >= there.seconds
    return waiter.moved and there.kind in ("rate", "quota") and (here.is_lease or is_slower)


def _ahead(
    waiter: Waiter, need: Need, view: View, standing: Standing
) -> tuple[_Ahead, list[Guard]]:
    line = need.line
    if need.kind in ("timer", "unpaused") or line in standing.passes:
        return [], []
    seen, place = view[line], waiter.place_at(need)
    ahead: _Ahead = []
    for row in seen.rows:
        if row.id == waiter.id or (row.tier, row.at, row.id) > place:
            return ahead, [First(line, row.id, len(ahead))]
        ahead.append(row)
    last = First(line, waiter.id if line in waiter.lines else "", len(ahead))
    return ([*ahead, None] if seen.has_more else ahead), [last]


def _cost(row: Row | None, need: Need) -> int:
    """What a waiter that is ahead wants of the need. If that is not known, it is all."""
    other = waiter_in(row) if row else None
    theirs = (x.cost for x in (other.needs if other else ()) if x[:3] == need[:3])
    return next(theirs, _ANY)


def _units(need: Need, view: View, standing: Standing, ahead: _Ahead) -> _Checked:
    """A key or a quota. The call may pass waiters for whom there is room too."""
    seen, mine = view[need.name], standing.taken_over.get(need.name)
    paused, unpaused = _unpaused(need, view, standing, ahead)
    if paused:
        return paused, []
    own = mine.weight if mine else 0
    load = seen.load - own if seen.is_read or not mine else seen.load
    least, most = (-_ANY, 0) if need.kind == "shared" else (0, need.limit - need.cost)
    for row in ahead:
        if load > most:
            break
        cost = _cost(row, need)
        most -= 0 if need.kind == "shared" and cost < _ANY else cost
    if not least <= load <= most:
        return _lack_of_units(need, view, is_first=not ahead), []
    guards: list[Guard] = [Load(need.name, max(least + own, -_ANY), most + own)]
    guards += [Has(need.name, mine.id, mine.owner)] if mine else []
    return None, guards + unpaused if need.kind == "quota" else guards


def _lack_of_units(need: Need, view: View, *, is_first: bool) -> Lack:
    if need.cost > need.limit:
        return Lack(need, closed=True)
    seen = view[need.name]
    soonest = view.seconds_until(min(row.at for row in seen.rows)) if seen.rows else inf
    if seen.load == UNLIMITED:  # A worker of an earlier release has it, and will wake no one.
        soonest = min(soonest, _OLD_HOLDER)
    if need.kind == "quota":  # A turn there will be spent, and so last for the period instead.
        return Lack(need, min(soonest, need.seconds), timed=is_first)
    return Lack(need, soonest, bool(seen.rows) and all(map(leases.is_hold, seen.rows)))


def _rate(need: Need, view: View, standing: Standing, ahead: _Ahead) -> _Checked:
    paused, guards = _unpaused(need, view, standing, ahead)
    guards += rates.within(need, standing.lead, standing.rate_rows)
    if paused or not need.limit:
        return paused or Lack(need, closed=True), guards
    wait = rates.wait_for(need, view, standing.rate_rows) - standing.lead
    return Lack(need, max(wait, 0), timed=not ahead) if wait > 0 or ahead else None, guards


def _unpaused(need: Need, view: View, standing: Standing, ahead: _Ahead) -> _Checked:
    seen, guards = view[Name(need.key)], list[Guard]([Lacks(Name(need.key), PAUSE)])
    if not (pause := seen.get(PAUSE)) and seen.load < PAUSED // 2:
        return None, guards
    ends = (pause or seen.rows[-1]).at  # If it was not read, it ends after all that were.
    return Lack(need, view.seconds_until(ends), timed=True, closed=True), guards


def _timer(need: Need, view: View, standing: Standing, ahead: _Ahead) -> _Checked:
    row = view[need.name].get(UNTIL)
    return row and Lack(need, view.seconds_until(row.at), timed=True), [Lacks(need.name, UNTIL)]


def _group(need: Need, view: View, standing: Standing, ahead: _Ahead) -> _Checked:
    return Lack(need) if ahead else None, []


_CHECKS = {
    **dict.fromkeys(("key", "shared", "quota"), _units),
    "rate": _rate,
    "unpaused": _unpaused,
    "timer": _timer,
    "group": _group,
}


class Stop(NamedTuple):
    """Why a line goes no further. With no waiter, it is empty."""

    waiter: Waiter | None = None
    lack: Lack | None = None
    #: The waiter could go, but its message is for a broker that this process can't reach.
    is_foreign: bool = False

    @property
    def line(self) -> Name | None:
        """The one in which the waiter is held up."""
        return line_for(self.waiter, self.lack) if self.waiter and self.lack else None


@dataclass
class Plan:
    """The moves that take some lines as far as they can go. Each assumes the ones before it."""

    view: View
    reach: Callable[[Waiter], Reach]
    #: How many seconds before a rate's next start to wake a waiter.
    lead: float
    moves: list[Move] = field(default_factory=list)
    #: Each line that it has looked at. ``None`` if the view does not show enough to say.
    stops: dict[Name, Stop | None] = field(default_factory=dict)
    judged: list[Waiter] = field(default_factory=list)
    #: By group whose first it has woken: that tier. Less urgent waiters wait for the next of it.
    _urgent: dict[Name, int] = field(default_factory=dict)
    #: By waiter, since the last move. One may be first in several lines.
    _held_up: dict[str, Stop] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        """How many waiters of a line to read next. A rate may let several go in one round trip."""
        paced = (x for each in self.judged for x in each.needs if x.kind == "rate")
        due = max((self.lead / (x.seconds * x.cost or inf) for x in paced), default=0)
        return max(state.DEPTH, 2 * len(self.moves), min(int(due) + 2, _MOST_MOVES))

    @property
    def _changed_groups(self) -> dict[Name, None]:
        moved = (each for move in self.moves for each in (move.before, move.after) if each)
        return dict.fromkeys(line for waiter in moved for line in waiter.lines if is_group(line))

    @property
    def settling(self) -> list[Batch]:
        """Spares the sweep a look at each group that has moved. Each tenant may have one."""
        batches = []
        for line in self._changed_groups:
            stop = self.stops.get(line) or Stop()
            if stop.waiter and (other := stop.line) and other != line:
                is_there: list[Guard] = [First(line, stop.waiter.id), Has(other, stop.waiter.id)]
                batches.append(Batch(is_there, [changes.scheduled(line, changes.LONGEST_STAY)]))
            elif not self.view[line].rows:
                batches.append(changes.unscheduling(line))
        return batches

    @property
    def unsettled(self) -> list[Name]:
        """The lines to look at again. With all groups, each request at a busy rate would grow."""
        changed = self._changed_groups

        def is_settled(line: Name, stop: Stop | None) -> bool:
            is_known = self.view.is_fresh and stop and not (stop.lack and stop.lack.timed)
            return bool(is_known) and is_group(line) and line not in changed

        lines = (line for line, stop in self.stops.items() if not is_settled(line, stop))
        return sorted(lines, key=lambda line: line not in self._urgent)

    def advance(self, lines: Iterable[Name]) -> "Plan":
        pending = dict.fromkeys(lines)
        while pending:
            del pending[line := next(iter(pending))]
            made = len(self.moves)
            self.stops[line] = self._run(line)
            for _, before, after, *_ in self.moves[made:]:
                changed = {*(before.lines if before else ()), *(after.lines if after else ())}
                pending |= dict.fromkeys(sorted(changed - {line}))
        return self

    def review(self, waiter: Waiter) -> "Plan":
        """A new waiter may have taken itself for the first of its group, as another did too."""
        if all(need.kind != "group" for need in waiter.stages):
            return self
        lacks, _ = check(waiter, self.view, Standing(self.lead))
        is_behind = bool(lacks) and foremost(waiter, lacks).need.kind == "group"
        if is_behind and isinstance(move := self._placing(waiter, waiter, lacks), Move):
            self.moves.append(move)
            self.stops |= dict.fromkeys(waiter.lines)
        return self

    def _run(self, line: Name) -> Stop | None:
        seen, passed, first = self.view[line], 0, None
        while passed < len(seen.rows):
            row = seen.rows[passed]
            outcome = self._held_up.get(row.id) or self._judge(line, row)
            if outcome is None or (isinstance(outcome, Move) and len(self.moves) >= _MOST_MOVES):
                return None
            if isinstance(outcome, Move):
                self.moves.append(outcome)
                self.view.apply(outcome.batch.changes)
                self._held_up.clear()
                continue
            self._held_up[row.id] = outcome
            if not _leaves_room(outcome, line):
                return outcome
            first, passed = first or outcome, passed + 1
        return first or (Stop() if seen.is_read and not seen.has_more else None)

    def _judge(self, line: Name, row: Row) -> Move | Stop | None:
        view = self.view
        if not (stored := waiter_in(row)):
            return transitions.setting_aside(line, row)
        self.judged.append(stored := as_last_dated(stored, view))
        if stored.turn:
            return Stop(stored)
        if stored.listener and (sign := view[state.sign_of_life(stored.listener)]).is_read:
            if not sign.load:
                return transitions.removal(stored, Load(state.sign_of_life(stored.listener), 0, 0))
        elif is_superseded(stored, view):
            later = Load(state.latest_of(stored), stored.order + 1, _ANY)
            return (
                transitions.dismissal(stored, "superseded", later)
                if self.reach(stored)
                else Stop(stored)
            )
        waiter = limits.as_last_asked(stored, view)
        if faster := speeding_up(waiter, view):
            return Move(faster)
        lacks, guards = check(waiter, view, Standing(self.lead))
        return self._placing(stored, waiter, lacks) if lacks else self._waking(waiter, guards)

    def _placing(self, stored: Waiter, waiter: Waiter, lacks: list[Lack]) -> Move | Stop | None:
        if (lines := lines_for(waiter, lacks)) == waiter.lines:
            return Stop(waiter, foremost(waiter, lacks))
        leaves = not set(waiter.lines) <= set(lines)
        is_sure = all(self.view[read.name].is_read for read in state.reads_of_waiter(waiter))
        if leaves and not (is_sure and self.view.is_fresh):
            return None  # No guard can say that it lacks something, so a guess must cost no place.
        # Behind another of its group, it has no place yet among the groups that take turns.
        joined = UNSTAMPED if foremost(waiter, lacks).need.kind == "group" else stored.joined
        moved = stored.moved or leaves
        move = transitions.change(
            stored, changes.renewed(stored, lines=lines, joined=joined, moved=moved)
        )
        guards, done = move.batch
        return move._replace(batch=Batch([*guards, *self._so_far(stored, leaves)], done))

    def _so_far(self, waiter: Waiter, leaves: bool) -> list[Guard]:
        """That the moves were applied on which its own relies, since that has no other guard.

        To join a line, it only has to have come to the front of those that it stands in.
        """
        lines = set(waiter.lines)
        moved = (move.before for move in self.moves if move.before)
        ids = {each.id for each in moved if leaves or lines.intersection(each.lines)}
        last = {x.before.id: x for x in self.moves if x.before and x.before.id in ids}
        return [
            changes.is_unchanged(x.after) if x.after else changes.is_absent(x.before)
            for x in last.values()
            if x.before
        ]

    def _waking(self, waiter: Waiter, guards: list[Guard]) -> Move | Stop | None:
        if not (reach := self.reach(waiter)):
            return Stop(waiter, is_foreign=True)
        if any(x < waiter.tier and not self.stops.get(line) for line, x in self._urgent.items()):
            return None
        guards += self._succession(waiter)
        turn = transitions.turn_of(waiter)
        # An ordered call is woken again if its turn ends. Then any copy must be able to use it.
        handed = reach == "here" and not (waiter.is_ordered and waiter.misses)
        woken = waiter._replace(
            version=turn, turn=turn, handed=handed, lines=waiter.fixed_lines, reason=""
        )
        done = [*changes.restated(waiter, woken), *changes.turn_given(woken)]
        done.append(changes.due(woken, changes.turn_seconds(woken)))
        done = [changes.put_off(change) for change in done]
        done += [rates.booking(x, WAKE, waiter, self.view) for x in rates_of(waiter, self.view)]
        guards.append(changes.is_unchanged(waiter))
        guards += [Lacks(x.name, waiter.tag) for x in waiter.needs if x.is_lease and waiter.tag]
        if waiter.listener:
            guards.append(Load(state.sign_of_life(waiter.listener), 1, _ANY))
            done.append(Notify(waiter.id))
        elif waiter.order:
            guards.append(Load(state.latest_of(waiter), 0, waiter.order))
        return Move(Batch(guards, done), waiter, woken, sends=not waiter.listener)

    def _succession(self, waiter: Waiter) -> list[Guard]:
        """That the next of its group is known, and so joins the lines in the step that wakes it.

        Otherwise a less urgent waiter would be first there for a moment, and could be woken.
        """
        groups = [x.line for x in waiter.stages if x.kind == "group" and x.line in waiter.lines]
        behind = (row for need in waiter.needs for row in self.view[need.line].rows)
        if not groups or all(row.tier <= waiter.tier for row in behind):
            return []
        guards: list[Guard] = []
        for line in groups:
            self._urgent[line], self.stops[line] = waiter.tier, None
            after = next((row.id for row in self.view[line].rows if row.id != waiter.id), "")
            guards += [First(line, after, 1)] if after or not self.view[line].has_more else []
        return guards


def rates_of(waiter: Waiter, view: View) -> list[Need]:
    return [limits.in_force(need, view)[0] for need in waiter.needs if need.kind == "rate"]


def speeding_up(waiter: Waiter, view: View) -> Batch | None:
    faster = (rates.speeding_up(need, waiter, view) for need in rates_of(waiter, view))
    return next(filter(None, faster), None)


def _leaves_room(stop: Stop, line: Name) -> bool:
    """Whether a waiter behind this one may go. `check` decides if it does."""
    if not (stop.waiter and stop.lack) or stop.waiter.is_ordered:
        return False
    if line.facet.startswith("@peers"):
        return bool(stop.waiter.order)
    here = next((need for need in stop.waiter.needs if need.line == line), None)
    return bool(here and here.is_lease and here.limit > 1 and stop.lack.need != here)
