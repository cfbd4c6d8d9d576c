"""Sends a message away to wait: to the line if it can, and otherwise back to the broker."""

import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import ReceivedMessage, StoredMessage
from celery_dlock._celery.broker.source import broadcast_problem
from celery_dlock._celery.calls.common import Execution
from celery_dlock._celery.results import unix_time
from celery_dlock._conditions.base import Timing
from celery_dlock._core.decisions import Wait
from celery_dlock._core.events import Outcome, logger
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy
from celery_dlock._core.ids import digest, token
from celery_dlock._core.needs import Need
from celery_dlock._leases.scope import current_scope
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._waitlist.line import LARGEST_MESSAGE, LONGEST_WAITLIST
from celery_dlock._waitlist.waiter import LONGEST_STAY, WaiterInfo
from celery_dlock.errors import BackendUnavailable, ConfigurationError

_FIRST_PAUSE = 0.1
#: Spent in the worker slot, in place of a pause that the worker has no room for.
_BRIEF_PAUSE = 0.02
LONGEST_PAUSE = 5.0
_LONGEST_TURN = 3600.0


class Waiting:
    def __init__(self, execution: Execution) -> None:
        self._execution, self._request, self._store = execution, execution.request, execution.store
        self._options, self._app = execution.call.options, execution.task.app
        self._publisher = runtime_of(self._app).publisher
        self._source = ReceivedMessage.of(self._request.properties).source

    @property
    def _header(self) -> Header:
        return self._execution.call.header

    @_header.setter
    def _header(self, header: Header) -> None:
        self._execution.call = self._execution.call.with_header(header)

    def info(self, needs: Sequence[Need]) -> WaiterInfo:
        call, header, ttl = self._execution.call, self._header, self._options.ttl
        broker, task_name = self._publisher.broker, self._execution.task.name
        group = ""
        if self._options.policy.coalesces and not call.is_never_skipped:
            # The calls of other keys wait in the line of a need too.
            own = [call.key] if self._options.needs else []
            tenant = self._options.inputs.spell(self._execution.headers)  # They may share a key.
            group = digest(" ".join([broker, task_name, *own, *tenant]))
        time_left = min(self._time_left(), self._time_to_expiry())
        return WaiterInfo(
            broker=broker,
            task_name=task_name,
            task_id=header.id,
            limit=needs[0].limit if needs[0].kind == "key" else 1,
            turn=max(ttl, min(ttl * 2 ** min(header.misses, 16), _LONGEST_TURN)),
            group=group,
            sent=header.sent,
            id=call.place if call.is_ordered else (call.joiners if call.joins else group) + token(),
            needs=tuple(needs),
            since=header.since,
            until=time.time() + time_left if time_left < math.inf else 0,
        )

    def begin(self, wait: Wait, busy: Busy) -> Outcome | None:
        """Returns ``None``, after a pause, if the message could go nowhere."""
        self._show(wait, str(busy))
        if self._source.broadcast:
            self._report_broadcast()
        else:
            message = StoredMessage.of(self._request)
            with suppress(BackendUnavailable):
                if not (wait.quietly or busy.outage):
                    self._tell_conditions(wait)
                if wait.park and self._park(message, busy.need):
                    return "parked"
            if self._send_back(message):
                return "retrying"
        self._header = self._header.sent_back()
        self._store.clock.sleep(self._pause())
        return None

    def _show(self, wait: Wait, reason: str) -> None:
        header, results = self._header, self._execution.locking.results
        # Another copy may end meanwhile, and RETRY would then overwrite its state for good.
        if not (wait.quietly or header.shown or header.copied):
            header = header._replace(shown=results.store_waiting(self._request, reason))
        self._header = header._replace(since=header.since or time.time())

    def _tell_conditions(self, wait: Wait) -> None:
        due = min(LONGEST_STAY, self._time_left()) if wait.park else LONGEST_PAUSE
        timing = Timing(due, self._time_to_expiry())
        for condition in self._execution.locking.conditions:
            condition.when_waiting(self._execution.call, self._store, timing)

    def _report_broadcast(self) -> None:
        if self._execution.call.is_ordered and not self._header.rank:
            self._cannot_park(f"{self._source.queue!r} is a broadcast queue")
        if (self._options.policy.waits or self._options.needs) and not self._header.warned:
            self._header = self._header._replace(warned=True)
            problem = broadcast_problem(self._source.queue)
            logger.error("%s[%s] must wait, but %s", *self._execution.call.caller, problem)

    def _park(self, message: StoredMessage, lacking: Need) -> bool:
        if not self._store.can_park:
            return self._cannot_park("this backend holds no messages")
        call = self._execution.call
        entered = {held.name for held in current_scope().held() if held.is_of_workflow}
        needs = tuple(x for x in call.awaited(lacking) if x == lacking or x.name not in entered)
        is_usual = needs == (Need(call.key, limit=self._options.limit),)
        self._header = header = self._header.parked()._replace(needs=() if is_usual else needs)
        try:
            packed = message.with_header(header.as_stored()).pack()
        except ValueError as error:
            return self._cannot_park(f"a header or a property can't be stored ({error})")
        # The header has grown since an ordered call took its place, which it must not lose.
        if len(packed) > LARGEST_MESSAGE and not (call.is_ordered and header.rank):
            return self._cannot_park(f"it has {len(packed)} bytes, over {LARGEST_MESSAGE}")
        if self._store.line.park(self.info(needs), packed, header.rank, always=call.is_ordered):
            with suppress(BackendUnavailable):  # It is parked all the same.
                for condition in self._execution.locking.conditions:
                    condition.when_parked(call, self._store)
            return True
        return self._cannot_park(f"the waitlist has {LONGEST_WAITLIST} messages")

    def _cannot_park(self, why: str) -> bool:
        caller = self._execution.call.caller
        if self._execution.call.is_ordered:
            raise ConfigurationError(
                f"task {caller.task_name}: lock_ordered can't park the call: {why}"
            )
        if not self._header.warned:
            self._header = self._header._replace(warned=True)
            logger.warning('%s[%s] waits as under "retry", since %s', *caller, why)
        return False

    def _send_back(self, message: StoredMessage) -> bool:
        try:
            self._publish(message.with_header(self._header.sent_back().as_stored()), self._pause())
        except (BrokerUnavailable, ValueError) as error:
            caller = self._execution.call.caller
            logger.warning("%s[%s] stays in this worker, since %s", *caller, error)
            return False
        return True

    def _publish(self, message: StoredMessage, pause: float) -> None:
        """The next worker holds it for the pause, unless that would leave no room for others."""
        if self._source.fixed_prefetch:
            try:
                return self._publisher.publish_later(message, pause)
            except ValueError as error:
                if not self._header.waits:
                    caller = self._execution.call.caller
                    logger.warning("%s[%s] pauses in a prefetch slot: %s", *caller, error)
        if self._source.at_eta_limit:
            self._store.clock.sleep(_BRIEF_PAUSE)
        return self._publisher.publish(message.amended(delay=pause))

    def _pause(self) -> float:
        # A pause longer than the visibility timeout would multiply the message.
        visibility = self._app.conf.broker_transport_options.get("visibility_timeout", math.inf)
        longest = min(LONGEST_PAUSE, float(visibility) / 2)
        pause = min(_FIRST_PAUSE * 2.0 ** min(self._header.waits, 16), longest)
        if not self._header.met_duplicate:  # Make the last try before lock_max_wait has passed.
            pause = min(pause, max(self._time_left() / 2, _FIRST_PAUSE))
        return pause * random.uniform(0.5, 1)

    def _time_left(self) -> float:
        now = time.time()
        return (self._header.since or now) + self._options.max_wait - now

    def _time_to_expiry(self) -> float:
        expires = self._request.expires
        return unix_time(expires, self._app.timezone) - time.time() if expires else math.inf
