"""Applies the rules to the waiters at the front of some lines. Nothing here asks the store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

from celery_dlock._admission import changes, limits, rates, rules, state, transitions
from celery_dlock._admission.rules import ANY, Lack, Standing
from celery_dlock._admission.state import WAKE, View
from celery_dlock._admission.transitions import Move
from celery_dlock._admission.waiter import UNSTAMPED, Waiter, waiter_in
from celery_dlock._core.needs import Need, is_group
from celery_dlock.backends import Name
from celery_dlock.backends._step import Batch, First, Guard, Has, Lacks, Load, Notify, Row

_MOST_MOVES = 32

#: How this process can reach a waiter: it starts it itself, it can tell it, or it can't.
Reach = Literal["here", "there", ""]


class Stop(NamedTuple):
    """Why a line goes no further. With no waiter, it is empty."""

    waiter: Waiter | None = None
    lack: Lack | None = None
    #: The waiter could go, but its message is for a broker that this process can't reach.
    is_foreign: bool = False

    @property
    def line(self) -> Name | None:
        """The one in which the waiter is held up."""
        return rules.line_for(self.waiter, self.lack) if self.waiter and self.lack else None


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
    #: The lines that it was given. Its moves lead it to the others.
    _given: set[Name] = field(default_factory=set)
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
    def _changed(self) -> dict[Name, None]:
        return dict.fromkeys(line for move in self.moves for line in move.lines)

    @property
    def settling(self) -> list[Batch]:
        """Spares the sweep a look at lines that have moved. Each tenant may have its own."""
        batches = []
        for line in self._changed:
            stop = self.stops.get(line) or Stop()
            if is_group(line) and stop.waiter and (other := stop.line) and other != line:
                is_there: list[Guard] = [First(line, stop.waiter.id), Has(other, stop.waiter.id)]
                batches.append(Batch(is_there, [changes.scheduled(line, changes.LONGEST_STAY)]))
            elif not self.view[line].rows:
                batches.append(changes.unscheduling(line))
        return batches

    @property
    def unsettled(self) -> list[Name]:
        """The lines to look at again. With all, each request would be larger than the last."""
        woken = (move.after for move in self.moves if move.after and move.after.turn)
        touched = {*self._changed, *(need.line for waiter in woken for need in waiter.needs)}

        def is_settled(line: Name, stop: Stop | None) -> bool:
            if not (self.view.is_fresh and stop) or line in touched:
                return False
            if stop.lack and stop.lack.timed:
                return False
            if is_group(line) or not stop.waiter:
                return True
            # What a waiter lacks in another line may be due to a move that will fail.
            is_held_up_here = stop.lack and stop.lack.need.line == line
            return bool(is_held_up_here) and self.view[line].is_first(stop.waiter.id)

        lines = (line for line, stop in self.stops.items() if not is_settled(line, stop))
        return sorted(lines, key=lambda line: line not in self._urgent)

    def advance(self, lines: Iterable[Name]) -> "Plan":
        self._given.update(pending := dict.fromkeys(lines))
        while pending:
            del pending[line := next(iter(pending))]
            made = len(self.moves)
            self.stops[line] = self._run(line)
            for move in self.moves[made:]:
                self.stops |= {x: None for x in move.lines if x not in self.stops}
                pending |= dict.fromkeys(sorted(_fronts_changed_by(move, self.view) - {line}))
        return self

    def left_to_others(self, stamps: Sequence[int], view: View) -> list[Name]:
        """After its request: the lines whose front it has not changed, and need not look at again.

        Of two processes that wake the same waiter, the winner has seen the line last, and goes on.
        If the loser did too, each holder that releases would slow down all the others.
        """
        won, lost = set[Name](), set[Name]()
        for move, stamp in zip(self.moves, stamps, strict=True):
            if stamp:
                won |= _fronts_changed_by(move, view)
            elif move.sends and (waiter := move.before):
                is_gone = not any(view[line].get(waiter.id) for line in waiter.lines)
                lost.update(waiter.lines if is_gone else ())
        return [x for x in self._changed if x not in won and (x in lost or x not in self._given)]

    def review(self, waiter: Waiter) -> "Plan":
        """A new waiter may have taken itself for the first of its group, as another did too."""
        if all(need.kind != "group" for need in waiter.stages):
            return self
        lacks, _ = rules.check(waiter, self.view, Standing(self.lead))
        is_behind = bool(lacks) and rules.foremost(waiter, lacks).need.kind == "group"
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
                if _fills(outcome, line, self.view):
                    return None  # The key is idle until this is sent, so the rest can wait.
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
        self.judged.append(stored := rules.as_last_dated(stored, view))
        if stored.turn:
            return Stop(stored)
        if stored.listener and (sign := view[state.sign_of_life(stored.listener)]).is_read:
            if not sign.load:
                return transitions.removal(stored, Load(state.sign_of_life(stored.listener), 0, 0))
        elif rules.is_superseded(stored, view):
            later = Load(state.latest_of(stored), stored.order + 1, ANY)
            return (
                transitions.dismissal(stored, "superseded", later)
                if self.reach(stored)
                else Stop(stored)
            )
        waiter = limits.as_last_asked(stored, view)
        if faster := rules.speeding_up(waiter, view):
            return Move(faster)
        lacks, guards = rules.check(waiter, view, Standing(self.lead))
        if not lacks and self._is_successor(waiter):  # Its place holds, even if its turn fails.
            lacks = [Lack(next(x for x in waiter.stages if x.kind != "group"))]
        return self._placing(stored, waiter, lacks) if lacks else self._waking(waiter, guards)

    def _is_successor(self, waiter: Waiter) -> bool:
        """It is the next of an urgent group, and has yet to join the line of any need."""
        lines = waiter.need_lines
        return all(map(is_group, lines)) and any(line in self._urgent for line in lines)

    def _placing(self, stored: Waiter, waiter: Waiter, lacks: list[Lack]) -> Move | Stop | None:
        if (lines := rules.lines_for(waiter, lacks)) == waiter.lines:
            return Stop(waiter, rules.foremost(waiter, lacks))
        leaves = not set(waiter.lines) <= set(lines)
        need, guards = rules.foremost(waiter, lacks).need, self._so_far(stored, leaves)
        if leaves:
            if (proof := self._proof_of_lack(waiter, need)) is None:
                return None
            guards += proof
        # Behind another of its group, it has no place yet among the groups that take turns.
        joined = UNSTAMPED if need.kind == "group" else stored.joined
        placed = changes.renewed(stored, lines=lines, joined=joined, moved=stored.moved or leaves)
        return transitions.change(stored, placed, *guards)

    def _proof_of_lack(self, waiter: Waiter, need: Need) -> list[Guard] | None:
        """For a waiter that is to leave a line. A guess must cost it no place."""
        view = self.view
        if not all(view[read.name].is_read for read in state.reads_of_waiter(waiter)):
            return None
        ahead = view[need.line].before(waiter.place_at(need))
        still_ahead: list[Guard] = [Has(need.line, row.id) for row in ahead[-1:]]
        if view.is_fresh:  # All before it in its group may have been woken meanwhile.
            return still_ahead if need.kind == "group" else []
        # Only a waiter ahead, where just one fits, can prove a lack.
        is_single = need.kind == "key" and limits.in_force(need, view)[0].limit == 1
        return still_ahead if is_single and ahead else None

    def _so_far(self, waiter: Waiter, leaves: bool) -> list[Guard]:
        """That the moves were applied on which its own relies, since that has no other guard.

        To join a line, it only has to have come to the front of those that it stands in. For groups
        a guard can say so, whoever has woken those before it.
        """
        if not leaves and all(map(is_group, waiter.lines)):
            firsts = (x for x in waiter.lines if self.view[x].is_first(waiter.id))
            return [First(line, waiter.id) for line in firsts]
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
        tagged = changes.own_leases(waiter)
        if held := next((x for x in tagged if self.view[x.name].get(x.id)), None):
            # A copy of its message has that lease. A worker can wait for it outside the line.
            may_leave = not (waiter.listener or waiter.is_ordered)
            return transitions.dismissal(waiter, "due", held) if may_leave else Stop(waiter)
        awaited = (x for x in self._urgent if not (x in waiter.lines or self.stops.get(x)))
        if any(self._urgent[line] < waiter.tier for line in awaited):
            return None
        if (succession := self._succession(waiter)) is None:
            return None
        guards += [*succession, *self._joined_behind(waiter)]
        turn = transitions.turn_of(waiter)
        # An ordered call is woken again if its turn ends. Then any copy must be able to use it.
        handed = reach == "here" and not (waiter.is_ordered and waiter.misses)
        woken = waiter._replace(
            version=turn, turn=turn, handed=handed, lines=waiter.fixed_lines, reason=""
        )
        done = [*changes.restated(waiter, woken), *changes.turn_given(woken)]
        done.append(changes.due(woken, changes.turn_seconds(woken)))
        done = [*map(changes.put_off, done), *changes.debounce_ended(waiter, self.view.now)]
        done += [
            rates.booking(x, WAKE, waiter, self.view) for x in rules.rates_of(waiter, self.view)
        ]
        guards.append(changes.is_unchanged(waiter))
        guards += [Lacks(x.name, x.id) for x in tagged]
        if waiter.listener:
            guards.append(Load(state.sign_of_life(waiter.listener), 1, ANY))
            done.append(Notify(waiter.id))
        elif waiter.order:
            guards.append(Load(state.latest_of(waiter), 0, waiter.order))
        return Move(Batch(guards, done), waiter, woken, sends=not waiter.listener)

    def _joined_behind(self, waiter: Waiter) -> list[Guard]:
        """That those whom a guess has put in its lines are there, or they could lose their turn."""
        moved = {x.after.id: x.after for x in self.moves if x.after and not self.view.is_fresh}
        lines = [line for line in waiter.lines if not is_group(line)]
        return [Has(line, x.id) for x in moved.values() for line in lines if line in x.lines]

    def _succession(self, waiter: Waiter) -> list[Guard] | None:
        """That the next of its group is known, and so joins the lines in the step that wakes it.

        Otherwise a less urgent waiter would be first there for a moment, and could be woken.
        """
        groups = [x.line for x in waiter.stages if x.kind == "group" and x.line in waiter.lines]
        are_read = all(self.view[line].is_read for line in groups)
        if not (are_read or rules.is_urgent(waiter, self.view)):
            return []  # A call that may be about to come is worth a guard, but not a request.
        guards: list[Guard] = []
        for line in groups:
            self._urgent[line], self.stops[line] = waiter.tier, None
            if after := next((row for row in self.view[line].rows if row.id != waiter.id), None):
                guards += [First(line, after.id, 1), Has(line, after.id, after.owner)]
            elif self.view[line].has_more:
                return None
            else:
                guards.append(First(line, "", 1))
        return guards


def unattended_groups(view: View) -> list[Name]:
    """Those whose first waiter has yet to join the line of its next need.

    The process that woke the one before it does that in a second request, which may be late.
    """

    def waits_last_in(line: Name) -> bool:
        first = waiter_in(view[line].rows[0])
        return bool(first and first.need_lines[-1:] == [line])

    return [line for line in view if is_group(line) and view[line].rows and waits_last_in(line)]


def _fronts_changed_by(move: Move, view: View) -> set[Name]:
    """All of its lines, but for those that its waiter joins behind the rows that were read."""
    before, after = (set(x.lines if x else ()) for x in (move.before, move.after))
    return before | {
        x for x in after if move.after and (view[x].get(move.after.id) or not view[x].has_more)
    }


def _fills(move: Move, line: Name, view: View) -> bool:
    taken = move.after.needs if move.after and move.after.turn else ()
    need = next((x for x in taken if x.line == line and x.kind == "key"), None)
    return bool(need and view[need.name].load >= limits.in_force(need, view)[0].limit)


def _leaves_room(stop: Stop, line: Name) -> bool:
    """Whether a waiter behind this one may go. `rules.check` decides if it does."""
    if not (stop.waiter and stop.lack) or stop.waiter.is_ordered:
        return False
    if line.facet.startswith("@peers"):
        return bool(stop.waiter.order)
    here = next((need for need in stop.waiter.needs if need.line == line), None)
    return bool(here and here.is_lease and here.limit > 1 and stop.lack.need != here)
