"""Connects the parts to a worker, in the way that its pool needs."""

import os
import select
from collections.abc import Callable

from celery import Celery

from celery_dlock._base.values import switch
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.internals import events, pools
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._celery.worker.direct.endings import Endings
from celery_dlock._celery.worker.direct.schedule import Schedule
from celery_dlock._celery.worker.direct.sender import Sender
from celery_dlock._celery.worker.direct.starter import Starter
from celery_dlock._celery.worker.inbox import Inbox
from celery_dlock._celery.worker.loop import Loop
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store


class DirectStart:
    """One app's. It does nothing until it is opened, nor for a pool that it does not know."""

    def __init__(self, app: Celery) -> None:
        self._parts: tuple[Inbox, Endings] | None = None
        self._starter: Starter | None = None
        self._reader: Loop | None = None

    def open(self, app: Celery, store: Store) -> None:
        """Before the pool forks."""
        setting = app.conf.get("dlock_direct_start")
        is_wanted = setting in (None, "") or switch("dlock_direct_start", setting)
        if not (is_wanted and store.can_park and os.name == "posix"):
            return
        inbox = Inbox()
        self._parts = inbox, Endings(runtime_of(app).publisher)
        runtime_of(app).direct = Sender(app, inbox, inbox.closed_keys)

    def resume(self, consumer: ConnectedConsumer) -> None:
        """Each time the worker has connected to its broker."""
        if self._parts is None:
            return
        self._starter = starter = self._starter or self._attach(consumer, *self._parts)
        if starter is None:
            return
        if pools.kind_of(consumer.pool) == "thread" and consumer.event_dispatcher:
            events.keep_late_events(consumer.event_dispatcher)
        starter.resume()
        if consumer.hub:  # It forgets its readers when the connection is lost.
            consumer.hub.add_reader(self._parts[0].fileno(), starter.use_free_slots)

    def pause(self) -> None:
        if self._starter:
            self._starter.pause()

    def give_back(self) -> None:
        if self._starter:
            self._starter.give_back()

    def close(self, app: Celery) -> None:
        runtime_of(app).direct = None
        if self._reader:
            self._reader.stop()
        if self._starter:
            self._starter.close()
        self._parts = self._starter = self._reader = None

    def _attach(
        self, consumer: ConnectedConsumer, inbox: Inbox, endings: Endings
    ) -> Starter | None:
        kind, hub = pools.kind_of(consumer.pool), consumer.hub
        if not (connect := _connector(consumer, kind)):
            return None
        prefetches = kind != "solo" and not consumer.app.conf.get("worker_disable_prefetch")
        queues_up = kind == "prefork" and not hub
        schedule = Schedule(consumer, prefetches=prefetches, queues_up=queues_up)
        connect(starter := Starter(consumer, inbox, endings, schedule))

        def read() -> None:
            select.select([inbox], [], [], 1)
            starter.use_free_slots()

        if not hub:  # Celery too starts requests from a thread then: those with an ETA.
            self._reader = Loop(read, 0)
        return starter


def _connector(consumer: ConnectedConsumer, kind: str) -> Callable[[Starter], object] | None:
    """What lets a starter have a slot before the backlog does."""
    pool, hub = consumer.pool, consumer.hub
    match kind:
        case "prefork" if hub and (semaphore := pools.semaphore_of(consumer.controller)):
            return lambda s: pools.offer_child_slots(semaphore, hub, s.wants_slot, s.offer_slot)
        case "prefork" if not hub and pool.putlocks:
            return lambda _: None
        case "thread":
            return lambda starter: pools.offer_thread_slots(pool, starter.offer_slot)
        case "gevent" | "eventlet":
            return lambda starter: pools.offer_green_slots(pool, starter.offer_slot)
        case "solo" if hub:
            return lambda starter: pools.after_each_event(hub, starter.use_free_slots)
    return None


def direct_start_of(app: Celery) -> DirectStart:
    return runtime.state_of(app, DirectStart)
