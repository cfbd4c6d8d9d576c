"""`Lock` and `AsyncLock`: the same keys as tasks use, for code that is not a task."""

from celery_dlock._lock.asynchronous import AsyncLock
from celery_dlock._lock.threaded import Lock

__all__ = ["AsyncLock", "Lock"]
