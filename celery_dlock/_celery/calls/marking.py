"""Writes a delivery's done marker. `_core/markers.py` says what that is for."""

from collections.abc import Sequence
from functools import partial

from celery import states

from celery_dlock._celery.calls import arrival
from celery_dlock._celery.calls.common import Execution
from celery_dlock._core import markers
from celery_dlock.backends import Tenure


def set_ending(execution: Execution) -> None:
    call = execution.call
    execution.store.backend.acquire(call.marker, markers.ending(call.options.ttl))


def claim_ending(execution: Execution) -> Sequence[Tenure] | None:
    """For a call that holds no key. Returns the markers if another copy has come first."""
    backend, marker = execution.store.backend, execution.call.marker
    if found := backend.inspect(marker):
        return found
    answer = backend.acquire(marker, markers.ending(execution.call.options.ttl))
    return backend.inspect(marker) if answer.repeated or answer.fence is None else None


def set_done(execution: Execution, state: str | None) -> None:
    """Once the result is stored. A failure that the broker may bring back leaves no marker."""
    store, marker, options = execution.store, execution.call.marker, execution.call.options
    if state == states.FAILURE and arrival.leaves_failures_to_the_broker(execution.task):
        store.locker.persist(partial(store.backend.release, marker, markers.ENDING), options.ttl)
    else:
        lifetime = execution.locking.results.marker_lifetime + options.min_hold
        done = partial(store.backend.acquire, marker, markers.done(lifetime))
        store.locker.persist(done, lifetime)
