"""For users of celery-once and celery-singleton: change the import, and keep the rest.

The subpackages ``celery_once`` and ``celery_singleton`` have the modules of those libraries.
"""

from celery_dlock.compat._once import AlreadyQueued
from celery_dlock.compat._singleton import CelerySingletonException, DuplicateTaskError
from celery_dlock.compat.celery_once.helpers import queue_once_key
from celery_dlock.compat.celery_once.tasks import QueueOnce
from celery_dlock.compat.celery_singleton.singleton import Singleton, clear_locks

__all__ = [
    "AlreadyQueued",
    "CelerySingletonException",
    "DuplicateTaskError",
    "QueueOnce",
    "Singleton",
    "clear_locks",
    "queue_once_key",
]
