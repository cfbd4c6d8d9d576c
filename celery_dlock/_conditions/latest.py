"""Under ``"coalesce"``, the store's clock says which call was sent last.

A sender's own clock could make the latest call lose. So could the order of arrival, since a busy
worker may hold an early call back.
"""

import time
from contextlib import suppress

from celery_dlock._conditions.base import Condition, Outgoing, Send
from celery_dlock._core.call import Call
from celery_dlock._process.store import Store
from celery_dlock.backends._step import micros
from celery_dlock.errors import DlockError

#: After a slower reply the store's time is out of date, and the call would pass for an older one.
_SLOW, _TRIES = 0.25, 3


class Latest(Condition):
    """It applies to every task, since one call may be given the policy."""

    def when_sent(self, call: Outgoing, send: Send) -> object:
        policy = call.header.on_conflict
        options = call.options.under(policy) if policy else call.options
        if options.policy.coalesces and not (call.is_eager or call.timing.due):
            with suppress(DlockError):  # Then the sender's own clock has to do.
                if call.store.can_park:
                    call.header = call.header._replace(order=call.store.gate.now())
        return send()

    def when_arrived(self, call: Call, store: Store) -> Call:
        if call.header.order or not (call.is_replaceable and store.can_park):
            return call
        sent, readings = min(call.header.sent, call.received), []
        # If its sender could not read the clock, it competes with calls whose senders could.
        is_exact = sent < call.received and not call.scheduled
        for _ in range(_TRIES):
            asked, now = store.clock.now(), store.gate.now()
            took = store.clock.now() - asked
            # The store read its clock about half-way through the request.
            age = 0 if call.scheduled else max(time.time() - took / 2 - sent, 0)
            readings.append((took, now - micros(age)))
            if took < _SLOW and not is_exact:
                break
        return call.with_header(call.header._replace(order=min(readings)[1]))
