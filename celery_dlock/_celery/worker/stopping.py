"""Refuses the options that interrupt a body, in a worker whose pool can't do that."""

from celery_dlock._celery.locking import locked_tasks
from celery_dlock._celery.types import Worker
from celery_dlock.errors import ConfigurationError

#: By module, since importing them all would need gevent and eventlet.
_ABLE = {f"celery.concurrency.{name}" for name in ("prefork", "solo", "gevent", "eventlet")}


def check_pool(worker: Worker) -> None:
    if any(each.__module__ in _ABLE for each in worker.pool_cls.__mro__):
        return
    for locking in locked_tasks(worker.app):
        if locking.options.policy.cancels:
            raise ConfigurationError(
                f"task {locking.task.name}: on_conflict='cancel': the pool "
                f"{worker.pool_cls.__module__} can't interrupt a body. Use --pool=prefork, solo, "
                'gevent or eventlet, or else "coalesce"'
            )
        if locking.options.stop_on_loss:
            raise ConfigurationError(
                f"task {locking.task.name}: lock_stop_on_loss=True: the pool "
                f"{worker.pool_cls.__module__} can't interrupt a body. Use --pool=prefork, solo, "
                "gevent or eventlet, or remove the option and call current_lease().check()"
            )
