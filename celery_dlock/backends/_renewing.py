"""Tells a request that the thread which renews leases is making it, between two renewals.

Such a request must not keep that thread for long, or the process's leases run out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_renew: ContextVar[Callable[[], None] | None] = ContextVar("celery_dlock.renew", default=None)


@contextmanager
def between_renewals(renew: Callable[[], None]) -> Iterator[None]:
    """``renew`` renews the leases that are due."""
    before = _renew.set(renew)
    try:
        yield
    finally:
        _renew.reset(before)


def is_between_renewals() -> bool:
    return _renew.get() is not None


def renew_if_due() -> None:
    """For a request that needs many tries. It must hold no connection and no mutex."""
    if renew := _renew.get():
        renew()
