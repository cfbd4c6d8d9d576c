"""What is left to do once Celery has stored the result of any task, locked or not."""

import sys
from contextlib import suppress
from logging import ERROR, WARNING
from typing import cast

from celery import Task, states

from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.calls import arrival, unreadable
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._celery.results import Expected
from celery_dlock._celery.types import TaskRequest
from celery_dlock._core.events import logger
from celery_dlock._core.header import HEADER
from celery_dlock._leases.scope import ReentryScope, current_scope
from celery_dlock._process.runtime import runtime


def on_postrun(task: Task, state: str | None = None, retval: object = None, **_: object) -> None:
    if isinstance(retval, Expected):
        # It is in a cycle with Celery's frame, which keeps some 400 KB until a full collection.
        retval.__traceback__ = None
    execution = runtime.calls.pop(id(task.request), None)
    _settle_locks(task, failed=state != states.SUCCESS)
    if isinstance(execution, Delivery):
        execution.after_result(state)
    elif not is_locked(task):
        if HEADER in (headers := task.request.headers or {}):
            unreadable.free_place(task.app, {**headers, "id": task.request.id})
    elif RECEIVED in (task.request.properties or ()) and not _comes_again(task, state, retval):
        _discard(task)


def _discard(task: Task) -> None:
    """Free what is kept for a message whose task was not called, as if ``before_start`` raises."""
    request = cast(TaskRequest, task.request)
    with suppress(Exception):  # A call with no key has nothing to give up.
        Delivery(locking_of(task), request).discard()


def _comes_again(task: Task, state: str | None, retval: object) -> bool:
    if state is None:  # An exception is passing through Celery.
        return not isinstance(sys.exc_info()[1], Exception)
    return arrival.is_requeued(task, retval)


def _settle_locks(task: Task, *, failed: bool) -> None:
    """Release each `Lock` that the task has left, unless it has returned and kept a reference."""
    if not (scope := current_scope()).locks:
        return
    left = _leave_locks(scope, task.request, release=failed)
    unreachable = scope.release_unreachable(collect=bool(left) and not failed)
    caller = task.name, task.request.id
    for lock in unreachable:
        logger.error("%s[%s] left no reference to %s, so it is released", *caller, lock)
    level, what = (ERROR, "raised, so it is released") if failed else (WARNING, "returned")
    for lock in left:
        if failed or lock not in unreachable:
            logger.log(level, "%s[%s] still had %s when it %s", *caller, lock, what)


def _leave_locks(scope: ReentryScope, request: object, *, release: bool) -> list[str]:
    """Returns descriptions, since a reference would keep a `Lock` alive."""
    left = []
    for lock, acquisitions in list(scope.locks.items()):
        if own := [each for each in acquisitions if each.request is request]:
            left.append(repr(lock))
        for acquisition in own:
            acquisition.request, acquisition.is_left = None, True
            if release:
                scope.release(lock)
    return left
