"""Stands in for ``celery_once``."""

from celery_dlock.compat._once import AlreadyQueued
from celery_dlock.compat.celery_once.tasks import QueueOnce

__all__ = ["AlreadyQueued", "QueueOnce"]
