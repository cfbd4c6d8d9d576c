"""A direct or eager call. It has no message to send away, so it blocks while it waits."""

import math

from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.describing import claim_for, waiter_for
from celery_dlock._admission.waiter import Waiter
from celery_dlock._celery.calls.common import Execution
from celery_dlock._conditions.base import Body, Cancelled, SharedResult
from celery_dlock._core.decisions import Fail
from celery_dlock._core.holders import Busy
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._leases.blocking import BlockingWait, Try
from celery_dlock._leases.lease import HeldLease, Lease
from celery_dlock._leases.scope import current_scope
from celery_dlock.errors import BackendUnavailable


class LocalCall(Execution):
    #: Without ``lock_max_wait`` it waits for ever, as a message does.
    is_patient = False
    _outage: BackendUnavailable | None = None
    _result: SharedResult | None = None
    _waited = 0.0

    def run(self, body: Body, args: Args, kwargs: Kwargs) -> object:
        self.call = self.call._replace(local=True)
        self.find_needs(args, kwargs)
        self.store.check_ttl("lock_ttl", self.call.options.ttl)
        if self.call.needs:
            self.store.check_waitlist(f"task {self.task.name}: lock_needs")
        if self.call.memory:
            self.store.check_waitlist(f"task {self.task.name}: lock_remember")
        if self.call.options.policy.cancels:
            self.store.check_waitlist(f"task {self.task.name}: on_conflict='cancel'")
        self.locking.check_conditions(across_processes=False)
        if isinstance(got := self._attempt(Try(place := Place())), Busy):
            got = self._wait(got, place)
        if isinstance(got, Busy):
            return self._end(got)
        lease = Lease(got, self.call.own)
        try:
            return self.run_body(lease, body)
        except Cancelled as cancelled:
            busy = cancelled.busy
        finally:
            self.store.locker.release(lease)
            self.after_running()
        return self.end_as_skipped(self.refusal("cancelled", busy, 0))

    @property
    def _patience(self) -> float:
        options = self.call.options
        return options.max_wait if options.max_wait < math.inf or self.is_patient else options.ttl

    def _waits_for(self, busy: Busy) -> bool:
        if busy.remembered or busy.is_superseded:
            return False
        call = self.call
        is_own = bool(busy.outage) or call.is_up_to_policy(busy)
        return call.options.policy.waits or call.continues or not is_own

    def _wait(self, busy: Busy, place: Place) -> list[HeldLease] | Busy:
        store = self.store
        wait = BlockingWait(store.locker.gate, store.clock, place, self._patience, self._awaited)
        wait.outlasts_timers = self.call.options.max_wait == math.inf
        while True:
            try:
                return wait.run(self._attempt, busy)
            except BackendUnavailable as error:
                busy = self._on_outage(error)

    def _awaited(self, busy: Busy) -> Waiter | None:
        call = self.call
        polls = busy.outage or (call.is_up_to_policy(busy) and not call.options.policy.parks)
        # A line would not tell it of a result while a minimum hold lasts.
        polls = polls or (call.joins and busy.key == call.key)
        held = {held.name for held in current_scope().held()}
        needs = tuple(need for need in call.awaited(busy.need) if need.name not in held)
        return None if polls or not needs else waiter_for(call)._replace(needs=needs)

    def _attempt(self, this: Try) -> list[HeldLease] | Busy:
        self._outage, self._waited = None, this.waited
        try:
            self.arrive()
            got = self._acquire(this)
            if isinstance(got, Busy) and (got.remembered or got.is_superseded):
                self._result = self.find_result(got)
                return got._replace(final=True)
            if isinstance(got, Busy) and (hold := self.call.own_hold(got)):
                got = self._acquire(this, hold.owner)
            if isinstance(got, Busy) and self.call.joins:
                self._result = self.find_result(got)
                return got._replace(final=bool(self._result))
            if isinstance(got, Busy) and not self._waits_for(got):
                return got._replace(final=self.store.locker.holders_run(got))
        except BackendUnavailable as error:
            return self._on_outage(error)
        return got

    def _acquire(self, this: Try, replacing: str = "") -> list[HeldLease] | Busy:
        waiter, claim = waiter_for(self.call), claim_for(self.call, token(), replacing)
        passes = waiter.needs if this.passes else self.call.passes
        request = Request(waiter, claim, this.place, None, passes, memory=self.call.memory)
        return self.acquire(request, current_scope(), this.waited)

    def _on_outage(self, error: BackendUnavailable) -> Busy:
        self._outage, busy = error, Busy(Need(self.call.key), outage=str(error))
        return busy._replace(final=not self._waits_for(busy))

    def _end(self, busy: Busy) -> object:
        options = self.call.options
        if self._result:
            return self.share(self._result, busy, self._waited)
        if self._outage:
            self.report_outage(self._outage)
            raise self._outage
        if self._waits_for(busy):
            raise self.refusal("timed_out", busy, self._patience)
        if isinstance(decision := options.policy.on_conflict(self.call.header), Fail):
            raise self.refusal(decision.outcome, busy, 0)
        return self.end_as_skipped(self.refusal("skipped", busy, 0))
