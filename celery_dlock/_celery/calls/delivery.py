"""Carries out what `decide` says about a message: asks the store, runs the body or ends it."""

import os
import sys
import time
from contextlib import suppress
from functools import partial

from celery import states
from celery.exceptions import Reject, TaskRevokedError

from celery_dlock._celery.broker.messages import ReceivedMessage
from celery_dlock._celery.calls import arrival
from celery_dlock._celery.calls.common import Body, Execution, within
from celery_dlock._celery.calls.waiting import Waiting
from celery_dlock._celery.locking import Locking
from celery_dlock._celery.results import NotStarted, SentAway
from celery_dlock._celery.types import TaskRequest
from celery_dlock._core import markers
from celery_dlock._core.decide import Said, decide
from celery_dlock._core.decisions import (
    Acquire,
    CheckHolders,
    Decision,
    Drop,
    Fail,
    Inspect,
    Run,
    Skip,
    Wait,
)
from celery_dlock._core.events import Outcome
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy
from celery_dlock._core.options import UNSET
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.scope import current_scope
from celery_dlock._runtime import runtime
from celery_dlock._waitlist.dispatch import waitlist_of
from celery_dlock._waitlist.spin import PATIENCE, Spin
from celery_dlock.backends import Name
from celery_dlock.errors import BackendUnavailable

#: A body that is shorter than this costs less to wait for than to park behind.
_BRIEF = 0.015


