"""Keeps a direct start from overtaking an older waiter that is in the worker's backlog.

If that one's turn ends, the key goes to the next in line. The older one can take such a turn over,
unless it was handed to a worker.
"""

import time
from collections.abc import Iterator

from celery_dlock._celery import internals
from celery_dlock._celery.broker.messages import RECEIVED, ReceivedMessage
from celery_dlock._celery.calls.arrival import place_of
from celery_dlock._core.header import Header


def keys_in_backlog(seconds: float) -> Iterator[str]:
    """The exclusive keys of the woken calls that have waited this long for a slot."""
    for request in internals.requests_waiting_for_a_slot():
        if RECEIVED not in (properties := request.request_dict["properties"]):
            continue
        received = ReceivedMessage.of(properties)
        if time.time() - received.received > seconds:
            place = place_of(Header.read(received.headers, request.id))
            if place.turn and place.waiter and not place.waiter.is_ordered:
                yield from (need.key for need in place.waiter.needs if need.is_exclusive)
