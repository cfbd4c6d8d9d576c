"""Sends a delivery away to wait: to the waitlist if it can, else back to the broker."""

import math
import random
import time
from contextlib import suppress
from dataclasses import replace

from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_dlock._celery import results
from celery_dlock._celery.broker.messages import ReceivedMessage, StoredMessage
from celery_dlock._celery.broker.publisher import publisher_of
from celery_dlock._celery.broker.source import broadcast_problem
from celery_dlock._celery.calls.common import Call
from celery_dlock._conditions import reservation as reservations
from celery_dlock._core.events import Outcome, logger
from celery_dlock._leases import markers as marks
from celery_dlock._waitlist.line import LARGEST_MESSAGE, LONGEST_WAITLIST, BrokerUnavailable
from celery_dlock._waitlist.waiter import WaiterInfo
from celery_dlock.errors import BackendUnavailable

_FIRST_PAUSE = 0.1
#: Spent in the worker slot, in place of a pause that the worker has no room for.
_BRIEF_PAUSE = 0.02
LONGEST_PAUSE = 5.0
#: Workers forget a revocation after three hours, so a parked message visits one before that.
_LONGEST_STAY = 3600.0
_LONGEST_TURN = 3600.0


class Wait:
    def __init__(self, call: Call) -> None:
        self._call, self._passport, self._options = call, call.header, call.options
        self._app = call.task._get_app()
        self._source = ReceivedMessage.of(call.request.properties).source

    def info(self) -> WaiterInfo:
        call, header, options = self._call, self._passport, self._options
        never_skipped = call.continues or header.twin or header.from_holder
        coalesces = options.policy == "coalesce" and not never_skipped
        broker = publisher_of(self._app).broker
        return WaiterInfo(
            broker=broker,
            task_name=call.task.name,
            task_id=call.request.id,
            limit=options.limit,
            turn=max(options.ttl, min(options.ttl * 2 ** min(header.misses, 16), _LONGEST_TURN)),
            lane=marks.digest(f"{broker} {call.task.name}") if coalesces else "",
            sent=header.sent,
        )

    def can_spare(self, seconds: float) -> bool:
        """Whether the call would still be allowed to run that much later."""
        return min(self._time_left(), self._time_to_expiry()) > seconds

    def begin(self, reason: str, *, quietly: bool, may_park: bool) -> Outcome | None:
        """Returns ``None``, after a pause, if the message could go nowhere."""
        call, header = self._call, self._passport
        header.since = header.since or time.time()
        # Another copy may end meanwhile, and RETRY would then overwrite its state for good.
        if not (quietly or header.shown or header.copied):
            header.shown = results.show_waiting(call.task, call.request, reason)
        if self._source.broadcast:
            self._report_broadcast()
        else:
            message = StoredMessage.of(call.request)
            with suppress(BackendUnavailable):
                if may_park and header.reserved:
                    self._keep_reservation()
                if may_park and self._options.parks and self._park(message):
                    return "parked"
            if self._send_back(message):
                return "retrying"
        header.waits += 1
        call.locker.renewer.sleep(self._pause())
        return None

    def _report_broadcast(self) -> None:
        if self._options.waits and not self._passport.warned:
            self._passport.warned = True
            name, id = self._call.caller
            logger.error(
                "%s[%s] must wait, but %s", name, id, broadcast_problem(self._source.queue)
            )

    def _park(self, message: StoredMessage) -> bool:
        call, header = self._call, self._passport
        if not call.site.can_park:
            return self._cannot_park("this backend holds no messages")
        header.copied = True  # From here on, even a failure may have left an entry.
        header.misses += bool(header.turn)
        header.reason = header.entry = header.turn = ""
        try:
            packed = message.stamped(replace(header, delay=0).header()).pack()
        except ValueError as error:
            return self._cannot_park(f"a header or a property can't be stored ({error})")
        if len(packed) > LARGEST_MESSAGE:
            return self._cannot_park(f"it has {len(packed)} bytes, over {LARGEST_MESSAGE}")
        due = max(min(_LONGEST_STAY, self._time_left(), self._time_to_expiry()), 0)
        if call.locker.handover.park(call.keys[0], self.info(), packed, due, header.rank or None):
            return True
        return self._cannot_park(f"the waitlist has {LONGEST_WAITLIST} messages")

    def _cannot_park(self, why: str) -> bool:
        if not self._passport.warned:
            self._passport.warned = True
            name, id = self._call.caller
            logger.warning('%s[%s] waits as under "retry", since %s', name, id, why)
        return False

    def _send_back(self, message: StoredMessage) -> bool:
        header = self._passport
        message = message.stamped(replace(header, waits=header.waits + 1, delay=0).header())
        try:
            self._publish(message, self._pause())
        except (BrokerUnavailable, ValueError) as error:
            header.copied = True  # It may have gone out all the same.
            name, id = self._call.caller
            logger.warning("%s[%s] stays in this worker, since %s", name, id, error)
            return False
        return True

    def _publish(self, message: StoredMessage, pause: float) -> None:
        """The next worker holds it for the pause, unless that would leave no room for others."""
        publisher = publisher_of(self._app)
        if self._source.fixed_prefetch:
            try:
                return publisher.publish_later(message, pause)
            except ValueError as error:
                if not self._passport.waits:
                    name, id = self._call.caller
                    logger.warning("%s[%s] pauses in a prefetch slot: %s", name, id, error)
        if self._source.at_eta_limit:
            self._call.locker.renewer.sleep(_BRIEF_PAUSE)
        return publisher.publish(message.amended(delay=pause))

    def _keep_reservation(self) -> None:
        call = self._call
        away = min(_LONGEST_STAY, self._time_left()) if self._options.parks else LONGEST_PAUSE
        ttl = min(away + self._options.reservation_ttl, self._time_to_expiry())
        reservations.keep(call.locker.backend, call.keys[0], call.task.name, call.request.id, ttl)

    def _pause(self) -> float:
        # A pause longer than the visibility timeout would multiply the message.
        visibility = self._app.conf.broker_transport_options.get("visibility_timeout", math.inf)
        longest = min(LONGEST_PAUSE, float(visibility) / 2)
        pause = min(_FIRST_PAUSE * 2.0 ** min(self._passport.waits, 16), longest)
        if not self._passport.twin:  # Close in on the deadline, so that the last try is before it.
            pause = min(pause, max(self._time_left() / 2, _FIRST_PAUSE))
        return pause * random.uniform(0.5, 1)

    def _time_left(self) -> float:
        now = time.time()
        return (self._passport.since or now) + self._options.max_wait - now

    def _time_to_expiry(self) -> float:
        if not (expires := self._call.request.expires):
            return math.inf
        return (
            float(maybe_make_aware(maybe_iso8601(expires), self._app.timezone).timestamp())
            - time.time()
        )
