"""Carries out what the rules decide for some lines, and sends the messages of those they wake."""

from collections.abc import Iterable, Sequence
from functools import partial

from celery_dlock._admission import changes, rules, state, transitions
from celery_dlock._admission.couriers import BrokerUnavailable, Courier, FindCourier, Handover
from celery_dlock._admission.link import Link
from celery_dlock._admission.plan import Plan, Reach, Stop
from celery_dlock._admission.state import View
from celery_dlock._admission.terms import Taken
from celery_dlock._admission.transitions import Move
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.events import Event, logger
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import UNLIMITED, Need, line_of
from celery_dlock.backends import Name
from celery_dlock.backends._renewing import is_between_renewals
from celery_dlock.backends._step import Batch, Load, Put, Read, micros
from celery_dlock.errors import BackendUnavailable

#: A timer is set for a wait that ends this soon. For a longer one, a later sweep sets it.
TIMER_HORIZON = 5.0
#: A message that can't be published is tried again after this long.
ASIDE_RETRY = 15.0
#: After this many requests a timer takes over, so that a holder's release is soon done.
_ROUNDS = 4
#: How long a line is left to another process, which may have died.
_PATIENCE = 0.1
_ALIAS_INTERVAL = 5.0

Stops = dict[Name, Stop | None]


