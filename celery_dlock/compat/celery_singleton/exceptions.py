"""Stands in for ``celery_singleton.exceptions``."""

from celery_dlock.compat._singleton import CelerySingletonException, DuplicateTaskError

__all__ = ["CelerySingletonException", "DuplicateTaskError"]
