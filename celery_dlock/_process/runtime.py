"""All that a process keeps: its stores, their threads, and what it knows of each app.

`runtime` is the package's only mutable global. It starts afresh after a fork, and finishes its
work when the process exits.
"""

import atexit
import json
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

from celery_dlock._admission.couriers import FindCourier
from celery_dlock._base.clock import Clock
from celery_dlock._base.timers import Timers
from celery_dlock._core.environment import Environment
from celery_dlock._core.events import Event, Events
from celery_dlock._leases.renewer import Renewer
from celery_dlock._process.relay import Relay
from celery_dlock._process.store import Store
from celery_dlock.backends import Backend, open_backend

App = TypeVar("App")
T = TypeVar("T")
_FLUSH_PATIENCE = 2.0


class Runtime:
    def __init__(self) -> None:
        self.clock, self.events = Clock(), Events()
        #: Unix time. The process has heard of no revocation from before then.
        self.started = time.time()
        #: Stores that stand in for all others, the last one first. For tests.
        self.overrides: list[Store] = []
        #: The calls that are under way, by the ``id`` of their request.
        self.calls: dict[int, object] = {}
        #: The log has said that a `Lock` was used in an event loop.
        self.has_warned_of_loop = False
        #: The shortest TTL of each store that has been opened, by its URL.
        self.min_ttls: dict[str, float] = {}
        self._backends: dict[tuple[str, str, str], Backend] = {}
        self._stores: dict[tuple[Backend, bool], Store] = {}
        self._renewers: WeakValueDictionary[Backend, Renewer] = WeakValueDictionary()
        self._apps: WeakKeyDictionary[object, dict[object, object]] = WeakKeyDictionary()
        self._relays: list[Relay] = []
        self._last_given: Store | None = None
        self._per_process: dict[tuple[str, object], object] = {}

    def store_at(
        self,
        url: str,
        options: Mapping[str, object],
        prefix: str,
        find_courier: FindCourier,
        trusted: bool = True,
    ) -> Store:
        """Equal addresses share one backend, and so its connections."""
        spelt = json.dumps(dict(options), sort_keys=True, default=repr) if options else ""
        if (address := (url, spelt, prefix)) not in self._backends:
            self._backends.setdefault(address, open_backend(url, options, prefix))
            self.min_ttls[url] = self._backends[address].capabilities.min_ttl
        if (kind := (self._backends[address], trusted)) not in self._stores:
            self._stores.setdefault(kind, self.store_on(kind[0], find_courier, trusted))
        return self._stores[kind]

    def store_on(self, backend: Backend, find: FindCourier, trusted: bool = True) -> Store:
        renewer = self._renewers.setdefault(backend, Renewer(self.clock))
        env = Environment(
            backend,
            self.clock,
            self.events,
            set_timer=lambda *timer: self.timers.set(*timer),
            run_apart=lambda name, work: self._slow_work.set(name, 0, work),
        )
        return Store(env, renewer, find, trusted)

    def store_given(self, backend: Backend, find: FindCourier) -> Store:
        """For a backend that a user has opened. To keep more than the last would keep all alive."""
        if not ((store := self._last_given) and store.backend is backend):
            store = self._last_given = self.store_on(backend, find)
        return store

    def state_of(self, app: App, kind: Callable[[App], T]) -> T:
        """The one ``kind(app)`` of an app, a loop or an asyncio task. It must not keep it alive."""
        try:
            return cast(T, self._apps[app][kind])
        except KeyError:
            pass
        return cast(T, self._apps.setdefault(app, {}).setdefault(kind, kind(app)))

    def per_process(self, name: str, kind: Callable[[], T]) -> T:
        """The one ``kind()`` of this name. A fork makes its own."""
        known, place = self._per_process, (name, kind)
        return cast(T, known.get(place) or known.setdefault(place, kind()))

    @cached_property
    def timers(self) -> Timers:
        return Timers(self.clock)

    @cached_property
    def _slow_work(self) -> Timers:
        return Timers(self.clock)

    @cached_property
    def helpers(self) -> Executor:
        """Threads for requests that their caller can't wait for to the end."""
        return ThreadPoolExecutor(max_workers=1000, thread_name_prefix="celery_dlock")

    def relay(self, name: str, deliver: Callable[[Event], object]) -> Relay:
        self._relays.append(relay := Relay(name, deliver))
        return relay

    def flush_events(self) -> None:
        """Wait, briefly, until the events so far are delivered."""
        deadline = time.monotonic() + _FLUSH_PATIENCE
        for delivered in filter(None, [relay.when_delivered() for relay in self._relays]):
            delivered.wait(deadline - time.monotonic())

    def release_all(self) -> None:
        """No body will run again. The renewers do it, since I/O here would resume greenlets."""
        for renewer in self.renewers():
            for held in renewer.leases.copy():
                renewer.release_later(held, 0)
        self.finish()

    def finish(self) -> None:
        for renewer in self.renewers():
            renewer.finish()
        self.flush_events()

    def after_fork(self) -> None:
        """The parent's threads are gone, and its leases and queued events are its own."""
        for threads in "timers", "_slow_work", "helpers":
            vars(self).pop(threads, None)
        self._per_process = {}
        for renewer in self.renewers():
            renewer.reset()
        for relay in self._relays:
            relay.reset()

    def renewers(self) -> list[Renewer]:
        return list(self._renewers.values())


runtime = Runtime()
os.register_at_fork(after_in_child=runtime.after_fork)
atexit.register(runtime.finish)
