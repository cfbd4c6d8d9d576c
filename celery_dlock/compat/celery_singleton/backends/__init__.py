"""Stands in for ``celery_singleton.backends``."""

from celery_dlock.compat.celery_singleton.backends._choice import get_backend
from celery_dlock.compat.celery_singleton.backends.base import BaseBackend
from celery_dlock.compat.celery_singleton.backends.redis import RedisBackend

__all__ = ["BaseBackend", "RedisBackend", "get_backend"]
