"""Looks at waiters, and makes long lines quickly."""

from celery_dlock._admission import changes, state
from celery_dlock._admission.waiter import UNSTAMPED, Waiter, waiter_in
from celery_dlock._core.ids import token
from celery_dlock._process.store import Store
from celery_dlock.backends import Name
from celery_dlock.backends._step import Batch, Read, Step

_PER_STEP = 200


def count(store: Store, key: str) -> int:
    """The waiters whose first key this is."""
    return store.backend.apply(Step(reads=[Read(Name(key, state.WAITERS))])).found[0].load


def count_all(store: Store) -> int:
    return sum(load for _, load in store.backend.names([state.WAITERS]))


def last(store: Store, key: str) -> Waiter:
    read = Read(Name(key, state.WAITERS), count=1, skip=count(store, key) - 1)
    return waiter_in(store.backend.apply(Step(reads=[read])).found[0].rows[0])


def lengthen(store: Store, waiter: Waiter, more: int) -> None:
    """Park copies of a waiter behind it, many in each request."""
    message = store.gate.message_of(waiter).decode()
    for made in range(0, more, _PER_STEP):
        copies = (
            waiter._replace(id=token(), rank=UNSTAMPED) for _ in range(min(_PER_STEP, more - made))
        )
        store.backend.apply(Step([Batch((), changes.stored(x, message, 3600)) for x in copies]))
