"""Carries out what `decide` says about a message: asks the store, runs the body or ends it."""

import os
import sys
import time
from contextlib import suppress

from celery import states
from celery.exceptions import Reject, TaskRevokedError

from celery_dlock._celery.broker.messages import ReceivedMessage
from celery_dlock._celery.calls import arrival, holdings, marking, sending, turn
from celery_dlock._celery.calls.common import Execution
from celery_dlock._celery.calls.waiting import Waiting
from celery_dlock._celery.locking import Locking
from celery_dlock._celery.results import Dropped, NotStarted, SentAway
from celery_dlock._celery.types import TaskRequest
from celery_dlock._conditions.base import Body, SharedResult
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
from celery_dlock._core.options import UNSET
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.scope import current_scope
from celery_dlock._runtime import runtime
from celery_dlock.backends import Name
from celery_dlock.errors import BackendUnavailable


def _is_exit(error: BaseException | None) -> bool:
    """Whether the process or the greenlet is being ended. greenlet may not be installed."""
    is_kill = type(error).__name__ == "GreenletExit"
    return is_kill or isinstance(error, SystemExit | KeyboardInterrupt)


class Delivery(Execution):
    #: It has come to an end that no copy of it should repeat.
    _ending = False
    #: The broker is to deliver it again, and then it runs again.
    _requeued = False
    _gave_up = False
    _tries = 0
    _lease: Lease | None = None
    _result: SharedResult | None = None

    def __init__(self, locking: Locking, request: TaskRequest) -> None:
        #: Keys that a failed attempt has left free. Their lines are woken once this call has its
        #: own place again, or younger calls would pass it.
        self._freed: set[Name] = set()
        self.received, self._pid = ReceivedMessage.of(request.properties), os.getpid()
        header = Header.read(self.received.headers, request.id)
        super().__init__(locking, request, header, request.args, request.kwargs)
        self.call = arrival.as_delivered(self.call, request, self.received)
        if limit := arrival.time_limit(self.task, request):
            self.store = self.store.within(limit, runtime.helpers)

    def run(self, body: Body, args: Args, kwargs: Kwargs) -> object:
        try:
            self.find_needs(args, kwargs)
            while True:
                decision, busy = self._consult()
                if isinstance(decision, Run):
                    return self._run(body)
                if not isinstance(decision, Wait):
                    return self._end(decision, busy)
                self._wait(decision, busy)
        except Exception as error:
            if self._lease is None and not (self._gave_up or isinstance(error, NotStarted)):
                self._give_up()  # It fails before its body, for example in `lock_needs`.
            raise

    def after_result(self, state: str | None) -> None:
        """Once Celery has stored the result, or has failed to."""
        if self._pid != os.getpid():
            return
        error = sys.exc_info()[1]
        if self._ending and isinstance(error, Exception | None):
            marking.set_done(self, state)
        is_exiting = _is_exit(error)  # Then the main process knows whether the call will run again.
        if self._lease and not (self._requeued or is_exiting):
            self.done()
        self._release_the_rest(wake=not is_exiting)
        if self._lease and not is_exiting:
            self.after_running()

    def discard(self) -> None:
        """In place of `run`, for a message that Celery or a workflow has ended."""
        with suppress(BackendUnavailable):
            turn.remove_entries(self)
        self._give_up()

    def _give_up(self) -> None:
        """Free what is kept for a call that will not run."""
        self._gave_up = True
        if self.request.get(sending.RESERVED_AGAIN) == self.call.keys:  # Its retry has it now.
            self.call = self.call.with_header(self.call.header._replace(reserved=False))
        for condition in self.locking.conditions:
            condition.when_refused(self.call, self.store)
        self.done()
        turn.pass_on(self, self.call.header, self._freed, has_left=True)

    def done(self) -> None:
        for condition in self.locking.conditions:
            condition.when_done(self.call, self.store)

    @property
    def _waited(self) -> float:
        since = self.call.header.since
        return max(time.time() - since, 0) if since else 0.0

    def _consult(self) -> tuple[Decision, Busy]:
        """Ask the store until there is a decision that needs no further answer."""
        said: Said | Busy = Said.NOTHING_YET
        try:
            self.call = self.call.with_header(turn.on_arrival(self))
            self.arrive()
            if self.call.options.needs:
                holdings.record(self.store.backend, self.received.token, self.call)
            while True:
                decision = self._decide(said)
                if (answer := self._ask(decision, said)) is None:
                    break
                said = answer
        except BackendUnavailable as error:
            decision = self._decide(said := self.report_outage(error))
        return decision, said if isinstance(said, Busy) else Busy(Need(self.call.key))

    def _decide(self, said: Said | Busy) -> Decision:
        decision = decide(self.call, said, self._waited)
        self.call = self.call.with_header(decision.header)
        return decision

    def _ask(self, decision: Decision, said: Said | Busy) -> Said | Busy | None:
        backend = self.store.backend
        match decision, said:
            case Acquire(_, replacing, fair, final), _:
                busy = self._acquire(replacing, fair)
                return busy._replace(final=final) if busy else Said.ACQUIRED
            case Inspect(), _:
                holders = backend.inspect((need := self.call.own[0]).name)
                return Busy(need, holders, backend.inspect(self.call.marker), final=True)
            case CheckHolders(), Busy() as busy:
                return busy._replace(holders_run=self.store.locker.holders_run(busy), final=True)
            case FindResult(), Busy() as busy:
                return self._find_result(busy._replace(no_result=True, final=True))
        return None

    def _find_result(self, busy: Busy) -> Said | Busy:
        """It holds no key that would keep a copy of its message out, so its marker has to."""
        if not (result := self.find_result(busy)):
            return busy
        if self.call.may_have_copies:
            if (found := marking.claim_ending(self)) is not None:
                return busy._replace(markers=found)
            self._ending = True
        self._result = result
        return Said.RESULT_FOUND

    def _acquire(self, replacing: str, fair: bool) -> Busy | None:
        self._tries += 1
        call, entered = self.call, current_scope().of_workflows()
        # Entering a key is no request, so it would not find the done marker.
        if entered and call.may_have_copies and (found := self.store.backend.inspect(call.marker)):
            return Busy(Need(call.key), markers=found)
        got = self.store.locker.acquire(
            call.claims(f"{self.received.token}.{self._tries}", replacing, fair),
            call.caller,
            reenter=entered,
            max_hold=call.options.max_hold,
            marker=call.marker.facet,
            admit=self.admit,
            waited=self._waited,
            wake=self._freed.add,
        )
        if isinstance(got, Busy):
            return got
        self._lease = Lease(got, call.own)
        return None

    def _run(self, body: Body) -> object:
        assert self._lease
        finished, call = False, self.call
        try:
            if call.header.needs or self._freed:  # `lock_needs` may have asked for more before.
                # A second try takes over another's turn, and leaves its own unused.
                used = (*call.own, *call.needs) if self._tries == 1 else ()
                turn.pass_on(self, call.header, self._freed, unless=used)
            if self.locking.tracks_started and not self.request.ignore_result:
                started = {"pid": os.getpid(), "hostname": self.request.hostname}
                self.task.update_state(state=states.STARTED, meta=started)
            result = self.run_body(self._lease, body)
            finished = True
            return result
        except Exception as error:
            finished = not isinstance(error, Reject)
            self._requeued = not finished and getattr(error, "requeue", False)
            raise
        finally:
            if call.is_ordered:  # It keeps its key until it has left the line.
                self._ending = finished
            else:
                always = call.may_have_copies or call.options.min_hold > 0
                mark_ending = self._mark_ending if finished else None
                self.store.locker.release(self._lease, mark_ending, always=always)

    def _wait(self, wait: Wait, busy: Busy) -> None:
        """Raises once the message is on its way. Returns if it has to stay in this worker."""
        woken = self.call.header
        outcome = Waiting(self).begin(wait, busy)
        if not busy.outage:
            # An ordered call that went to the broker is still in line. A wake-up would copy it.
            staying = [need for need in woken.needs if need.stays and outcome != "parked"]
            turn.pass_on(self, woken, self._freed, unless=staying)
        if outcome:
            self.report(outcome, busy, self._waited)
            raise NotStarted(str(busy)) if wait.quietly else SentAway(str(busy))

    def _end(self, decision: Decision, busy: Busy) -> object:
        results, skip_result = self.locking.results, self.call.options.skip_result
        match decision:
            case Drop():
                self.done()
                turn.pass_on(self, self.call.header, self._freed, has_left=True)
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
                skipped = self._refuse("skipped", busy, reason)
                if skip_result is not UNSET:
                    return skip_result
                raise results.store_skipped(self.request, skipped)
        self._refuse("skipped", busy, "it was revoked while it waited")
        raise results.store_skipped(self.request, TaskRevokedError("revoked"))

    def _refuse(self, outcome: Outcome, busy: Busy, reason: str = "") -> Exception:
        if self.call.may_have_copies:
            self.store.locker.persist(self._mark_ending, self.call.options.ttl)
        self._give_up()
        return self.refusal(outcome, busy, self._waited, reason)

    def _mark_ending(self) -> None:
        self._ending = True
        marking.set_ending(self)

    def _release_the_rest(self, *, wake: bool) -> None:
        """An ordered call's keys, and any whose release a signal has cut short."""
        scope = current_scope()
        for held in scope.held():
            if not held.owner.startswith(self.received.token):
                continue
            if scope.has_lock_on(held):  # The body has kept a `Lock` on this key.
                held.depth -= self.call.is_ordered
            elif wake:
                self.store.locker.close(held)
            else:
                self.store.renewer.release_later(held, held.ttl)
