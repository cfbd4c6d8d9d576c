"""``lock_ordered``: calls on a key start in the order in which they were sent.

The sender parks the message instead of publishing it, so no broker can change the order. A woken
call stays at the front of the line, so if its message or its worker is lost, it is woken again.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.changes import renewed, stay_seconds
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._admission.describing import waiter_for
from celery_dlock._admission.gate import LONGEST_LINE
from celery_dlock._admission.waiter import Waiter
from celery_dlock._conditions.base import Condition, Outgoing, Parcel, Send
from celery_dlock._core import markers
from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import digest
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._step import Put, micros
from celery_dlock.errors import BackendUnavailable, DlockError

#: For how many seconds SQS remembers a ``MessageDeduplicationId``.
_DEDUPLICATION = 300.0
#: As long as a done marker stops the repeated tick of any other task.
_TICK = 7200.0


class Order(Condition):
    """It applies to every task, since a sender may have the option before its workers do."""

    def when_sent(self, call: Outgoing, send: Send) -> object:
        if not (call.options.ordered and call.keys) or call.is_eager:
            return send()
        call.store.check(call.task_name, call.options)
        call.store.check_needs(call.task_name, len(call.keys))
        delay, rank = call.timing.due, call.earlier.rank
        if delay and not rank:  # It takes its place when a worker finds it due.
            call.intercept = partial(_check_size, call)
            return send()
        if delay:  # A retry waits out its countdown at the front of the line.
            call.celery_options.update(countdown=None, eta=None)
        call.header = call.header._replace(copied=True, since=time.time() + delay, rank=rank)
        call.intercept = partial(_park, call, delay)
        return send()


def _check_size(call: Outgoing, parcel: Parcel) -> bool:
    call.store.check_size(call.task_name, parcel.size)
    return False


def _park(call: Outgoing, delay: float, parcel: Parcel) -> bool:
    header, store, options = call.header, call.store, call.celery_options
    # An error would end a retry or a workflow for good, so their calls are never refused.
    is_under_way = bool(header.rank or options.get("retries") or options.get("parent_id"))
    if not header.rank:
        _check_size(call, parcel)
        if parcel.delay:  # As with a countdown, it takes its place when a worker receives it.
            call.header = header._replace(copied=False, since=0)
            return False
    delay, once = max(delay, parcel.delay), _once(call, parcel)
    waiter, place = _waiter_of(call, delay, parcel), Place()
    ask = partial(_ask, header)
    try:
        if delay:
            waiter = waiter._replace(not_before=ask(store.gate.now) + micros(delay))
        # If the request fails, the broker gets the call, which may have run when the store gets it.
        marker = markers.name_of(call.keys[0], waiter.tag, header.sending) if is_under_way else None
        request = Request(waiter, Claim("", 0), place, marker)
        message, due_in = parcel.packed.decode(), stay_seconds(waiter, time.time())
        park = partial(store.gate.park, request, message, due_in, always=is_under_way, once=once)
        if ask(park):
            with suppress(BackendUnavailable, BrokerUnavailable):  # Then the next call tries.
                store.gate.lines.introduce(place.waiter or waiter)
            return True
        if once and store.backend.inspect(once.name):
            return True
    except BackendUnavailable:
        if is_under_way:
            return False
        undo = partial(store.gate.leave, Place(renewed(waiter)), in_any_state=True)
        store.renewer.later(undo, call.options.ttl)  # Perhaps only the reply was lost.
        raise
    raise DlockError(
        f"task {call.task_name}: the call was not sent, since the line of key {call.keys[0]!r} "
        f"is full, with {LONGEST_LINE} calls"
    )


def _ask(header: Header, request: Callable[[], int]) -> int:
    """Twice for a retry with a list. If that loses its place, the calls that it covers run too."""
    if header.covers:
        with suppress(BackendUnavailable):
            return request()
    return request()


def _once(call: Outgoing, parcel: Parcel) -> Put | None:
    """Stops a tick that beat repeats, and a message that SQS would drop if it got there."""
    if parcel.tick:
        return Put(Name(digest(parcel.tick), "mark.tick"), "sent", "sent", "", micros(_TICK))
    if not parcel.deduplication_id:
        return None
    # Not under the call's key, since the second message may have another.
    name = Name(digest(f"{parcel.queue} {parcel.deduplication_id}"), "mark.deduplication")
    return Put(name, "sent", "sent", "", micros(_DEDUPLICATION))


def _waiter_of(call: Outgoing, delay: float, parcel: Parcel) -> Waiter:
    header, options = call.header, call.options
    time_left = min(call.timing.expires, delay + options.max_wait)
    caller = Caller(call.task_name, header.id)
    items = options.collect.count(call.args, call.kwargs) if options.collect else 0
    return waiter_for(
        Call(caller, options, call.keys, header, parcel.attempt, items=items),
        broker=call.broker,
        queue=parcel.queue,
        since=header.since,
        until=time.time() + time_left if time_left < math.inf else 0,
    )
