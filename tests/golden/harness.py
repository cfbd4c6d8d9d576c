"""All that the golden traces know of the package's private modules.

When those are moved or renamed, this file changes and no other one here does.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from celery_dlock._celery import app as site
from celery_dlock._celery.broker.publisher import find_publisher
from celery_dlock._celery.calls import delivery
from celery_dlock._celery.worker import steps as worker
from celery_dlock._core import events
from celery_dlock._leases.locker import Locker
from celery_dlock._leases.renewer import Renewer


class _Renewer(Renewer):
    def _wake_by(self, moment):
        """There is no thread to wake."""


class Harness:
    """Does on demand what the package does on its threads."""

    def __init__(self):
        self._renewer, self._loops = _Renewer(), []

    @contextmanager
    def installed(self, store, on_event):
        """Every lock goes to ``store``, and each event to ``on_event`` as it happens."""
        site.overrides.append(site.Site(Locker(store, find_publisher, self._renewer)))
        events.subscribers.append(on_event)
        try:
            with patch.object(worker, "_Loop", self._loop):
                yield
        finally:
            events.subscribers.remove(on_event)
            site.overrides.pop()

    def renew(self):
        """Renew leases and repeat failed calls. Returns the seconds until more is due."""
        return self._renewer.tick() - self._renewer.now()

    def stop_renewing(self):
        """As if the process that holds the leases had died or frozen."""
        self._renewer.reset()

    def set_worker_start(self, unix_time):
        delivery._STARTED = unix_time

    def sweep(self):
        self._loops[0]()

    def monitor_children(self):
        self._loops[2]()

    def _loop(self, tick, interval):
        self._loops.append(tick)
        return SimpleNamespace(woken=SimpleNamespace(set=lambda: None))
