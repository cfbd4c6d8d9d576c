"""Looks at a store's waiters, for tests that wait until a call is in line."""

from celery_dlock._admission.state import WAITERS
from celery_dlock._admission.waiter import waiter_in
from celery_dlock._core.needs import UNLIMITED
from celery_dlock.backends._step import Read, Step


def stored(backend):
    """Every waiter that the store has, woken or not, oldest first."""
    reads = [Read(name, count=UNLIMITED) for name, _ in backend.names([WAITERS])]
    rows = [row for found in backend.apply(Step(reads=reads)).found for row in found.rows]
    return sorted(filter(None, map(waiter_in, rows)), key=lambda waiter: waiter.rank)


def waiting(backend, key):
    """Those that stand in a line and need this key."""
    in_line = (waiter for waiter in stored(backend) if waiter.lines and not waiter.turn)
    return [waiter for waiter in in_line if any(need.key == key for need in waiter.needs)]


def parked(backend, key):
    """Those of them that have a message."""
    return [waiter for waiter in waiting(backend, key) if not waiter.listener]
