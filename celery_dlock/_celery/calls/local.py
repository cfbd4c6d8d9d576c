"""A direct or eager call. It has no message to send back, so it blocks while it waits."""

import math

from celery_dlock._celery.calls.common import Body, Execution, within
from celery_dlock._core.decisions import Fail
from celery_dlock._core.holders import Busy
from celery_dlock._core.ids import token
from celery_dlock._core.options import UNSET
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.scope import current_scope
from celery_dlock.errors import BackendUnavailable


class LocalCall(Execution):
    _outage: BackendUnavailable | None = None

    def run(self, body: Body) -> object:
        options, locker = self.call.options, self.store.locker
        self.store.check_ttl("lock_ttl", options.ttl)
        patience = options.max_wait if options.max_wait < math.inf else options.ttl
        got = locker.poll(self._attempt, patience)
        if isinstance(got, Busy):
            return self._end(got, patience)
        try:
            return within(got, body)
        finally:
            locker.release(got)

    @property
    def _waits(self) -> bool:
        return self.call.options.policy.waits or self.call.continues

    def _attempt(self, waited: float) -> Lease | Busy:
        self._outage = None
        try:
            got = self._acquire(waited)
            if isinstance(got, Busy) and (hold := self.call.own_hold(got)):
                got = self._acquire(waited, hold.owner)
            if isinstance(got, Busy) and not self._waits:
                return got._replace(final=self.store.locker.holders_run(got))
        except BackendUnavailable as error:
            self._outage = error
            return Busy(self.call.keys[0], final=not self._waits)
        return got

    def _acquire(self, waited: float, replacing: str = "") -> Lease | Busy:
        call = self.call
        return self.store.locker.acquire(
            call.keys,
            call.claim(token(), replacing),
            call.caller,
            reenter=current_scope(),
            max_hold=call.options.max_hold,
            waited=waited,
        )

    def _end(self, busy: Busy, patience: float) -> object:
        options = self.call.options
        if self._outage:
            self.report_outage(self._outage)
            raise self._outage
        if self._waits:
            raise self.refusal("timed_out", busy, patience)
        if isinstance(decision := options.policy.on_conflict(self.call.header), Fail):
            raise self.refusal(decision.outcome, busy, 0)
        skipped = self.refusal("skipped", busy, 0)
        if options.skip_result is not UNSET:
            return options.skip_result
        if self.request.called_directly:
            raise skipped
        raise self.locking.results.store_skipped(self.request, skipped)