class Lines:
    def __init__(self, link: Link, find_courier: FindCourier) -> None:
        self.link, self._find_courier = link, find_courier

    def plan(self, view: View, lines: Iterable[Name]) -> Plan:
        return Plan(view, self.reach, self.link.lead).advance(lines)

    def advance(
        self, lines: Iterable[Name], view: View | None = None, rounds: int = _ROUNDS
    ) -> Stops:
        """Take the lines as far as they go, and then those that this changes."""
        view = View() if view is None else view
        stops: Stops = {}
        for _ in range(rounds):
            stops |= (plan := self.plan(view, lines)).stops
            if view.is_fresh and not plan.moves and None not in plan.stops.values():
                self._set_timers(plan)
                return stops
            stamps, view = self.carry_out(plan)
            stops |= dict.fromkeys(served := plan.left_to_others(stamps, view))
            if not (lines := [line for line in plan.unsettled if line not in served]):
                return stops
        self.advance_later(tuple(lines), 0, view)  # A fast rate has no time for another look.
        return stops | dict.fromkeys(lines)

    def try_to_advance(self, lines: Sequence[Name], view: View | None = None) -> None:
        """The thread that renews must not wait for a broker, and leaves this to the sweep."""
        try:
            if lines and not is_between_renewals():
                self.advance(lines, view)
        except (BackendUnavailable, BrokerUnavailable) as error:
            self.report(lines[0], error)

    def after_release(self, taken: Sequence[Taken], view: View) -> list[Name]:
        """The lines to advance. If one had room already, an earlier release is about to do that."""
        lines = []
        for name, _, weight in (each for each in taken if line_of(each.name) in view):
            if rules.had_room_already(name, weight, view):
                self.advance_later((line_of(name),), _PATIENCE)
            else:
                lines.append(line_of(name))
        return lines

    def reconsider(self, key: str) -> None:
        """Once a pause or an override has changed. What this process can't wake, the sweep does."""
        lines = [x.line for x in (Need(key), Need.rate(key), Need.quota(key), Need.unpaused(key))]
        waiting = [Batch([Load(line, 1, UNLIMITED)], [changes.scheduled(line)]) for line in lines]
        stamps, _ = self.link.ask(waiting)
        self.try_to_advance([line for line, stamp in zip(lines, stamps, strict=True) if stamp])

    def report(self, line: Name, error: Exception) -> None:
        reason = f"a hand-over is left to the sweep: {error}"
        self.link.env.events.emit(Event("backend_error", line.key, reason=reason))

    def advance_later(
        self, lines: tuple[Name, ...], seconds: float = 0.0, view: View | None = None
    ) -> None:
        pass_timer, env = self.link.known.pass_timer, self.link.env
        if lines and not (pass_timer and pass_timer(lines, seconds, view)):
            # A timer for an earlier waiter will find that served and stop, so it can't stand in.
            first = next((row.owner for row in view[lines[0]].rows), None) if view else None
            name = env.backend, lines, first
            env.set_timer(name, seconds, partial(self._on_timer, lines, view))

    def carry_out(
        self, plan: Plan, before: Sequence[Batch] = (), reads: Sequence[Read] = ()
    ) -> tuple[Sequence[int], View]:
        """One request: these batches, the plan's moves, and a new look at what it has looked at.

        If the broker is away, this raises only when there are no batches of the caller's.
        """
        depth = plan.depth
        wanted = [
            *reads,
            *(read for line in plan.stops for read in state.reads_of_line(line, depth)),
            *(read for each in plan.judged for read in state.reads_of_waiter(each, depth)),
        ]
        for index, move in enumerate(plan.moves, len(before) + 1):
            if move.sends and move.after:
                wanted.append(Read(state.messages_of(move.after), move.after.id, when=index))
                wanted += [Read(x.name, x.id, when=-index) for x in changes.own_leases(move.after)]
        asked, batches = self.link.clock.now(), [*before, *(move.batch for move in plan.moves)]
        stamps, view = self.link.ask(batches + plan.settling, list(dict.fromkeys(wanted)))
        stamps = stamps[: len(batches)]
        applied = [x for x in zip(plan.moves, stamps[len(before) :], strict=True) if x[1]]
        try:
            self._follow_up(applied, view, asked)
        except BrokerUnavailable as error:
            if not before:
                raise
            self.report(Name(next(iter(plan.stops), Name("")).key), error)
            plan.stops.clear()
        return stamps, view

    def move(self, moves: Sequence[Move]) -> Sequence[int]:
        """Apply moves that no plan has made, and leave the lines that they change to the sweep."""
        plan = Plan(View(), self.reach, 0, list(moves))
        return self.carry_out(plan)[0] if moves else ()

    def reach(self, waiter: Waiter) -> Reach:
        if waiter.listener:
            return "there"
        if not (courier := self.courier_of(waiter)):
            return ""
        return "here" if courier.starts_here(waiter) else "there"

    def courier_of(self, waiter: Waiter) -> Courier | None:
        if courier := self._find_courier(waiter.broker):
            return courier
        alias = self.link.known.aliases.get(digest(waiter.broker))
        return self._find_courier(alias) if alias else None

    def note_alias(self, alias: str, broker: str) -> None:
        """A waiter for the broker ``alias`` has come through the one called ``broker`` here."""
        if self.link.known.aliases.get(id := digest(alias)) != broker:
            self.link.ask([Batch((), [Put(state.ALIASES, id, "", ascii(broker)[1:-1], 0)])])
            self.link.known.aliases[id] = broker

    def announce(self, names: Iterable[str], seconds: float) -> None:
        puts = [Put(state.workers_of(name), "workers", "", "", micros(seconds)) for name in names]
        self.link.ask([Batch((), puts)])

    def introduce(self, waiter: Waiter) -> None:
        """For a waiter that its sender has parked, under a name of the broker that may be new.

        Workers learn that the name is their broker's when a waiter comes through it. So one is
        sent, unless one has been. It keeps its place.
        """
        if (waiter.broker, waiter.queue) in self.link.known.introduced:
            return
        workers, id = state.workers_of(waiter.broker), digest(waiter.broker)
        _, view = self.link.ask(reads=[Read(workers), Read(state.ALIASES, id)])
        if view[workers].load or view[state.ALIASES].rows:
            self.link.known.introduced.add((waiter.broker, waiter.queue))
        else:
            self.move([transitions.visit(waiter)])

    def read_aliases(self) -> None:
        known, now = self.link.known, self.link.clock.now()
        if now - known.aliases_read > _ALIAS_INTERVAL:
            _, view = self.link.ask(reads=[Read(state.ALIASES, count=UNLIMITED)])
            known.aliases |= {row.id: row.data for row in view[state.ALIASES].rows}
            known.aliases_read = now

    def _follow_up(self, applied: list[tuple[Move, int]], view: View, asked: float) -> None:
        """A waiter that is not sent, since this process dies, is sent by the sweep."""
        messages = {name: view.pop(name) for name in list(view) if name.facet == state.MESSAGES}
        sends = [(move, stamp) for move, stamp in applied if move.sends]
        for move, _ in applied:
            if move.problem:
                logger.error("%s", move.problem)
        for index, (move, stamp) in enumerate(sends):
            assert move.after
            waiter = move.after.stamped(stamp)
            row = messages.get(state.messages_of(waiter), state.Seen()).get(waiter.id)
            leases = (need for need in waiter.needs if need.is_lease)
            is_useless = len(sends) > 1 or any(
                view.is_served_by_others(x.name, x.weight) for x in leases
            )
            handover = Handover(stamp, asked, None if is_useless else view)
            try:
                if row and row.data == state.IN_THE_BROKER:
                    self.link.ask([transitions.removal(waiter).batch])
                    view.clear()
                    continue
                self._send(move, waiter, row.data if row else "", handover)
            except ValueError as error:
                self._set_aside(waiter, f"it can't be published ({error})", view)
            except BrokerUnavailable:
                self.link.ask(
                    [transitions.reversal(each, its).batch for each, its in sends[index:]]
                )
                raise

    def _send(self, move: Move, waiter: Waiter, message: str, handover: Handover) -> None:
        if not (courier := self.courier_of(waiter)):
            raise BrokerUnavailable(f"this process has no app for {waiter.broker}")
        # A worker has had it without the broker, and so it may have run.
        redelivered = bool(move.before and move.before.handed)
        given = handover if waiter.handed else None
        courier.wake(waiter, message.encode(), given, redelivered=redelivered)
        self.link.known.introduced.add((waiter.broker, waiter.queue))

    def _set_aside(self, waiter: Waiter, why: str, view: View) -> None:
        """An ordered call keeps its place, since those behind it must not pass it."""
        key = waiter.home.key
        if waiter.is_ordered and waiter.lines:
            later = view.now + micros(ASIDE_RETRY)
            move = transitions.return_to_line(waiter, waiter._replace(not_before=later))
            logger.error("Entry %s holds up the ordered key %r: %s", waiter.id, key, why)
        else:
            move = transitions.dismissal(waiter, waiter.reason or "due", again_in=ASIDE_RETRY)
            if not waiter.misses:
                logger.error("Entry %s on key %r is kept aside: %s", waiter.id, key, why)
        self.link.ask([move.batch])
        view.clear()

    def _set_timers(self, plan: Plan) -> None:
        for stop in plan.stops.values():
            line, lack = (stop.line, stop.lack) if stop else (None, None)
            if line and lack and lack.timed and lack.seconds <= TIMER_HORIZON:
                view = plan.view.copy() if lack.need.kind == "rate" else None
                self.advance_later((line,), lack.seconds + 0.001, view)

    def _on_timer(self, lines: tuple[Name, ...], view: View | None) -> None:
        try:
            self.try_to_advance(lines, view and view.as_of(self.link.clock.now()))
        except Exception:  # The timers of other lines must still run.
            logger.exception("Waking the line of key %r failed", lines[0].key)
