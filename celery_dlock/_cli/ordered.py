"""Takes an ordered call out of its line, where it would stay until a worker has ended it."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import Signature

from celery import Celery

from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._core import markers
from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Caller, info_of
from celery_dlock._core.ids import token
from celery_dlock._core.options import Options
from celery_dlock._core.policies import policy_named
from celery_dlock._keys.maker import KeyMaker
from celery_dlock._store import Store
from celery_dlock._waitlist.waiter import Waiter, WaiterInfo
from celery_dlock.backends import Claim, Name


def still_is(app: Celery, task_name: str) -> bool:
    """Whether the task still has ``lock_ordered``. One that this app lacks is taken to."""
    task = app.tasks.get(task_name)
    return task is None or (is_locked(task) and locking_of(task).options.ordered)


@contextmanager
def kept_from_starting(store: Store, info: WaiterInfo) -> Iterator[bool]:
    """Takes over the call's turn, if it has one. Gives false if the call has started."""
    name, owner = Name(min(need.key for need in info.needs if need.stays)), token()
    mine = [x for x in store.backend.inspect(name) if info_of(x).get("id") == info.task_id]
    if turn := next((tenure for tenure in mine if tenure.tag == info.id), None):
        claim = Claim(owner, info.turn, Caller().info(tentative=True), replacing=turn.owner)
        try:
            yield store.backend.acquire(name, claim).fence is not None
        finally:
            store.backend.release(name, owner)
    else:
        yield not any(tenure.running for tenure in mine)


def remove(store: Store, info: WaiterInfo) -> None:
    store.line.dispatcher.remove(info.needs, info.id, for_good=True)
    for need in info.needs:
        for tenure in store.backend.inspect(need.name):
            if tenure.tag == info.id:
                store.backend.release(need.name, tenure.owner)


def mark_done(store: Store, waiter: Waiter, lifetime: float) -> None:
    """If it was woken, its message is in the broker too. A worker will now drop that."""
    info, headers = waiter.info, StoredMessage.unpack(waiter.message).headers
    # The task's code may be gone, and the marker's name depends on none of its options.
    options = Options(KeyMaker(info.task_name, Signature(), None, []), policy_named("queue"))
    call = Call(
        Caller(info.task_name, info.task_id),
        options,
        sorted(need.key for need in info.needs if need.stays),
        Header.read(headers, info.task_id),
        (int(headers.get("replaced_task_nesting") or 0), int(headers.get("retries") or 0)),
    )
    store.backend.acquire(call.marker, markers.done(lifetime))
