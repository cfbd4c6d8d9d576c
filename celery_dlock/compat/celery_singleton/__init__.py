"""Stands in for ``celery_singleton``."""

from celery_dlock.compat._singleton import DuplicateTaskError
from celery_dlock.compat.celery_singleton.singleton import Singleton, clear_locks

__all__ = ["DuplicateTaskError", "Singleton", "clear_locks"]
