"""In an eventlet worker that imports this, killing a greenlet never has to wait for it.

So Celery goes on to store the cancelled call's state, in the hub that the signal has landed in.
"""

from contextlib import suppress

from celery.concurrency.eventlet import TaskPool
from celery.worker.request import Request

_terminate, _announce = TaskPool.terminate_job, Request._announce_cancelled


def terminate(*args):
    with suppress(AssertionError):
        _terminate(*args)


def announce(request, *args, **kwargs):
    request.task.backend.client.connection_pool.disconnect()  # To connect always blocks.
    _announce(request, *args, **kwargs)


TaskPool.terminate_job, Request._announce_cancelled = terminate, announce
