"""Repeats a request for leases, since perhaps only its reply was lost."""

from collections.abc import Callable
from typing import TypeVar

from celery_dlock._base.clock import Clock
from celery_dlock.errors import BackendUnavailable

T = TypeVar("T")


def ask_twice(clock: Clock, until: float, request: Callable[..., T], *args: object) -> T:
    """``until`` is when the first request's leases end.

    Later, a refusal would hide that the call has held the key, and that others were skipped for it.
    It goes back to the broker instead, as for any answer that comes after its lease has run out.
    """
    try:
        return request(*args)
    except BackendUnavailable:
        if clock.now() >= until:
            raise
        return request(*args)
