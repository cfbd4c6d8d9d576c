"""A direct or eager call: it has no message to send back, so to wait is to block."""

import math
from typing import Any

from celery_dlock._celery import results
from celery_dlock._celery.calls.common import Body, Call, within
from celery_dlock._celery.config.options import UNSET
from celery_dlock._core.events import Event, emit
from celery_dlock._core.holders import Busy, token
from celery_dlock._leases.lease import Lease
from celery_dlock.errors import BackendUnavailable


class LocalCall(Call):
    _outage: BackendUnavailable | None = None

    def run(self, body: Body) -> Any:
        options = self.options
        self.locker.check_ttl("lock_ttl", options.ttl)
        waits = options.waits or self.continues
        patience = options.max_wait if options.max_wait < math.inf else options.ttl
        got = self.locker.poll(self._attempt, patience, None if waits else self._is_final)
        if isinstance(got, Lease):
            try:
                return within(got, body)
            finally:
                self.locker.release(got)
        if self._outage:
            emit(Event("backend_error", got.key, *self.caller, reason=str(self._outage)))
            raise self._outage
        if waits:
            raise self.refusal("timed_out", got, patience)
        if options.policy == "raise":
            raise self.refusal("raised", got, 0)
        skipped = self.refusal("skipped", got, 0)
        if options.skip_result is not UNSET:
            return options.skip_result
        if self.request.called_directly:
            raise skipped
        raise results.skip(self.task, self.request, skipped)

    def _is_final(self, busy: Busy) -> bool:
        try:
            return bool(self._outage) or self.is_settled(busy)
        except BackendUnavailable as error:
            self._outage = error
            return True

    def _attempt(self, waited: float) -> Lease | Busy:
        self._outage = None
        try:
            got = self._take(waited)
            if isinstance(got, Busy) and (hold := self.own_hold(got)):
                return self._take(waited, hold.owner)
        except BackendUnavailable as error:
            self._outage = error
            return Busy(self.keys[0])
        return got

    def _take(self, waited: float, replacing: str = "") -> Lease | Busy:
        claim = self.claim(token(), replacing)
        return self.locker.take(
            self.keys, claim, self.caller, max_hold=self.options.max_hold, waited=waited
        )
