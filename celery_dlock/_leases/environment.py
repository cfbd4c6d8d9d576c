from typing import NamedTuple

from celery_dlock._clock import Clock
from celery_dlock._core.events import Events
from celery_dlock.backends import Backend


class Environment(NamedTuple):
    """What leases and lines work with. A test can replace each part."""

    backend: Backend
    clock: Clock
    events: Events
