"""A task's own ``Strategy`` need not use ``task.Request``. Its requests get our hooks later."""

from functools import cache

from celery.worker.request import Request

from celery_dlock._celery import internals
from celery_dlock._celery.locking import is_locked
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._celery.worker.request import LockingRequest, request_class


def adopt_requests(consumer: ConnectedConsumer) -> None:
    """Before the strategies start, since each keeps the function that it gives requests to."""
    submit = consumer.on_task_request

    @cache
    def with_hooks(theirs: type[Request]) -> type[LockingRequest]:
        return request_class(theirs, consumer)

    def on_task_request(request: Request) -> None:
        if is_locked(request.task) and not isinstance(request, LockingRequest):
            request.__class__ = with_hooks(type(request))
            assert isinstance(request, LockingRequest)
            if delay := request.dlock_adopt():
                return internals.submit_later(consumer, request, delay)
        return submit(request)

    consumer.on_task_request = on_task_request
