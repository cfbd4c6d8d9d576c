"""What the runtime keeps for one app: its store and its publisher."""

import os
import weakref
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from functools import cached_property
from typing import Protocol

from celery import Celery
from celery.app import app_or_default

from celery_dlock._admission.couriers import Courier, Handover, Wake
from celery_dlock._admission.waiter import Waiter
from celery_dlock._celery import internals
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.broker.publisher import Publisher
from celery_dlock._celery.config.settings import (
    Address,
    Finder,
    address_of,
    prefix_of,
    refuse_misspelt,
)
from celery_dlock._celery.internals.settings import Snapshot
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store
from celery_dlock.errors import ConfigurationError

#: Celery reads these each time, before its settings.
_VARIABLES = ("CELERY_BROKER_WRITE_URL", "CELERY_BROKER_URL", "CELERY_RESULT_BACKEND")


class _DirectSender(Protocol):
    def takes(self, waiter: Waiter) -> bool: ...

    def send(self, waiter: Waiter, message: StoredMessage, handover: Handover | None) -> bool: ...


class AppRuntime:
    """See `Courier`."""

    def __init__(self, app: Celery) -> None:
        self._app: Celery = weakref.proxy(app)
        #: How each of the app's tasks finds its store. ``None`` is our default.
        self.finders: set[Finder | None] = set()
        #: A worker reads its settings once. Elsewhere they may still change, as in tests.
        self.pinned: Store | None = None
        #: The shorter of the worker's own two time limits.
        self.time_limit: float | None = None
        #: In a worker: takes woken messages for the worker itself to start.
        self.direct: _DirectSender | None = None
        #: The stores found so far, by what else they depend on, while the settings stay the same.
        self._found: tuple[Snapshot | None, dict[Hashable, Store]] = None, {}

    @cached_property
    def publisher(self) -> Publisher:
        return Publisher(self._app)

    def starts_here(self, waiter: Waiter) -> bool:
        return bool(self.direct and self.direct.takes(waiter))

    def wake(
        self, waiter: Waiter, message: bytes, handover: Handover | None, *, redelivered: bool
    ) -> None:
        """A call whose key is kept for it goes by the shortest way, since the key stands idle."""
        stored = StoredMessage.unpack(message).amended(**Wake.of(waiter)._asdict())
        if not (waiter.turn and self.direct and self.direct.send(waiter, stored, handover)):
            self.publisher.publish(stored.as_redelivered() if redelivered else stored)

    def address(self, finders: Collection[Finder] = ()) -> Address:
        return address_of(self._app, finders or self.finders)

    def store(self, finders: Collection[Finder] = ()) -> Store:
        if runtime.overrides:
            return runtime.overrides[-1]
        if self.pinned:
            return self.pinned
        found = self._stores()
        given = (frozenset(finders or self.finders), *map(os.environ.get, _VARIABLES))
        if not (store := found.get(given)):
            url, options, trusted = self.address(finders)
            store = runtime.store_at(url, options, prefix_of(self._app), find_courier, trusted)
            found[given] = store
        return store

    def store_at(self, url: str) -> Store:
        """The store at another URL, under this app's prefix."""
        if not (store := (found := self._stores()).get(url)):
            is_own = url == self._app.conf.get("dlock_backend_url")
            options = self.address().options if is_own else {}
            store = runtime.store_at(url, options, prefix_of(self._app), find_courier)
            found[url] = store
        return store

    def store_elsewhere(self, url: str | None, prefix: str | None) -> Store:
        """Where the app kept its locks before its settings changed. ``None`` is as they are now."""
        address = Address(url, {}) if url else self.address()
        prefix = prefix or prefix_of(self._app)
        return runtime.store_at(address.url, address.options, prefix, find_courier)

    def is_own(self, store: Store) -> bool:
        """Whether the app's settings name this store. A command may have pinned another."""
        return not self.pinned or store.backend is self.store_elsewhere(None, None).backend

    def _stores(self) -> dict[Hashable, Store]:
        snapshot, found = self._found
        if not (snapshot and snapshot.is_current(self._app)):
            snapshot = Snapshot(self._app)
            refuse_misspelt(self._app.conf)
            _, found = self._found = snapshot, {}
        return {} if snapshot.is_opaque else found


def runtime_of(app: Celery) -> AppRuntime:
    return runtime.state_of(app, AppRuntime)


def find_courier(broker: str) -> Courier | None:
    """An entry has no credentials, so only a process with an app for its broker can publish it."""
    for app in internals.active_apps():
        with suppress(KeyError, ImportError):  # An app with a transport that isn't installed.
            if internals.is_loaded(app) and broker in runtime_of(app).publisher.names:
                return runtime_of(app)
    return None


def find_app(what_matters: Callable[[Celery], object]) -> Celery:
    """The app for code outside a task. Celery's current app is known to one thread only.

    If the process has several, any will do as long as ``what_matters`` is the same for all.
    """
    if app := internals.app_of_this_thread() or internals.default_app():
        return app
    apps, candidates = list(filter(internals.has_settings, internals.active_apps())), {}
    if len(apps) == 1:
        return apps[0]
    for app in apps:
        with suppress(ConfigurationError):
            candidates[repr(what_matters(app))] = app
    if len(candidates) > 1:
        names = ", ".join(sorted(repr(app.main) for app in candidates.values()))
        raise ConfigurationError(
            f"this thread has no current Celery app, and the process has several ({names}) that "
            "lock in different places. Call set_default() on the one that Lock should use"
        )
    return candidates.popitem()[1] if candidates else app_or_default()


def find_store(app: Celery | None = None) -> Store:
    """The store of this app, or else of the process's."""
    if runtime.overrides:
        return runtime.overrides[-1]
    app = app or find_app(lambda each: (runtime_of(each).address().url, prefix_of(each)))
    return runtime_of(app).store()
