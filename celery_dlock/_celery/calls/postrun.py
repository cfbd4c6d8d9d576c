"""What is left to do once Celery has stored the result of any task, locked or not."""

from logging import ERROR, WARNING

from celery import Task, states

from celery_dlock._celery.calls import unreadable
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.locking import is_locked
from celery_dlock._celery.results import NotStarted
from celery_dlock._core.events import logger
from celery_dlock._core.header import HEADER
from celery_dlock._leases.scope import current_scope
from celery_dlock._runtime import runtime


def on_postrun(task: Task, state: str | None = None, retval: object = None, **_: object) -> None:
    if isinstance(retval, NotStarted):
        # It is in a cycle with Celery's frame, which keeps some 400 KB until a full collection.
        retval.__traceback__ = None
    execution = runtime.calls.pop(id(task.request), None)
    _settle_locks(task, failed=state != states.SUCCESS)
    if isinstance(execution, Delivery):
        execution.after_result(state)
    elif not is_locked(task) and HEADER in (headers := task.request.headers or {}):
        unreadable.free_place(task.app, {**headers, "id": task.request.id})


def _settle_locks(task: Task, *, failed: bool) -> None:
    """Release each `Lock` that the task has left if it failed, and otherwise warn of it."""
    scope = current_scope()
    for lock, acquisitions in list(scope.locks.items()):
        if not (left := [each for each in acquisitions if each.request is task.request]):
            continue
        for acquisition in left:
            acquisition.request = None
            if failed:
                scope.release(lock)
        level, what = (ERROR, "raised, so it is released") if failed else (WARNING, "returned")
        logger.log(level, "%s[%s] still had %r when it %s", task.name, task.request.id, lock, what)
