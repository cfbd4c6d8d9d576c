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

from collections.abc import Collection, Mapping
from math import inf
from typing import NamedTuple

from celery_dlock._admission import limits, quiet, rates, state
from celery_dlock._admission.state import START, WAKE, View
from celery_dlock._admission.waiter import Waiter, waiter_in
from celery_dlock._core.needs import PAUSE, PAUSED, UNLIMITED, UNTIL, Need, line_of
from celery_dlock.backends import Name
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import Batch, First, Guard, Has, Lacks, Load, Row

#: In place of a bound on a load.
ANY = 2**53 - 1
#: Seconds between two looks at a key that is held in an old record.
_OLD_HOLDER = 1.0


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


#: The waiters before it in a line, with ``None`` for any that were not read or can't be passed.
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


def is_urgent(waiter: Waiter, view: View) -> bool:
    """Whether a less urgent waiter stands in the line of one of its needs."""
    return any(row.tier > waiter.tier for need in waiter.needs for row in view[need.line].rows)


def had_room_already(name: Name, freed: int, view: View) -> bool:
    """Whether all waiters that were read of a long line would fit without the units just freed."""
    seen, load = view[line_of(name)], view[name].load + freed
    for row in seen.rows if seen.has_more else ():
        needs = limits.as_last_asked(waiter, view).needs if (waiter := waiter_in(row)) else ()
        need = next((x for x in needs if x.name == name and x.kind == "key"), None)
        if not need or (load := load + need.cost) > limits.in_force(need, view)[0].limit:
            return False
    return seen.has_more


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
        ahead.append(None if _outranks(row, waiter) else row)
    last = First(line, waiter.id if line in waiter.lines else "", len(ahead))
    return ([*ahead, None] if seen.has_more else ahead), [last]


def _outranks(row: Row, waiter: Waiter) -> bool:
    """Even with room for both, it goes first. The next of its group may need that room."""
    other = waiter_in(row) if row.tier < waiter.tier else None
    return bool(other and other.needs == waiter.needs and not other.not_before)


def _cost(row: Row | None, need: Need) -> int:
    """What a waiter that is ahead wants of the need. If that is not known, it is all."""
    other = waiter_in(row) if row else None
    theirs = (x.cost for x in (other.needs if other else ()) if x[:3] == need[:3])
    return next(theirs, ANY)


def _units(need: Need, view: View, standing: Standing, ahead: _Ahead) -> _Checked:
    """A key or a quota. The call may pass waiters for whom there is room too."""
    seen, mine = view[need.name], standing.taken_over.get(need.name)
    paused, unpaused = _unpaused(need, view, standing, ahead)
    if paused:
        return paused, []
    own = mine.weight if mine else 0
    load = seen.load - own if seen.is_read or not mine else seen.load
    least, most = (-ANY, 0) if need.kind == "shared" else (0, need.limit - need.cost)
    for row in ahead:
        if load > most:
            break
        cost = _cost(row, need)
        most -= 0 if need.kind == "shared" and cost < ANY else cost
    if not least <= load <= most:
        return _lack_of_units(need, view, is_first=not ahead), []
    guards: list[Guard] = [Load(need.name, max(least + own, -ANY), most + own)]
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


def rates_of(waiter: Waiter, view: View) -> list[Need]:
    return [limits.in_force(need, view)[0] for need in waiter.needs if need.kind == "rate"]


def speeding_up(waiter: Waiter, view: View) -> Batch | None:
    faster = (rates.speeding_up(need, waiter, view) for need in rates_of(waiter, view))
    return next(filter(None, faster), None)
