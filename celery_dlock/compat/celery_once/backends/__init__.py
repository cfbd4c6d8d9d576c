"""Stands in for ``celery_once.backends``."""

from celery_dlock.compat.celery_once.backends.file import File
from celery_dlock.compat.celery_once.backends.redis import Redis

__all__ = ["File", "Redis"]
