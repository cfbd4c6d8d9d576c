"""``task(...)``: called by the user, or by Celery for an item of a map or for an errback.

An exception for a conflict suits the user's call. From Celery's, it would keep the other items or
the other errbacks from running.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from celery import Celery, Task
from celery.app.task import Context
from celery.exceptions import SoftTimeLimitExceeded

from celery_dlock._celery import internals
from celery_dlock._celery.calls.local import LocalCall
from celery_dlock._celery.internals import maps
from celery_dlock._celery.locking import Locking, is_locked, locked_tasks, locking_of
from celery_dlock._celery.types import TaskRequest
from celery_dlock._conditions.base import Body
from celery_dlock._core.events import logger
from celery_dlock._core.header import Header
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock.errors import (
    BackendUnavailable,
    ConfigurationError,
    DuplicateTask,
    LockTimeout,
    TaskSkipped,
)

_PAUSE = 0.25


class _Refused(NamedTuple):
    """Returned and not raised, so that it can't be mistaken for the body's own error."""

    error: Exception


def install(app: Celery) -> None:
    maps.replace_loop(app, is_locked, _run_items)


def call(locking: Locking, body: Body, args: Args, kwargs: Kwargs) -> object:
    if len(args) >= 3 and isinstance(args[0], Context):
        return _call_errback(locking, body, args, kwargs)
    if maps.is_calling():
        return _call_for_celery(locking, body, args, kwargs)
    return LocalCall(locking, TaskRequest(), Header(""), args, kwargs).run(body, args, kwargs)


def _call_errback(locking: Locking, body: Body, args: Args, kwargs: Kwargs) -> object:
    request, error, _, *rest = args
    assert isinstance(request, Context)
    try:
        locking.options.keys(args, kwargs, locking.current_headers())
    except ConfigurationError:  # A request and an exception give no key as they are.
        args = (request.id, repr(error), None, *rest)
    result = _call_for_celery(locking, body, args, kwargs)
    if not isinstance(result, _Refused):
        return result
    if not isinstance(result.error, TaskSkipped | DuplicateTask):
        message = "The errback %s of call %s did not run: %s"
        logger.error(message, locking.task.name, request.id, result.error)
    return None


def _call_for_celery(locking: Locking, body: Body, args: Args, kwargs: Kwargs) -> object:
    """In a worker's pool it waits as long as a message would."""
    request, clock, started = internals.running_request(), locking.store.clock, False
    in_pool = request is not None and not request.is_eager
    deadline = clock.now() + (locking.options.max_wait if in_pool else 0)

    def start() -> object:
        nonlocal started
        started = True
        return body()

    while True:
        local = LocalCall(locking, TaskRequest(), Header(""), args, kwargs)
        # An ordered call that is ahead in line may need the very slot that this one blocks.
        local.is_patient = in_pool and not _has_ordered_tasks(locking.task.app)
        try:
            return local.run(start, args, kwargs)
        except (TaskSkipped, DuplicateTask, LockTimeout, BackendUnavailable) as error:
            if started:
                raise
            if clock.now() >= deadline or not _may_pass(error):
                return _Refused(error)
        clock.sleep(_PAUSE)


def _has_ordered_tasks(app: Celery) -> bool:
    return any(locking.options.ordered for locking in locked_tasks(app))


def _may_pass(error: Exception) -> bool:
    """Not if the key is only kept for a woken call, which may be unable to get a slot."""
    if isinstance(error, LockTimeout):
        return error.holder is not None and error.holder.state != "turn"
    return isinstance(error, BackendUnavailable)


def _run_items(task: Task, items: list[Sequence[object]]) -> list[object]:
    """An item that would wait for its key runs last. Items with one key keep their order."""
    results: list[object] = [None] * len(items)
    put_off: list[int] = []
    busy: set[str] = set()
    try:
        for index, args in enumerate(items):
            if keys := _keys_to_wait_for(locking_of(task), args, busy):
                busy.update(keys)
                put_off.append(index)
            else:
                results[index] = task(*args)
    except Exception as error:
        # Without a lock, these would have run before the item that failed.
        for index in () if isinstance(error, SoftTimeLimitExceeded) else put_off:
            task(*items[index])
        raise
    for index in put_off:
        results[index] = task(*items[index])
    for result in results:
        if isinstance(result, _Refused) and not isinstance(result.error, TaskSkipped):
            raise result.error
    return [None if isinstance(result, _Refused) else result for result in results]


def _keys_to_wait_for(locking: Locking, args: Args, busy: set[str]) -> list[str]:
    options = locking.options
    keys = options.keys(args, {}, locking.current_headers()) if options.policy.waits else []
    if busy.intersection(keys):
        return keys
    with suppress(BackendUnavailable):  # Then the item waits for the store, where it is.
        if any(len(locking.store.holders(key)) >= options.limit for key in keys):
            return keys
    return []
