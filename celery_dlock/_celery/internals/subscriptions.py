"""How Celery's Redis result backend subscribes to results, which Celery does not document.

``tests/unit/test_internals.py`` says what this relies on.
"""

import threading
from functools import cache
from typing import Any

from celery import Task


def allow_nested_unsubscribing(task: Task) -> None:
    """Celery subscribes to a result as it sends, and unsubscribes when that is garbage-collected.

    If that happens during a command, redis-py 5.3 waits for its own mutex, and the call never
    ends. That can also strike a worker as it sends errbacks. Later releases use a re-entrant mutex.
    """
    consumer: object = getattr(task.backend, "result_consumer", None)
    if hasattr(type(consumer), "_pubsub"):
        _make_reentrant(type(consumer))


@cache
def _make_reentrant(kind: Any) -> None:
    theirs = kind.cancel_for

    def cancel_for(consumer: Any, task_id: str) -> None:
        if (mutex := getattr(consumer._pubsub, "_lock", None)) and not hasattr(mutex, "_is_owned"):
            consumer._pubsub._lock = threading.RLock()
        theirs(consumer, task_id)

    kind.cancel_for = cancel_for
