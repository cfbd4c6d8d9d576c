"""Sends a message away to wait: to the line, or back to the broker."""

import math
import random
import time
from contextlib import suppress

from celery_dlock._admission.arrival import Request
from celery_dlock._admission.changes import LONGEST_STAY, stay_seconds
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._admission.gate import LONGEST_LINE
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
from celery_dlock._core.needs import Need
from celery_dlock._leases.scope import current_scope
from celery_dlock.errors import BackendUnavailable, ConfigurationError, DlockError

_FIRST_PAUSE = 0.1
#: Spent in the worker slot, in place of a pause that the worker has no room for.
_BRIEF_PAUSE = 0.02
LONGEST_PAUSE = 5.0


class Waiting:
    def __init__(self, execution: Execution, asked: Request) -> None:
        """``asked`` is what the call has asked the store for."""
        self._execution, self._request, self._store = execution, execution.request, execution.store
        self._options, self._app, self._asked = execution.call.options, execution.task.app, asked
        self._publisher = runtime_of(self._app).publisher
        self._source = ReceivedMessage.of(self._request.properties).source

    @property
    def _header(self) -> Header:
        return self._execution.call.header

    @_header.setter
    def _header(self, header: Header) -> None:
        self._execution.call = self._execution.call.with_header(header)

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
                if wait.park and self._store.can_park:
                    self._park(message, busy.need)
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
        caller, problem = self._execution.call.caller, broadcast_problem(self._source.queue)
        if self._execution.call.is_ordered and not self._header.rank:
            raise ConfigurationError(
                f"task {caller.task_name}: lock_ordered can't park the call: {problem}"
            )
        if (self._options.policy.waits or self._options.needs) and not self._header.warned:
            self._header = self._header._replace(warned=True)
            logger.error("%s[%s] must wait, but %s", *caller, problem)

    def _park(self, message: StoredMessage, lacking: Need) -> None:
        """A call that can't be parked fails. To wait in another way would cost it its place."""
        call, name = self._execution.call, self._execution.task.name
        awaited = "" if lacking.key == call.key else lacking.key
        self._header = header = self._header.parked()._replace(awaited=awaited)
        try:
            packed = message.with_header(header.as_stored()).pack()
        except ValueError as error:
            problem = f"a header or a property of it can't be stored ({error})"
            raise ConfigurationError(f"task {name}: the call has to wait, but {problem}") from None
        if not header.rank:
            self._store.check_size(name, len(message.body))
        entered = {held.name for held in current_scope().held() if held.is_of_workflow}
        time_left = min(self._time_left(), self._time_to_expiry())
        waiter = self._asked.waiter._replace(
            needs=tuple(x for x in call.awaited(lacking) if x == lacking or x.name not in entered),
            broker=self._publisher.broker,
            queue=message.queue,
            since=header.since,
            until=time.time() + time_left if time_left < math.inf else 0,
            misses=header.misses,
        )
        request, due_in = self._asked._replace(waiter=waiter), stay_seconds(waiter, time.time())
        always = bool(header.rank) or call.is_replaceable or call.continues
        if not self._store.gate.park(request, packed.decode(), due_in, always=always):
            raise DlockError(
                f"task {name}: the call has to wait for key {lacking.key!r}, but that line is "
                f"full, with {LONGEST_LINE} calls"
            )
        with suppress(BackendUnavailable):  # It is parked all the same.
            for condition in self._execution.locking.conditions:
                condition.when_parked(call, self._store)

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
