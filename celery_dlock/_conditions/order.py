"""``lock_ordered``: calls on a key start in the order in which they were sent.

The sender parks the message instead of publishing it, so no broker can change the order. The entry
stays at the front of the line until the call has ended. If the woken message or its worker is
lost, the entry is woken again.
"""

import math
import time
from functools import partial

from celery_dlock._conditions.base import Body, Condition, Outgoing, Send
from celery_dlock._core import markers
from celery_dlock._core.call import Call, place_of
from celery_dlock._core.holders import Busy
from celery_dlock._core.needs import Need
from celery_dlock._leases.lease import Lease
from celery_dlock._store import Store
from celery_dlock._waitlist.line import LARGEST_MESSAGE, LONGEST_WAITLIST
from celery_dlock._waitlist.needs import UNTIL
from celery_dlock._waitlist.waiter import WaiterInfo
from celery_dlock.backends import Claim
from celery_dlock.errors import BackendUnavailable, ConfigurationError, DlockError


class Order(Condition):
    """It applies to every task, since a sender may have the option before its workers do."""

    def when_sent(self, call: Outgoing, send: Send) -> object:
        if not (call.options.ordered and call.keys) or call.is_eager:
            return send()
        call.store.check(call.task_name, call.options)
        delay, rank = call.timing.due, call.earlier.rank
        if delay and not rank:  # It takes its place when a worker finds it due.
            call.intercept = partial(_refuse_if_too_large, call)
            return send()
        needs = [Need(key, stays=True) for key in call.keys]
        if delay:  # A retry waits out its countdown at the front of the line.
            needs.append(Need(call.keys[0], "timer", f"countdown.{call.header.sending}"))
            call.celery_options.update(countdown=None, eta=None)
        since = time.time() + delay
        call.header = call.header._replace(copied=True, since=since, needs=tuple(needs), rank=rank)
        call.intercept = partial(_park, call, delay)
        return send()

    def may_start(self, call: Call, store: Store) -> Busy | None:
        rank = call.header.rank
        for need in call.own if call.is_ordered else ():
            if not (rank and store.line.is_first(need.name, rank, call.place)):
                return Busy(need)
        return None

    def around_body(self, call: Call, store: Store, lease: Lease, body: Body) -> object:
        """Without ``acks_late`` a call starts at most once, so its entry must not bring it back.

        Any sooner, a store that fails could still make the call wait, and the marker would end it.
        """
        if call.is_ordered and not self.results.acks_late:
            done = markers.done(self.results.marker_lifetime)
            store.locker.persist(partial(store.backend.acquire, call.marker, done), done.ttl)
        return body()

    def when_done(self, call: Call, store: Store) -> None:
        """A slow process may have put it in another line while it ran, so it leaves those last."""
        needs = sorted(call.header.needs, key=lambda need: not need.stays)
        if needs and needs[0].stays:
            leave = partial(store.line.dispatcher.remove, needs, call.place, for_good=True)
            store.locker.persist(leave, call.options.ttl)


def _refuse_if_too_large(call: Outgoing, message: bytes) -> bool:
    if len(message) > LARGEST_MESSAGE:
        raise ConfigurationError(
            f"task {call.task_name}: lock_ordered keeps each message in the store, but this one "
            f"has {len(message)} bytes, over {LARGEST_MESSAGE}. Pass an id instead of the data"
        )
    return False


def _park(call: Outgoing, delay: float, message: bytes) -> bool:
    header, store, options = call.header, call.store, call.celery_options
    # An error would end a retry or a workflow for good, so their calls are never refused.
    is_under_way = bool(header.rank or options.get("retries") or options.get("parent_id"))
    if not header.rank:
        _refuse_if_too_large(call, message)
    info = _waiter_info(call, delay)
    try:
        if delay:
            store.backend.acquire(header.needs[-1].name, Claim(UNTIL, delay))
        if store.line.park(info, message, header.rank, always=is_under_way):
            return True
    except BackendUnavailable:
        if is_under_way:
            return False
        undo = partial(store.line.dispatcher.remove, info.needs, info.id, for_good=True)
        store.renewer.later(undo, call.options.ttl)  # Perhaps only the reply was lost.
        raise
    raise DlockError(
        f"task {call.task_name}: the call was not sent, since the line of key {call.keys[0]!r} "
        f"is full, with {LONGEST_WAITLIST} calls"
    )


def _waiter_info(call: Outgoing, delay: float) -> WaiterInfo:
    header, options = call.header, call.options
    time_left = min(call.timing.expires, delay + options.max_wait)
    return WaiterInfo(
        broker=call.broker,
        task_name=call.task_name,
        task_id=header.id,
        limit=1,
        turn=options.ttl,
        sent=header.sent,
        id=place_of(header, int(call.celery_options.get("retries") or 0)),
        needs=header.needs,
        since=header.since,
        until=time.time() + time_left if time_left < math.inf else 0,
    )
