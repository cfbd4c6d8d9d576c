"""A task's own ``Strategy`` need not use ``task.Request``. Its requests get our hooks later."""

from collections.abc import Callable

from celery import Task
from celery.worker.request import Request

from celery_dlock._celery import internals
from celery_dlock._celery.locking import is_locked, locked_tasks
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._celery.worker.request import LockingRequest, request_class


def adopt_requests(consumer: ConnectedConsumer) -> None:
    """Before the strategies start, since each keeps the function that it gives requests to."""
    classes: dict[type[Request], type[LockingRequest]] = {}

    def adopt(request: Request, submit: Callable[[], object]) -> object:
        if is_locked(request.task) and not isinstance(request, LockingRequest):
            if (theirs := type(request)) not in classes:
                classes[theirs] = request_class(theirs, consumer)
            request.__class__ = classes[theirs]
            assert isinstance(request, LockingRequest)
            if pause := request.dlock_adopt():
                internals.submit_later(consumer, request, submit, pause)
                return None
        return submit()

    if any(_has_own_strategy(locking.task) for locking in locked_tasks(consumer.app)):
        internals.intercept_requests(consumer, adopt)


def _has_own_strategy(task: Task) -> bool:
    starters = [cls for cls in type(task).__mro__ if "start_strategy" in vars(cls)]
    return task.Strategy != Task.Strategy or len(starters) > 2  # Celery's and ours.