class Delivery(Execution):
    #: It has come to an end that no copy of it should repeat.
    _ending = False
    _tries = 0
    _lease: Lease
    _spin: Spin | None = None

    def __init__(self, locking: Locking, request: TaskRequest) -> None:
        self.received = ReceivedMessage.of(request.properties)
        header = Header.read(self.received.headers, request.id)
        super().__init__(locking, request, header, request.args, request.kwargs)
        self.call = arrival.as_delivered(self.call, request, self.received)
        if limit := arrival.time_limit(self.task, request):
            self.store = self.store.within(limit, runtime.helpers)

    def run(self, body: Body) -> object:
        self.call.options.check_policy(len(self.call.keys) > 1)
        try:
            while True:
                decision, busy = self._consult()
                if isinstance(decision, Run):
                    return self._run(body)
                if not isinstance(decision, Wait):
                    return self._end(decision, busy)
                self._wait(decision, busy)
                self._stop_spinning()
        finally:
            self._stop_spinning()

    def after_result(self, state: str | None) -> None:
        """Once Celery has stored the result, or has failed to."""
        scope, backend, locker = current_scope(), self.store.backend, self.store.locker
        for held in scope.held():
            # A signal cut the release short, unless the body has kept a `Lock` on this key.
            if held.owner.startswith(self.received.token) and not scope.has_lock_on(held):
                locker.close(held)
        if not (self._ending and isinstance(sys.exc_info()[1], Exception | None)):
            return
        marker, options = self.call.marker, self.call.options
        if state == states.FAILURE and arrival.leaves_failures_to_the_broker(self.task):
            locker.persist(partial(backend.release, marker, markers.ENDING), options.ttl)
        else:
            lifetime = arrival.marker_lifetime(self.task.app) + options.min_hold
            locker.persist(partial(backend.acquire, marker, markers.done(lifetime)), lifetime)

    def give_up(self) -> None:
        """Free what is kept for a call that will not run."""
        for condition in self.locking.conditions:
            condition.when_ended(self.call, self.store)
        self._pass_turn()

    @property
    def _waited(self) -> float:
        since = self.call.header.since
        return max(time.time() - since, 0) if since else 0.0

    def _consult(self) -> tuple[Decision, Busy]:
        """Ask the store until there is a decision that needs no further answer."""
        said: Said | Busy = Said.NOTHING_YET
        try:
            self._leave_the_line()
            while True:
                decision = self._decide(said)
                if (answer := self._ask(decision, said)) is None:
                    break
                said = answer
        except BackendUnavailable as error:
            decision = self._decide(said := self.report_outage(error))
        return decision, said if isinstance(said, Busy) else Busy(self.call.keys[0])

    def _decide(self, said: Said | Busy) -> Decision:
        decision = decide(self.call, said, self._waited)
        self.call = self.call.with_header(decision.header)
        return decision

    def _ask(self, decision: Decision, said: Said | Busy) -> Said | Busy | None:
        key, backend = self.call.keys[0], self.store.backend
        match decision, said:
            case Acquire(_, replacing, fair, final), _:
                return self._hold(self._acquire(replacing, fair), final)
            case Inspect(), _:
                holders = backend.inspect(Name(key))
                return Busy(key, holders, backend.inspect(self.call.marker), final=True)
            case CheckHolders(), Busy() as busy:
                return busy._replace(holders_run=self.store.locker.holders_run(busy), final=True)
            case Wait(park=True), Busy() as busy if self._is_worth_spinning(busy):
                return self._hold(self._start_spinning() or busy, final=True)
        return None

    def _leave_the_line(self) -> None:
        """Remove a woken message's entry, in case the process that woke it is slow or dead."""
        key, header, line = self.call.keys[0], self.call.header, self.store.line
        if header.entry and self.store.can_park:
            line.remove(key, header.entry)
            coalesces = self.call.options.policy.coalesces and header.reason == "turn"
            if coalesces and line.is_superseded(key, Waiting(self).info()):
                header = header._replace(reason="superseded")
        # Workers keep revocations in memory, so one that started later may not know of this one.
        unheard = header.entry and header.since < runtime.started
        if unheard and self.locking.results.state(header.id) == states.REVOKED:
            header = header._replace(reason="revoked")
        self.call = self.call.with_header(header)

    def _acquire(self, replacing: str = "", fair: bool = False) -> Lease | Busy:
        self._tries += 1
        call = self.call
        return self.store.locker.acquire(
            call.keys,
            call.claim(f"{self.received.token}.{self._tries}", replacing, fair),
            call.caller,
            max_hold=call.options.max_hold,
            marker=call.marker.facet,
            waited=self._waited,
        )

    def _hold(self, got: Lease | Busy, final: bool) -> Said | Busy:
        if isinstance(got, Busy):
            return got._replace(final=final)
        try:
            for condition in self.locking.conditions:
                condition.before_starting(self.call, self.store)
        except BackendUnavailable:
            self.store.locker.release(got)
            raise
        self._lease = got
        return Said.ACQUIRED

    def _is_worth_spinning(self, busy: Busy) -> bool:
        call, header = self.call, self.call.header
        return (
            not (self._spin or call.options.policy.coalesces or header.rank or header.warned)
            and min(self.locking.runs, default=0) < _BRIEF
            and self.store.can_park
            and not (header.copied or any(map(call.has_my_id, busy.holders)))
            and Waiting(self).can_spare(PATIENCE)
        )

    def _start_spinning(self) -> Lease | Busy | None:
        store, header = self.store, self.call.header
        self.call = self.call.with_header(header._replace(since=header.since or time.time()))
        self._spin = Spin(store.line, waitlist_of(store.backend), store.clock, self.call.keys[0])
        try:
            return self._spin.run(Waiting(self).info(), self._acquire)
        finally:
            self.call = self.call.with_header(self.call.header._replace(rank=self._spin.rank))

    def _stop_spinning(self) -> None:
        if self._spin:
            self._spin.leave()

    def _run(self, body: Body) -> object:
        finished, began = False, self.store.clock.now()
        try:
            self._stop_spinning()
            if self.locking.tracks_started and not self.request.ignore_result:
                started = {"pid": os.getpid(), "hostname": self.request.hostname}
                self.task.update_state(state=states.STARTED, meta=started)
            result = within(self._lease, body)
            finished = True
            return result
        except Exception as error:
            finished = not isinstance(error, Reject)
            raise
        finally:
            self.locking.runs.append(self.store.clock.now() - began)
            always = self.call.may_have_copies or self.call.options.min_hold > 0
            mark_ending = self._mark_ending if finished else None
            self.store.locker.release(self._lease, mark_ending, always=always)

    def _wait(self, wait: Wait, busy: Busy) -> None:
        """Raises once the message is on its way. Returns if it has to stay in this worker."""
        if not busy.outage:
            self._pass_turn()
        if outcome := Waiting(self).begin(wait, busy):
            self.report(outcome, busy, self._waited)
            raise NotStarted(str(busy)) if wait.quietly else SentAway(str(busy))

    def _end(self, decision: Decision, busy: Busy) -> object:
        results, skip_result = self.locking.results, self.call.options.skip_result
        match decision:
            case Drop():
                self._pass_turn()
                reason = "another delivery of this message has finished"
                self.report("dropped", busy, self._waited, reason)
                raise NotStarted("a copy of a message that has finished")
            case Fail(_, outcome):
                raise self._refuse(outcome, busy)
            case Skip(_, reason):
                skipped = self._refuse("skipped", busy, reason)
                if skip_result is not UNSET:
                    return skip_result
                raise results.store_skipped(self.request, skipped)
        self._refuse("skipped", busy, "it was revoked while it waited")
        raise results.store_skipped(self.request, TaskRevokedError("revoked"))

    def _refuse(self, outcome: Outcome, busy: Busy, reason: str = "") -> Exception:
        if self.call.may_have_copies:
            self.store.locker.persist(self._mark_ending, self.call.options.ttl)
        self.give_up()
        return self.refusal(outcome, busy, self._waited, reason)

    def _mark_ending(self) -> None:
        self._ending = True
        self.store.backend.acquire(self.call.marker, markers.ending(self.call.options.ttl))

    def _pass_turn(self) -> None:
        if (header := self.call.header).turn:
            # Once only, or a steady stream of calls would supersede each other and none would run.
            superseded = header.reason == "superseded"
            with suppress(BackendUnavailable):  # Then the turn expires.
                key = self.call.keys[0]
                self.store.line.pass_turn(key, header.turn, "last_call" if superseded else "turn")
