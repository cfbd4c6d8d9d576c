"""``lock_remember``: for a time after a run has succeeded, no equal call runs.

The step that releases the key writes the memory, and the step that acquires the key is guarded by
it. So no call can start in between, and neither costs a request.
"""

from celery_dlock._conditions.base import Body, Condition
from celery_dlock._core import memory
from celery_dlock._core.call import Call
from celery_dlock._core.options import Options
from celery_dlock._leases.lease import Lease, parts_of
from celery_dlock._process.store import Store
from celery_dlock.backends._step import Batch, Put, micros


class Remember(Condition):
    @staticmethod
    def applies(options: Options) -> bool:
        return bool(options.remember)

    def around_body(self, call: Call, store: Store, lease: Lease, body: Body) -> object:
        value = body()
        if (held := parts_of(lease)[0]).depth == 1:  # Else the run that it is part of goes on.
            # Under acks_late, only a done marker can tell a copy that the result has been stored.
            sending = "" if self.results.acks_late else call.header.sending
            info = call.caller.info(remembered=True, sending=sending, attempt=call.attempt)
            lasts = micros(call.options.remember)
            row = Put(memory.name_of(call.key), memory.RUN, held.owner, info, lasts)
            held.with_release += (Batch((), [row]),)
        return value
