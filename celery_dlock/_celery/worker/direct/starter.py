"""The main process's side: gives woken messages to Celery, or else to the broker."""

import threading
from collections.abc import Callable

from kombu import Message

from celery_dlock._celery import internals
from celery_dlock._celery.broker import source
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._celery.worker.direct import sender
from celery_dlock._celery.worker.direct.copies import Copies, Copy, Ending
from celery_dlock._celery.worker.direct.inbox import Inbox
from celery_dlock._celery.worker.direct.message import DirectMessage
from celery_dlock._celery.worker.direct.schedule import Schedule
from celery_dlock._celery.worker.loop import Loop
from celery_dlock._core.events import logger

_INTERVAL = 0.25
#: While a message waits for a slot.
_SHORT_INTERVAL = 0.005


class Starter:
    """Any thread may call it. Only `close` and its own thread wait for the store or the broker."""

    def __init__(
        self, consumer: ConnectedConsumer, inbox: Inbox, copies: Copies, schedule: Schedule
    ) -> None:
        self._consumer, self._inbox, self._copies = consumer, inbox, copies
        self._schedule, self._lock = schedule, threading.Lock()
        #: Celery's entry for messages, while the worker is connected.
        self._handle: Callable[[Message], object] | None = None
        self._driver = ""
        #: Those that Celery has been given.
        self._unacknowledged: set[DirectMessage] = set()
        self._loop = Loop(self._tick, _INTERVAL)

    def resume(self) -> None:
        self._requeue_forgotten()
        self._driver = self._consumer.connection.transport.driver_type
        self._handle = self._consumer.create_task_handler()
        self._inbox.open_for(self._queues())

    def pause(self) -> None:
        self._handle = None
        self._inbox.open_for(())
        self._loop.tick_now()

    def close(self) -> None:
        """Once the pool has stopped."""
        self._loop.stop()
        self.pause()
        self._requeue_forgotten()
        self._tick()

    def wants_slot(self) -> bool:
        with self._lock:
            self._receive()
            return bool(self._schedule.waiting)

    def offer_slot(self) -> bool:
        """A slot has come free, and the backlog gets it unless a message is started now."""
        return self._start_one(offered=True)

    def use_free_slots(self) -> None:
        while self._start_one(offered=False):
            pass

    def _start_one(self, *, offered: bool) -> bool:
        with self._lock:
            self._receive()
            handle = self._handle
            if not (handle and self._schedule.waiting) or internals.is_stopping():
                return False
            if (message := self._schedule.next(offered=offered)) is None:
                return False
            self._unacknowledged.add(message)
        try:
            handle(message)
        except Exception:  # Through the broker, Celery deals with it in its own way.
            logger.exception("Could not start a call of %s", message.copy.task_name)
            message.requeue()
        return True

    def _receive(self) -> None:
        for data in self._inbox.receive():
            copy = sender.read(data)
            self._copies.keep(copy)
            if not ((message := self._message(copy)) and self._schedule.add(message)):
                self._copies.end(copy, Ending.PASSED_ON)
            self._loop.tick_now()

    def _message(self, copy: Copy) -> DirectMessage | None:
        consumer, queue = self._consumer, copy.message.queue
        reader, task = consumer.task_consumer, consumer.app.tasks.get(copy.task_name)
        if task is None or queue not in self._queues():
            return None
        if task.acks_late and self._driver not in ("redis", *source.ACT_ON_REJECTIONS):
            return None  # Only the broker knows what it does with a rejected message.
        origin = source.describe(consumer.app, reader, queue, self._driver)
        return DirectMessage(copy, origin, reader.accept, self._end)

    def _queues(self) -> list[str]:
        reader = self._consumer.task_consumer
        reading = reader and self._handle and not internals.is_stopping()
        return [queue.name for queue in reader.queues] if reading else []

    def _end(self, message: DirectMessage, ending: Ending) -> None:
        if ending is Ending.REJECTED and self._driver not in source.ACT_ON_REJECTIONS:
            ending = Ending.ACKNOWLEDGED
        self._unacknowledged.discard(message)
        self._copies.end(message.copy, ending)
        self._loop.tick_now()

    def _requeue_forgotten(self) -> None:
        """As it disconnects, Celery drops the requests that it expects a broker to redeliver."""
        for message in self._unacknowledged.copy():
            if not message.is_running:
                message.requeue()

    def _tick(self) -> float | None:
        with self._lock:
            self._inbox.open_for(queues := self._queues())
            self._receive()
            for message in self._schedule.give_up(queues):
                self._copies.end(message.copy, Ending.PASSED_ON)
            if waiting := bool(self._schedule.waiting):
                self._inbox.wake_reader()
        self._copies.tend()
        return _SHORT_INTERVAL if waiting else None
