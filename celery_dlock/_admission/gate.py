"""Asks a store that takes steps. Each thing that happens to a call is one request.

These hold whichever process dies, and whenever:

1. **Only leases exclude.** A turn is a lease like any other.
2. **No wake-up is lost.** The step that frees something also reads its line, and has the sweep look
   at that line.
3. **No message is lost.** It stays in the store until its body has started. If no worker answers,
   it is sent again, and its done marker keeps it from running twice.
"""

from collections.abc import Sequence
from typing import NamedTuple

from celery_dlock._admission import arrival, changes, migration, pacing, parking, state, transitions
from celery_dlock._admission.arrival import Attempt, Place, Request
from celery_dlock._admission.asking import ask_twice
from celery_dlock._admission.lines import Lines
from celery_dlock._admission.plan import unattended_groups
from celery_dlock._admission.rules import Lack
from celery_dlock._admission.state import View
from celery_dlock._admission.terms import Ended, Granted, Marker, Taken
from celery_dlock._admission.waiter import Waiter, waiter_in
from celery_dlock._core.holders import Busy, info_of
from celery_dlock._core.needs import CALLS, UNLIMITED, Need, line_of
from celery_dlock.backends import Claim, Name, Tenure
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import (
    Alone,
    Batch,
    Delete,
    Has,
    Lacks,
    Put,
    Read,
    Row,
    Step,
    micros,
)
from celery_dlock.errors import BackendUnavailable

LONGEST_LINE = 50_000
#: A try fails only if another step has come between it and the look that it relies on.
_TRIES = 8
#: For how long after it was asked for a turn serves as a lease. See `Gate.await_handovers`.
_HANDOVER = 0.1
_RELEASED, _ENDED = View(), Ended((True,))


class Beginning(NamedTuple):
    """A call that has waited, and whose body has started."""

    place: Place
    #: Its leases, if they are still stored as its turn.
    needs: Sequence[Need]
    claim: Claim


