"""A call asks to start, or to wait. Nothing here asks the store."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from celery_dlock._admission import changes, latest, limits, rates, rules, state
from celery_dlock._admission.couriers import Handover
from celery_dlock._admission.rules import Lack, Standing
from celery_dlock._admission.state import START, View
from celery_dlock._admission.waiter import OTHERS, Waiter, waiter_in
from celery_dlock._core.holders import Busy, Caller, pause_among
from celery_dlock._core.needs import CALLS, PAUSE, Need
from celery_dlock.backends import Claim, Name, Tenure
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import (
    Batch,
    Change,
    Delete,
    Guard,
    Has,
    Lacks,
    Load,
    Put,
    Read,
    Row,
    Spend,
    micros,
)

#: For how long a running call can learn that it has a duplicate.
_REMEMBERED = 7200.0
#: A quota is counted in this many parts of its period.
_GRAINS = 100


@dataclass(slots=True)
class Place:
    """What the store has of one call, as far as this process knows. The gate keeps it current."""

    waiter: Waiter | None = None
    #: The owner of the turn that its message has brought.
    turn: str = ""
    handover: Handover | None = None
    view: View | None = None
    #: The waiter stays in the store while its body runs, so that it runs again if its worker dies.
    outlasts_start: bool = False

    @property
    def has_turn(self) -> bool:
        """Any copy of a message may use a turn, unless one has been handed it."""
        waiter = self.waiter
        return bool(waiter and waiter.turn and (waiter.turn == self.turn or not waiter.handed))

    def look_up(self, asking: Waiter, view: View) -> None:
        known = self.waiter or asking
        row = view[state.roster_of(known)].get(known.id)
        found = waiter_in(row) if row else None
        self.waiter = found if found and found.task_id == asking.task_id else None
        self.view = view

    def read(self, asking: Waiter, when: int = 0) -> list[Read]:
        known = self.waiter or asking
        return [Read(state.roster_of(known), known.id, when=when)] if known.id else []


class Request(NamedTuple):
    #: The call, as it would wait for all of its needs.
    waiter: Waiter
    #: The terms of its leases.
    claim: Claim
    place: Place
    #: It does not start if this record has a done marker.
    marker: Name | None = None
    #: The needs in whose lines it does not wait.
    passes: Collection[Need] = ()
    #: A new call waits this long for a later one, and at most this long after the first of them.
    debounce: tuple[float, float] = (0.0, 0.0)
    #: It does not start if this record remembers a run.
    memory: Name | None = None

    @property
    def vetoes(self) -> list[Name]:
        """The records in which any row keeps it from starting."""
        return [name for name in (self.marker, self.memory) if name]

    @property
    def is_plain(self) -> bool:
        """It is new, and needs one key for itself and nothing else."""
        waiter, (need, *more) = self.waiter, self.waiter.needs
        if more or self.place.waiter or self.claim.hold or self.claim.replacing or self.memory:
            return False
        has_more_rules = need.declared or need.stays or waiter.order or waiter.tenant
        return need.is_exclusive and not has_more_rules


class Attempt:
    """One try to start, on what the view shows."""

    def __init__(self, request: Request, view: View, lead: float) -> None:
        self._request, self._view, self._stored = request, view, request.place.waiter
        self._has_turn = request.place.has_turn
        self.waiter = waiter = placed(request, view)
        self.rates = rules.rates_of(waiter, view)
        self._standing = standing = self._standing_of(lead)
        self.lacks, self._guards = rules.check(waiter, view, standing)
        if waiter.is_ordered and not self._stored:  # Its entry brings it back if its worker dies.
            self.lacks.append(Lack(waiter.needs[0]))
        #: Several rates are all booked for the time at which the last of them allows a start.
        self.delay = max((self._wait_for(x) for x in self.rates), default=0) * (len(self.rates) > 1)

    @property
    def refusal(self) -> Busy | None:
        request, view = self._request, self._view
        markers = leases.tenures(view[request.marker].rows, view.now) if request.marker else ()
        if request.memory and (runs := leases.tenures(view[request.memory].rows, view.now)):
            return Busy(self.waiter.needs[0], runs, markers)
        is_superseded = not self._has_turn and rules.is_superseded(self.waiter, view)
        lacks = [Lack(need) for need in self._leases if self._meets_duplicate(need)] or self.lacks
        if not (lacks or markers or is_superseded):
            return None
        lack = _most_telling(lacks) if lacks else Lack(self.waiter.needs[0])
        busy, turn = busy_for(lack, view), self._turn_rows().get(lack.need.name)
        # Its own turn has its tag, and would be taken for a duplicate delivery.
        holders = [each for each in busy.holders if not (turn and each.owner == turn.owner)]
        return busy._replace(holders=holders, markers=markers, is_superseded=is_superseded)

    def batches(self) -> list[Batch]:
        """If the last of them is applied, the call has its needs."""
        batches, tag = [], self.waiter.tag
        if tag and not self._has_turn:  # A delivery that has this lease is to leave a done marker.
            note = Put(contested(self.waiter.home), tag, "", "", micros(_REMEMBERED))
            batches.append(Batch([Has(self.waiter.home, tag)], [note]))
        if self.rates and (faster := rules.speeding_up(self.waiter, self._view)):
            batches.append(faster)
        return [*batches, Batch(self._all_guards(), self._changes())]

    def reads(self, batches: int) -> list[Read]:
        """A call that finds all free needs none of them."""
        request, waiter = self._request, self.waiter
        when = 0 if self._stored or self.rates else -batches
        reads = state.reads_of_waiter(waiter, when=when) + request.place.read(waiter, when)
        ids = {leases.id_of(request.claim.owner), *(x.id for x in self._turn_rows().values())}
        reads += [Read(need.name, id, when=when) for need in waiter.needs for id in sorted(ids)]
        reads += [Read(name, count=state.DEPTH, when=when) for name in request.vetoes]
        return list(dict.fromkeys(reads))

    @property
    def _leases(self) -> list[Need]:
        return [need for need in self.waiter.needs if need.is_lease]

    def _wait_for(self, rate: Need) -> float:
        return rates.wait_for(rate, self._view, self._standing.rate_rows)

    def _standing_of(self, lead: float) -> Standing:
        request, stored, view = self._request, self._stored, self._view
        taken_over = self._turn_rows()
        taken_over = {k: x for k, x in taken_over.items() if _may_have(view[k], x)}
        if replaced := request.claim.replacing:
            for need in self._leases:
                taken_over.update(
                    (need.name, x) for x in view[need.name].rows if x.owner == replaced
                )
        passes = {need.line for need in request.passes}
        passes |= {need.line for need in self.waiter.needs if need.name in taken_over}
        if stored and self._has_turn:
            passes |= {need.line for need in stored.stages if not need.has_turns}
        if self._has_turn or passes >= {x.line for x in self.waiter.needs if x.facet != CALLS}:
            passes |= {need.line for need in self.waiter.stages if need.kind == "group"}
        if len(self.rates) > 1 and not view.is_fresh:
            lead = 0.0
        if self._has_turn and all(need.line in passes for need in self.rates):
            return Standing(lead * rates.FURTHEST, taken_over, passes, (START,))
        return Standing(lead, taken_over, passes)

    def _turn_rows(self) -> dict[Name, Row]:
        if not ((stored := self._stored) and self._has_turn):
            return {}
        row = Row(leases.id_of(stored.turn), stored.turn, "", 0, 0, 0, 0, 0)
        return {x.name: row._replace(weight=x.weight) for x in stored.needs if x.has_turns}

    def _meets_duplicate(self, need: Need) -> bool:
        row = self._view[need.name].get(self.waiter.tag)
        mine = self._standing.taken_over.get(need.name)
        return bool(row and not (mine and mine.owner == row.owner))

    def _all_guards(self) -> list[Guard]:
        request, waiter, guards = self._request, self.waiter, self._guards
        for need in self._leases if waiter.tag else ():
            mine = self._standing.taken_over.get(need.name)
            if mine and mine.id == waiter.tag:
                guards.append(Has(need.name, mine.id, mine.owner))
            else:
                guards.append(Lacks(need.name, waiter.tag))
        guards += [Load(name, 0, 0) for name in request.vetoes]
        if self._stored:
            guards.append(changes.is_unchanged(self._stored))
        if waiter.order and not self._has_turn:
            guards.append(Load(state.latest_of(waiter), 0, waiter.order))
        if inherits_deadline(request, waiter, self._view):
            guards.append(Load(state.last_run_of(waiter), 0, waiter.first - 1))
        return guards

    def _changes(self) -> list[Change]:
        waiter, view, standing = self.waiter, self._view, self._standing
        ended = {**self._turn_rows(), **standing.taken_over}
        done: list[Change] = [Delete(name, row.id, row.owner) for name, row in ended.items()]
        done += changes.leases_put(self._leases, self._request.claim)
        for need in self.rates:
            done += [rates.booking(need, id, waiter, view, self.delay) for id in standing.rate_rows]
        for need in (need for need in waiter.needs if need.kind == "quota"):
            lasts = micros(need.seconds + (standing.lead if self.rates else 0))
            done.append(Spend(need.name, need.cost, lasts, max(micros(need.seconds) // _GRAINS, 1)))
        if waiter.order and not self._has_turn:
            done += [as_latest(waiter), *changes.debounce_ended(waiter, view.now)]
        return done + self._leaving_the_line() if self._stored else done

    def _leaving_the_line(self) -> list[Change]:
        stored, waiter, done = self._stored, self.waiter, list[Change]()
        assert stored
        if stored.needs != waiter.needs:  # The waiters behind it are to follow its new numbers.
            done += asking(waiter) + [changes.scheduled(x.line) for x in stored.stages]
        if stored.listener:
            return done + changes.removed(stored)
        if (started := self.started) and started is not stored:
            done += [*changes.restated(stored, started), changes.due(started, started.ttl)]
        return done

    @property
    def started(self) -> Waiter | None:
        """What the store has of the call once it has its needs."""
        if not (stored := self._stored) or stored.listener:
            return None
        if stored.turn:
            return stored
        return stored._replace(version=self._request.claim.owner, lines=stored.fixed_lines)


def placed(request: Request, view: View) -> Waiter:
    """The call, with the place that it has had, or that it inherits from a peer."""
    waiter, stored = rules.as_last_dated(request.waiter, view), request.place.waiter
    if stored:
        kept = ("id", "listener", "rank", "joined", "lines", "moved", "first")
        waiter = waiter._replace(**{name: getattr(stored, name) for name in kept})
        if stored.tenant == OTHERS and not waiter.tenant:
            waiter = waiter._replace(tenant=OTHERS)
        return waiter if stored.turn else waiter._replace(not_before=stored.not_before)
    if not waiter.order:
        return waiter
    # Otherwise a steady stream of newer calls would keep them all at the back for ever.
    peers = [waiter._replace(first=view.now)]
    peers += filter(None, map(waiter_in, view[waiter.peer_line].rows))
    rank, joined = min(x.rank for x in peers), min(x.joined for x in peers)
    ran, (quiet, most) = view[state.last_run_of(waiter)].load, request.debounce
    first = min(x.first if x.first > ran else view.now for x in peers)
    not_before = min(view.now + micros(quiet), first + micros(most)) if quiet else 0
    return waiter._replace(rank=rank, joined=joined, first=first, not_before=not_before)


def inherits_deadline(request: Request, waiter: Waiter, view: View) -> bool:
    """Its debounce counts from an earlier call. That is right only until one of them is let go."""
    return bool(request.debounce[0]) and not request.place.waiter and waiter.first < view.now


def contested(home: Name) -> Name:
    """Has a row for each running call that a second delivery has met."""
    return Name(home.key, "contested")


def busy_for(lack: Lack, view: View) -> Busy:
    need, reason = lack.need, ""
    holders = leases.tenures(view[need.name if need.is_lease else Name(need.key)].rows, view.now)
    is_paused = lack.closed and lack.timed
    if is_paused and not pause_among(holders):
        holders.append(Tenure(PAUSE, "", "", view.now / 1e6, lack.seconds, True, False))
    if not (need.is_lease or is_paused):
        holders = leases.tenures(view[need.name].rows, view.now) if need.kind == "timer" else []
    if lack.closed and not is_paused:
        reason = f"the limit of {need.key!r} is too low for it"
    return Busy(need, holders, reason=reason, seconds=lack.seconds, timed=lack.timed)


def _most_telling(lacks: Sequence[Lack]) -> Lack:
    """A call's policy is about its own keys. A group's first waiter lacks what the rest do."""
    real = (lack for lack in lacks if lack.need.kind != "group")
    return next(real, None) or Lack(Need(lacks[0].need.key, declared=True))


def _may_have(seen: state.Seen, row: Row) -> bool:
    return not seen.is_read or bool((found := seen.get(row.id)) and found.owner == row.owner)


def as_latest(waiter: Waiter) -> Put:
    caller = Caller(waiter.task_name, waiter.task_id)
    return latest.naming(state.latest_of(waiter), caller, waiter.order, waiter.id)


def asking(waiter: Waiter, *, all_of_them: bool = True) -> list[Change]:
    """A new call with the usual limit of 1 has nothing to tell the waiters ahead of it."""
    needs = [need for need in waiter.needs if waiter.task_name and limits.has_number(need)]
    return [limits.asking(waiter, x) for x in needs if all_of_them or x.declared or x.limit != 1]
