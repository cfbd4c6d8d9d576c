"""Carries out what `decide` says about a message: asks the store, runs the body or ends it."""

import os
import sys
import time
from contextlib import suppress
from functools import partial

from celery import states
from celery.exceptions import Reject, Retry, TaskRevokedError

from celery_dlock._admission import migration
from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.describing import claim_for, waiter_for
from celery_dlock._admission.gate import Beginning
from celery_dlock._admission.terms import Ended, Marker
from celery_dlock._admission.waiter import ORDINARY
from celery_dlock._base.values import LONGEST
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import ReceivedMessage
from celery_dlock._celery.calls import arrival, restoring, sending
from celery_dlock._celery.calls.collecting import Collection
from celery_dlock._celery.calls.common import Execution
from celery_dlock._celery.calls.waiting import Waiting
from celery_dlock._celery.internals.subscriptions import allow_nested_unsubscribing
from celery_dlock._celery.locking import Locking
from celery_dlock._celery.results import Dropped, NotStarted, SentAway
from celery_dlock._celery.types import TaskRequest
from celery_dlock._conditions.base import Body, Cancelled, SharedResult
from celery_dlock._core import markers
from celery_dlock._core.decide import Said, decide
from celery_dlock._core.decisions import (
    Acquire,
    CheckHolders,
    Decision,
    Drop,
    Fail,
    FindResult,
    Inspect,
    Run,
    Share,
    Skip,
    Wait,
)
from celery_dlock._core.events import Outcome
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy
from celery_dlock._core.needs import Need
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.scope import current_scope
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Claim
from celery_dlock.errors import BackendUnavailable


def _is_exit(error: BaseException | None) -> bool:
    """Whether the process or the greenlet is being ended. greenlet may not be installed."""
    is_kill = type(error).__name__ == "GreenletExit"
    return is_kill or isinstance(error, SystemExit | KeyboardInterrupt)