class Gate:
    def __init__(self, lines: Lines) -> None:
        self.lines, self._link, self._clock = lines, lines.link, lines.link.clock

    def acquire(self, request: Request) -> Granted | Busy:
        """All of the call's needs, or none. It may sleep for a moment, until a rate's start."""
        place = request.place
        if place.handover and not request.memory and (granted := self._take_handover(request)):
            return granted
        if request.waiter.id or not request.passes:
            migration.ensure(self._link)
        if request.is_plain and (got := self._acquire_alone(request)):
            return got
        view = View()
        if request.claim.replacing and place.view:
            view = place.view
        for _ in range(_TRIES):
            attempt = Attempt(request, view, self._link.lead)
            if (busy := attempt.refusal) and view.is_fresh:
                return busy
            started, batches = self._clock.now(), [] if busy else attempt.batches()
            until, reads = started + request.claim.ttl, attempt.reads(len(batches))
            stamps, view = ask_twice(self._clock, until, self._link.ask, batches, reads)
            if fence := (stamps[-1] if stamps else 0) or _own_fence(request, view):
                place.waiter, place.view = attempt.started, view or None
                fences = dict.fromkeys((x.name for x in request.waiter.needs), fence)
                busy = pacing.await_start(
                    self._link, attempt, view, is_booked=bool(stamps and stamps[-1])
                )
                return busy or Granted(fences, started)
            place.look_up(request.waiter, view)
        return Busy(request.waiter.needs[0])

    def look(self, request: Request) -> Busy:
        """For a call that will not run. It says who has the call's first key."""
        attempt = Attempt(request, View(), 0)
        _, view = self._link.ask(reads=attempt.reads(0))
        request.place.look_up(request.waiter, view)
        refusal = Attempt(request, view, 0).refusal
        if refusal and any(each.tag == request.waiter.tag for each in refusal.holders):
            return refusal
        busy = arrival.busy_for(Lack(request.waiter.needs[0]), view)
        # A lease with its tag can only be its own turn, which is no duplicate delivery.
        holders = [each._replace(tag="") for each in busy.holders]
        return busy._replace(holders=holders, markers=refusal.markers if refusal else ())

    def park(
        self,
        request: Request,
        message: str,
        due_in: float,
        *,
        always: bool = False,
        once: Put | None = None,
    ) -> bool:
        """Returns false if the line is full. A call that has had a place always gets back in.

        The row ``once`` is stored with it. If that is there already, this returns false too.
        """
        migration.ensure(self._link)
        place, room = request.place, UNLIMITED if always else LONGEST_LINE
        for _ in range(_TRIES):
            before, view = place.waiter, (place.view or View()).as_of(self._clock.now())
            if before and not place.has_turn and parking.turn_lasts(before, view):
                return True  # The store has the call, and another copy of its message has its turn.
            waiter, batches = parking.batches_for(
                request, view, self._link.lead, message, due_in, room
            )
            if once:
                guards, done = batches.pop()
                batches.append(Batch([*guards, Lacks(once.name, once.id)], [*done, once]))
            lines = parking.lines_to_advance(before, waiter, view)
            view.apply(change for batch in batches for change in batch.changes)
            plan = self.lines.plan(
                view, lines if waiter.is_ordered or waiter.order or before else ()
            )
            plan.moves[:0] = parking.moves_if_late(request, waiter, view)
            plan.moves += parking.moves_if_first(waiter, view, self._link.lead)
            reads = state.reads_of_waiter(waiter) + place.read(waiter)
            stamps, view = self.lines.carry_out(plan, batches, reads)
            if stamp := stamps[len(batches) - 1]:
                place.waiter, place.view, place.turn = waiter.stamped(stamp), None, ""
                lines = [*plan.stops, *parking.lines_to_advance(before, waiter, view)]
                self._settle(place.waiter, lines, view)
                return True
            place.look_up(waiter, view)
            if request.marker and not waiter.misses:  # A copy of its message may have started.
                request = request._replace(waiter=request.waiter._replace(misses=1))
            elif not (before or place.waiter):
                return False
        raise self._link.backend.unavailable(f"others kept changing key {waiter.home.key!r}")

    def begin(self, beginnings: Sequence[Beginning]) -> None:
        """From now on, each of these calls does not come again if its worker dies."""
        batches, reads = [], []
        for place, needs, claim in beginnings:
            for need in needs:
                mine = Has(need.name, leases.id_of(claim.owner), claim.owner)
                batches.append(Batch([mine], changes.leases_put([need], claim)))
            if waiter := place.waiter:
                running = [Delete(state.backlog_of(waiter), waiter.id)]
                done = running if place.outlasts_start else changes.removed(waiter)
                batches.append(Batch([changes.is_unchanged(waiter)], done))
                is_guessing = place.view and len(beginnings) == 1  # At who is next.
                reads += state.reads_of_waiter(waiter) if is_guessing else []
        _, view = self._link.ask(batches, list(dict.fromkeys(reads)))
        for place, _, _ in beginnings:
            place.view = view or place.view
            if not place.outlasts_start:
                place.waiter = None

    def release(
        self,
        taken: Sequence[Taken],
        place: Place | None = None,
        marker: Marker | None = None,
        *,
        keep_hold: bool = True,
        wakes: bool = True,
        also: Sequence[Batch] = (),
    ) -> Ended:
        """End leases, and with them what ``place`` has of the call. The next waiters are woken."""
        seen = place.view if place else None
        is_plain = len(taken) == 1 and keep_hold and not (also or seen or (place and place.waiter))
        if is_plain and (seen := self._release_alone(taken[0], marker)) is _RELEASED:
            return _ENDED
        batches, reads, held_at = list(also), list[Read](), []
        if seen and not is_plain and any(seen.is_served_by_others(x.name, x.weight) for x in taken):
            seen = None
        guess = seen.as_of(self._clock.now()) if wakes and seen else None
        lines = [line_of(each.name) for each in taken if each.name.facet != CALLS]
        for name, owner, _ in taken:
            held_at.append(len(batches))
            batches += changes.lease_ended(name, owner, keep_hold=keep_hold)
            if wakes and guess is None and line_of(name) in lines:
                reads += state.reads_of_line(line_of(name), when=len(batches))
        if waiter := place and place.waiter:
            batches.append(Batch([changes.is_unchanged(waiter)], changes.removed(waiter)))
        batches += _marking(marker) if marker else []
        if guess is None:
            stamps, view = self._link.ask(batches, reads)
            lines = self.lines.after_release(taken, view)
        else:
            if place:
                place.view = None
            _foresee(guess, taken, batches)
            # Groups first, or the next of this call's group could lose its turn to another's.
            plan = self.lines.plan(guess, [*unattended_groups(guess), *lines])
            stamps, view = self.lines.carry_out(plan, batches)
            lines = list(plan.stops)
        self.lines.try_to_advance(lines, view)
        return Ended([bool(stamps[x]) for x in held_at], bool(marker and stamps[len(batches) - 1]))

    def leave(
        self,
        place: Place,
        marker: Marker | None = None,
        *,
        in_any_state: bool = False,
        frees_turn: bool = True,
    ) -> None:
        """Remove what the store has of a call that has ended, or waits elsewhere now.

        Unless it is ``in_any_state``, an entry that has changed meanwhile stays.
        """
        batches = _marking(marker) if marker else []
        for _ in range(_TRIES):
            if not (waiter := place.waiter):
                break
            if not (frees_turn and place.has_turn):
                waiter = waiter._replace(turn="")
            lines = [*waiter.lines, *changes.lines_freed_by(waiter)]
            reads = place.read(waiter) + [x for line in lines for x in state.reads_of_line(line)]
            removal, batches = [*batches, transitions.removal(waiter).batch], []
            stamps, view = self._link.ask(removal, list(dict.fromkeys(reads)))
            place.look_up(waiter, view)
            if stamps[-1]:
                self.lines.try_to_advance(lines, view)
            elif not in_any_state:
                break
        if batches:
            self._link.ask(batches)

    def leave_to_the_broker(self, place: Place) -> None:
        """The call is never sent again from here. It keeps its place until its turn ends."""
        if waiter := place.waiter:
            put = Put(state.messages_of(waiter), waiter.id, "", state.IN_THE_BROKER, 0)
            self._link.ask([Batch([changes.is_unchanged(waiter)], [put])])

    def dismiss_peers(self, line: Name) -> None:
        """Send each of them to a worker, with no turn."""
        while True:
            _, view = self._link.ask(reads=[Read(line, count=100)])
            peers = [x for x in map(waiter_in, view[line].rows) if x and self.lines.reach(x)]
            if not any(self.lines.move([transitions.dismissal(x, "due") for x in peers])):
                return
            self.lines.try_to_advance([line for peer in peers for line in peer.lines])

    def await_handovers(self, key: str) -> None:
        """Returns once no call can start on a turn at this key that it has now, without asking."""
        holders = self._link.backend.inspect(Name(key))
        if any(info_of(each).get("handed") for each in holders):
            self._clock.sleep(_HANDOVER)

    def now(self) -> int:
        """The store's time, in microseconds."""
        return self._link.now()

    def message_of(self, waiter: Waiter) -> bytes:
        _, view = self._link.ask(reads=[Read(name := state.messages_of(waiter), waiter.id)])
        return row.data.encode() if (row := view[name].get(waiter.id)) else b""

    def leases_of(self, own: Sequence[Name], tag: str, token: str) -> list[Taken]:
        """The running leases of one delivery, for a process that has not acquired them."""

        def found(names: Sequence[Name]) -> dict[Name, Tenure]:
            reply = self._link.backend.apply(Step(reads=[Read(name, tag) for name in names]))
            rows = zip(names, (each.rows if each else () for each in reply.found), strict=True)
            tenures = ((name, x) for name, some in rows for x in leases.tenures(some, reply.now))
            return {name: tenure for name, tenure in tenures if token in tenure.owner}

        mine = found(own)
        more = [Name(*name) for each in mine.values() for name in info_of(each).get("leases", ())]
        mine |= found(more) if more else {}
        return [Taken(name, tenure.owner) for name, tenure in mine.items()]

    def runs(self, key: str, tenure: Tenure) -> bool:
        """A lease is acquired with all of its call's others, so the call does run."""
        return True

    def _acquire_alone(self, request: Request) -> Granted | Busy | None:
        """``None`` if only a full attempt can tell."""
        (need,), claim, started = request.waiter.needs, request.claim, self._clock.now()
        name, owner = need.name, claim.owner
        others = (line_of(name), request.marker) if request.marker else (line_of(name),)
        alone = Alone(name, claim.tag or owner, owner, others, claim.info, micros(claim.ttl))
        got = ask_twice(self._clock, started + claim.ttl, self._link.ask_alone, alone)
        if isinstance(got, int) or (fence := _own_fence(request, got)):
            request.place.view = None
            return Granted({name: got if isinstance(got, int) else fence}, started)
        request.place.view = got
        has_duplicate = claim.tag and got[name].get(claim.tag)
        return None if has_duplicate else Attempt(request, got, 0).refusal

    def _release_alone(self, lease: Taken, marker: Marker | None) -> View | None:
        name, owner, _ = lease
        if marker and not marker.if_contested:
            return None
        others = (line_of(name), arrival.contested(name)) if marker else (line_of(name),)
        got = self._link.ask_alone(Alone(name, leases.id_of(owner), owner, others))
        return _RELEASED if isinstance(got, int) else got

    def _settle(self, parked: Waiter, lines: list[Name], view: View) -> None:
        if (review := self.lines.plan(view, ()).review(parked)).moves:
            try:
                lines, (_, view) = [*lines, *review.stops], self.lines.carry_out(review)
            except BackendUnavailable:  # It is parked all the same.
                return
        self.lines.try_to_advance(lines, view)

    def _take_handover(self, request: Request) -> Granted | None:
        place, waiter, claim = request.place, request.waiter, request.claim
        handover, place.handover, stored = place.handover, None, place.waiter
        if not (handover and stored and stored.turn == place.turn and not claim.hold):
            return None
        is_the_same = (stored.needs, stored.tag, stored.ttl) == (
            waiter.needs,
            waiter.tag,
            claim.ttl,
        )
        is_plain = all(need.is_lease for need in waiter.needs) and not stored.misses
        patience = min(_HANDOVER, claim.ttl / 4)
        if not (is_the_same and is_plain and self._clock.now() - handover.asked < patience):
            return None
        place.view = handover.view
        fences = dict.fromkeys((need.name for need in waiter.needs), handover.fence)
        return Granted(fences, handover.asked, stored.turn)


def _own_fence(request: Request, view: View) -> int:
    """Where the reply to an earlier try was lost."""
    owner = request.claim.owner
    rows = (view[need.name].get(leases.id_of(owner)) for need in request.waiter.needs)
    return next((row.stamp for row in rows if row and row.owner == owner), 0)


def _foresee(view: View, taken: Sequence[Taken], batches: Sequence[Batch]) -> None:
    for name, owner, weight in taken:
        if view[name].is_read:
            view[name].note(Row(leases.id_of(owner), owner, "", weight, 0, 0, 0, 0))
    view.apply(change for batch in batches for change in batch.changes)


def _marking(marker: Marker) -> list[Batch]:
    name, done = arrival.contested(marker.name), changes.marked(marker.name, marker.claim)
    if not marker.if_contested:
        return [Batch((), done)]
    return [Batch([Has(name, marker.if_contested)], [*done, Delete(name, marker.if_contested)])]
