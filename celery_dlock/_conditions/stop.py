"""``lock_stop_on_loss``: a body whose lease is lost is interrupted, and fails with `LockLost`."""

from celery_dlock._conditions.base import Body, Condition
from celery_dlock._core.call import Call
from celery_dlock._core.events import logger
from celery_dlock._core.options import Options
from celery_dlock._leases.interrupting import run_watched
from celery_dlock._leases.lease import Lease, parts_of
from celery_dlock._leases.watch import Interrupted, Watch
from celery_dlock._process.store import Store
from celery_dlock.errors import LockLost


class StopOnLoss(Condition):
    _has_warned = False

    @staticmethod
    def applies(options: Options) -> bool:
        return options.stop_on_loss

    def around_body(self, call: Call, store: Store, lease: Lease, body: Body) -> object:
        watch = Watch(parts_of(lease))

        def start() -> object:
            if not watch.is_armed:
                self._warn(call)
            return body()

        try:
            result = run_watched(watch, start)
        except Interrupted as error:
            if watch.interruption is None:
                raise
            raise LockLost(watch.loss) from error
        if lease.lost:  # The body has caught the interruption, or has ended before it.
            raise LockLost(watch.loss)
        return result

    def _warn(self, call: Call) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "task %s: lock_stop_on_loss can't interrupt a call outside the main thread. If "
                "its lease is lost, it fails at its next lease.check(), or else when it ends",
                call.caller.task_name,
            )