class Delivery(Execution):
    #: It has come to an end that no copy of it should repeat, and no marker says so for good yet.
    _ending = False
    #: The broker is to deliver it again, and then it runs again.
    _requeued = False
    #: Its retry is on its way. The key keeps that from ending before RETRY is stored.
    _retried = False
    _gave_up = False
    #: For its done marker, if it ends in an error.
    _outcome = ""
    _tries = 0
    _lease: Lease | None = None
    _result: SharedResult | None = None
    _collection: Collection | None = None

    def __init__(self, locking: Locking, request: TaskRequest) -> None:
        self.received, self._pid = ReceivedMessage.of(request.properties), os.getpid()
        #: A solo worker may still run calls while it handles the `SystemExit` of its shutdown.
        self._outer_error = sys.exc_info()[1]
        header = Header.read(self.received.headers, request.id)
        super().__init__(locking, request, header, request.args, request.kwargs)
        self.call = arrival.as_delivered(self.call, request, self.received)
        self._place = arrival.place_of(header, self.received) if self.store.can_park else Place()
        if (waiter := self._place.waiter) and not header.order:  # An earlier release has parked it.
            self.call = self.call.with_header(self.call.header._replace(order=waiter.order))
        is_direct = self.received.handover is not None  # Then no broker would deliver it again.
        self._place.outlasts_start = self.task.acks_late and (is_direct or self.call.is_ordered)
        if limit := arrival.time_limit(self.task, request):
            self.store = self.store.within(limit, runtime.helpers)

    def run(self, body: Body, args: Args, kwargs: Kwargs) -> object:
        try:
            allow_nested_unsubscribing(self.task)
            self.find_needs(args, kwargs)
            while True:
                decision, busy = self._consult()
                if isinstance(decision, Run):
                    return self._run(body)
                if not isinstance(decision, Wait):
                    return self._end(decision, busy)
                self._wait(decision, busy)
        except Cancelled as cancelled:
            return self.end_as_skipped(self.refusal("cancelled", cancelled.busy, 0))
        except Exception as error:
            if self._lease is None and not (self._gave_up or isinstance(error, NotStarted)):
                self._give_up()  # It fails before its body, for example in `lock_needs`.
            raise

    def after_result(self, state: str | None) -> None:
        """Once Celery has stored the result, or has failed to."""
        if self._pid != os.getpid():
            return
        error = None if sys.exc_info()[1] is self._outer_error else sys.exc_info()[1]
        is_exiting = _is_exit(error)  # Then the main process knows whether the call will run again.
        if self._lease and self._retried and not (self.call.is_ordered or is_exiting):
            self._release(self._lease, finished=True)
        marker = self._last_marker(state) if isinstance(error, Exception | None) else None
        is_over = bool(self._lease) and not (self._requeued or is_exiting)
        is_refused = self._gave_up and self._place.outlasts_start and not is_exiting
        place = self._place if is_over or is_refused else Place(view=self._place.view)
        if self._lease and self.call.is_ordered and not is_exiting:
            self.store.locker.end(self._lease, place, marker)
        elif marker or place.waiter:
            self._leave(place, marker, frees_turn=is_refused)
        if is_over:
            self.done()
        elif self._requeued and self.received.source.returns:
            with suppress(BackendUnavailable):
                self.store.gate.leave_to_the_broker(self._place)
        self._release_the_rest(wake=not is_exiting)
        if self._lease and not is_exiting:
            self.after_running()

    def discard(self, *, may_be_running: bool = False) -> None:
        """In place of `run`, for a message that Celery or a workflow has ended."""
        self._place.outlasts_start = False
        self._give_up(frees_turn=not may_be_running)

    def leave_the_line(self, *, may_be_running: bool, had_leases: bool = False) -> None:
        """It has failed for good, and must not be sent again.

        Without ``acks_late``, no copy that is on its way may repeat a body that has started.
        """
        is_done = had_leases and self.call.may_have_copies and not self.task.acks_late
        marker = self._done_marker() if is_done else None
        self._leave(self._place, marker, frees_turn=not may_be_running)

    def report_start(self) -> None:
        """For a child whose body has kept the GIL from its start, and so could not."""
        if self._place.waiter and not self.task.acks_late:
            self.store.gate.begin([Beginning(Place(self._place.waiter), (), Claim("", 0))])

    def done(self) -> None:
        for condition in self.locking.conditions:
            condition.when_done(self.call, self.store)

    def _give_up(self, marker: Marker | None = None, *, frees_turn: bool = True) -> None:
        """Free what is kept for a call that will not run."""
        self._gave_up = True
        arrival.note_broker(self.task.app, self.store, self._place)
        if self.request.get(sending.RESERVED_AGAIN) == self.call.keys:  # Its retry has it now.
            self.call = self.call.with_header(self.call.header._replace(reserved=False))
        for condition in self.locking.conditions:
            condition.when_refused(self.call, self.store)
        self.done()
        # If no broker would deliver it again, the store keeps it until its result is stored.
        place = Place() if self._place.outlasts_start else self._place
        if marker or place.waiter:
            self._leave(place, marker, frees_turn=frees_turn)

    def _leave(self, place: Place, marker: Marker | None, *, frees_turn: bool) -> None:
        gate = self.store.locker.gate
        leave = partial(gate.leave, place, marker, in_any_state=True, frees_turn=frees_turn)
        self.store.locker.persist(leave, self.locking.results.marker_lifetime)

    @property
    def _waited(self) -> float:
        since = self.call.header.since
        return max(time.time() - since, 0) if since else 0.0

    def _consult(self) -> tuple[Decision, Busy]:
        """Ask the store until there is a decision that needs no further answer."""
        said: Said | Busy = Said.NOTHING_YET
        if (waiter := self._place.waiter) and waiter.misses and self._has_failed_unheard():
            return Drop(self.call.header), Busy(Need(self.call.key))
        try:
            self._notice_revocation()
            self.arrive()
            while True:
                decision = self._decide(said)
                if (answer := self._ask(decision, said)) is None:
                    break
                said = answer
        except BackendUnavailable as error:
            decision = self._decide(said := self.report_outage(error))
        return decision, said if isinstance(said, Busy) else Busy(Need(self.call.key))

    def _notice_revocation(self) -> None:
        """Workers keep revocations in memory, so one that started later may not know of it."""
        header = self.call.header
        unheard = header.entry and header.since < runtime.started
        if unheard and self.locking.results.is_revoked(header.id):
            self.call = self.call.with_header(header._replace(reason="revoked"))

    def _has_failed_unheard(self) -> bool:
        """Its child died before the store had heard of its start, and its worker lost the store.

        For a retry, that failure may be the earlier attempt's.
        """
        if self.task.acks_late or self.call.continues:
            return False
        return self.locking.results.has_lost_its_child(self.call.header.id, self.call.header.sent)

    def _decide(self, said: Said | Busy) -> Decision:
        decision = decide(self.call, said, self._waited)
        self.call = self.call.with_header(decision.header)
        return decision

    def _ask(self, decision: Decision, said: Said | Busy) -> Said | Busy | None:
        match decision, said:
            case Acquire(_, replacing, final), _:
                busy = self._acquire(replacing)
                return busy._replace(final=final) if busy else Said.ACQUIRED
            case Inspect(), _:
                return self.store.locker.gate.look(self._request())._replace(final=True)
            case CheckHolders(), Busy() as busy:
                return busy._replace(holders_run=self.store.locker.holders_run(busy), final=True)
            case FindResult(), Busy() as busy:
                return self._find_result(busy._replace(no_result=True, final=True))
        return None

    def _request(self, replacing: str = "") -> Request:
        call, options, header = self.call, self.call.options, self.call.header
        priority = 0 if call.is_ordered else self.request.properties.get("priority")
        waiter = waiter_for(
            call, tier=ORDINARY + runtime_of(self.task.app).publisher.tier(priority)
        )
        owner = f"{self.received.token}.{self._tries}"
        claim = claim_for(call, owner, replacing, worker=self.request.hostname)
        if not self.store.can_park or self.received.source.broadcast:
            # A call that can't be parked would never get past a line that is never empty.
            return Request(
                waiter, claim, self._place, call.marker, waiter.needs, memory=call.memory
            )
        is_new = call.is_replaceable and not header.rank
        debounce = (options.debounce, min(options.debounce_max, LONGEST)) if is_new else (0.0, 0.0)
        return Request(waiter, claim, self._place, call.marker, call.passes, debounce, call.memory)

    def _find_result(self, busy: Busy) -> Said | Busy:
        """It holds no key that would keep a copy of its message out, so its marker has to."""
        if not (result := self.find_result(busy)):
            return busy
        if self.call.may_have_copies:
            if found := markers.claim_ending(self.store.backend, self.call.marker, self._ttl):
                return busy._replace(markers=found)
            self._ending = True
        self._result = result
        return Said.RESULT_FOUND

    def _acquire(self, replacing: str) -> Busy | None:
        self._tries += 1
        call, entered = self.call, current_scope().of_workflows()
        # Entering a key is no request, so it would not find the done marker.
        if entered and call.may_have_copies and (found := self.store.backend.inspect(call.marker)):
            return Busy(Need(call.key), markers=found)
        if call.header.turn and not call.header.waiter and self._tries == 1:
            migration.end_turn(self.store.backend, (*call.own, *call.needs), call.header.turn)
        # First, since it may take longer than a lease lasts, and would delay a booked start.
        self._collection = self._collect()
        got = self.acquire(self._request(replacing), entered, self._waited)
        if isinstance(got, Busy):
            return got
        self._lease = Lease(got, call.own)
        return None

    def _admit(self) -> Busy | None:
        busy = super()._admit()
        if not busy and (not self._collection or self._collection.was_behind):
            self._collection = self._collect()
        return busy

    def _collect(self) -> Collection | None:
        waiter = self._place.waiter
        return Collection(self, waiter) if waiter and self.call.options.collect else None

    def _run(self, body: Body) -> object:
        assert self._lease
        finished = False
        try:
            if waiter := self._place.waiter:
                self.call = self.call.with_header(self.call.header._replace(rank=waiter.rank))
            arrival.note_broker(self.task.app, self.store, self._place)
            if self.locking.tracks_started and not self.request.ignore_result:
                started = {"pid": os.getpid(), "hostname": self.request.hostname}
                self.task.update_state(state=states.STARTED, meta=started)
            run = self._collection.run if self._collection else self.run_body
            result = run(self._lease, body)
            finished = True
            return result
        except Exception as error:
            finished = not isinstance(error, Reject)
            self._requeued = arrival.is_requeued(self.task, error)
            self._retried = isinstance(error, Retry)
            self._outcome = restoring.outcome_of(self, error)
            raise
        finally:
            if self.call.is_ordered:  # It keeps its key until its result is stored.
                self._ending = finished
            elif not self._retried:
                self._release(self._lease, finished)

    def _release(self, lease: Lease, finished: bool) -> None:
        call, place = self.call, self._place
        always = call.may_have_copies or call.options.min_hold > 0
        always = always or bool(call.memory and self.task.acks_late)
        marker = self._first_marker()._replace(if_contested="" if always else call.tag)
        if place.outlasts_start:
            place = Place(view=place.view)
        ended = self.store.locker.end(lease, place, marker if finished else None)
        place.waiter = None
        # A release that has failed is repeated, and may then find that a copy has met this call.
        has_marked = not isinstance(ended, Ended) or ended.has_marked
        self._ending = finished and has_marked and self.task.acks_late

    def _wait(self, wait: Wait, busy: Busy) -> None:
        """Raises once the message is on its way. Returns if it has to stay in this worker."""
        if not busy.outage:
            arrival.note_broker(self.task.app, self.store, self._place)
        outcome, place = Waiting(self, self._request()).begin(wait, busy), self._place
        is_mine = place.waiter and (place.has_turn or not wait.quietly)
        # An ordered call that went to the broker keeps its place in line.
        if is_mine and outcome != "parked" and not (busy.outage or self.call.is_ordered):
            with suppress(BackendUnavailable):
                self.store.locker.gate.leave(place)
        if outcome:
            self.report(outcome, busy, self._waited)
            raise NotStarted(str(busy)) if wait.quietly else SentAway(str(busy))

    def _end(self, decision: Decision, busy: Busy) -> object:
        match decision:
            case Drop():
                restoring.restore_state(self, busy)
                self.done()
                if self._place.waiter:
                    self._leave(self._place, None, frees_turn=True)
                reason = "another delivery of this message has finished"
                self.report("dropped", busy, self._waited, reason)
                raise Dropped(reason)
            case Share():
                assert self._result
                self._give_up()
                return self.share(self._result, busy, self._waited)
            case Fail(_, outcome):
                raise self._refuse(outcome, busy)
            case Skip(_, reason):
                return self.end_as_skipped(self._refuse("skipped", busy, reason))
        self._refuse("skipped", busy, "it was revoked while it waited")
        raise self.locking.results.store_skipped(self.request, TaskRevokedError("revoked"))

    def _refuse(self, outcome: Outcome, busy: Busy, reason: str = "") -> Exception:
        """If it has waited, it comes again unless its state gets stored, whatever ``acks_late``."""
        copied, place, self._outcome = self.call.may_have_copies, self._place, outcome
        place.outlasts_start |= bool(copied and place.waiter) and not self.task.acks_late
        self._ending = copied and (self.task.acks_late or place.outlasts_start)
        self._give_up(self._first_marker() if copied else None)
        return self.refusal(outcome, busy, self._waited, reason)

    @property
    def _ttl(self) -> float:
        return self.call.options.ttl

    def _first_marker(self) -> Marker:
        """Before the result is stored. If the call can come again, it is to if that fails."""
        if self.task.acks_late or self._place.outlasts_start:
            return Marker(self.call.marker, markers.ending(self._ttl))
        return self._done_marker()

    def _last_marker(self, state: str | None) -> Marker | None:
        """After that. A failure that the broker may bring back leaves none."""
        if not self._ending:
            return None
        if state == states.FAILURE and arrival.leaves_failures_to_the_broker(self.task):
            return Marker(self.call.marker, markers.withdrawn())
        return self._done_marker()

    def _done_marker(self) -> Marker:
        """The longer a call has waited, the further apart its copies may be."""
        more = self.call.options.min_hold + min(self._waited, LONGEST)
        lifetime = self.locking.results.marker_lifetime + more
        return Marker(self.call.marker, markers.done(lifetime, self._outcome))

    def _release_the_rest(self, *, wake: bool) -> None:
        """Any keys whose release a signal has cut short."""
        scope = current_scope()
        for held in scope.held():
            if self.received.token not in held.owner or scope.has_lock_on(held):
                continue
            if wake:
                self.store.locker.close(held)
            else:
                self.store.renewer.release_later(held, held.ttl)
