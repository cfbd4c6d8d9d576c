"""Exclusive Celery tasks: ``@app.task(base=SingletonTask)``."""

from celery_dlock._celery.beat import dedupe_beat
from celery_dlock._celery.calls.common import current_lease
from celery_dlock._celery.task import SingletonTask
from celery_dlock._celery.workflow import exclusive
from celery_dlock._controls.limit import set_limit
from celery_dlock._controls.pause import pause, resume
from celery_dlock._core.declared import Quota, Rate, Shared, Slots
from celery_dlock._holder import Holder
from celery_dlock._leases.lease import Lease
from celery_dlock._lock import AsyncLock, Lock
from celery_dlock.errors import (
    BackendUnavailable,
    ConfigurationError,
    DlockError,
    DuplicateTask,
    LockLost,
    LockNotHeld,
    LockTimeout,
    TaskSkipped,
)

__all__ = [
    "AsyncLock",
    "BackendUnavailable",
    "ConfigurationError",
    "DlockError",
    "DuplicateTask",
    "Holder",
    "Lease",
    "Lock",
    "LockLost",
    "LockNotHeld",
    "LockTimeout",
    "Quota",
    "Rate",
    "Shared",
    "SingletonTask",
    "Slots",
    "TaskSkipped",
    "current_lease",
    "dedupe_beat",
    "exclusive",
    "pause",
    "resume",
    "set_limit",
]
