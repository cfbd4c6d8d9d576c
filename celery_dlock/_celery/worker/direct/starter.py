"""The main process's side: gives woken messages to Celery, or else to the broker."""

import threading
import time
from collections.abc import Callable

from kombu import Message

from celery_dlock._celery import internals
from celery_dlock._celery.broker import source
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._celery.worker.direct import sender, seniority
from celery_dlock._celery.worker.direct.endings import Ending, Endings, Woken
from celery_dlock._celery.worker.direct.message import DirectMessage
from celery_dlock._celery.worker.direct.schedule import Schedule
from celery_dlock._celery.worker.inbox import Inbox
from celery_dlock._celery.worker.loop import Loop
from celery_dlock._core.events import logger

_INTERVAL = 0.25
#: While a message waits for a slot.
_SHORT_INTERVAL = 0.005


class Starter:
    """Any thread may call it. Only `give_back` and its own thread wait for the broker."""

    def __init__(
        self, consumer: ConnectedConsumer, inbox: Inbox, endings: Endings, schedule: Schedule
    ) -> None:
        self._consumer, self._inbox, self._endings = consumer, inbox, endings
        self._schedule, self._lock = schedule, threading.Lock()
        #: Celery's entry for messages, while the worker is connected.
        self._handle: Callable[[Message], object] | None = None
        self._driver = ""
        #: The loop comes back soon, since a message waits for a slot.
        self._is_watching = False
        #: Those that Celery has been given.
        self._unacknowledged: set[DirectMessage] = set()
        self._looked_at_backlog = 0.0
        self._loop = Loop(self._tick, _INTERVAL)

    def resume(self) -> None:
        self._requeue_forgotten(may_start=True)
        self._driver = self._consumer.connection.transport.driver_type
        self._handle = self._consumer.create_task_handler()
        self._inbox.open_for(self._queues())

    def pause(self) -> None:
        self._handle = None
        self._inbox.open_for(())
        self._loop.tick_now()

    def give_back(self) -> None:
        """Once the pool has stopped, the broker gets the messages that have not ended."""
        self.close()
        self._requeue_forgotten(may_start=False)
        self._tick()

    def close(self) -> None:
        self._loop.stop()
        self.pause()

    def wants_slot(self) -> bool:
        with self._lock:
            self._receive()
            waiting = bool(self._schedule.waiting)
        self._watch_the_waiting()
        return waiting

    def offer_slot(self) -> bool:
        """A slot has come free, and the backlog gets it unless a message is started now."""
        has_started = self._start_one(offered=True)
        self._watch_the_waiting()
        return has_started

    def use_free_slots(self) -> None:
        while self._start_one(offered=False):
            pass
        self._watch_the_waiting()

    def _watch_the_waiting(self) -> None:
        if self._schedule.waiting and not self._is_watching:
            self._is_watching = True
            self._loop.tick_now()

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
            logger.exception("Could not start a call of %s", message.woken.task_name)
            message.requeue()
        return True

    def _receive(self) -> None:
        for data in self._inbox.receive():
            woken = sender.read(data)
            if not ((message := self._message(woken)) and self._schedule.add(message)):
                self._endings.add(woken, Ending.PASSED_ON)
                self._loop.tick_now()

    def _message(self, woken: Woken) -> DirectMessage | None:
        consumer, queue = self._consumer, woken.message.queue
        reader, task = consumer.task_consumer, consumer.app.tasks.get(woken.task_name)
        if task is None or queue not in self._queues():
            return None
        if task.acks_late and self._driver not in ("redis", *source.ACT_ON_REJECTIONS):
            return None  # Only the broker knows what it does with a rejected message.
        origin = source.describe(consumer.app, reader, queue, self._driver)
        return DirectMessage(woken, origin, reader.accept, self._end)

    def _queues(self) -> list[str]:
        reader = self._consumer.task_consumer
        reading = reader and self._handle and not internals.is_stopping()
        return [queue.name for queue in reader.queues] if reading else []

    def _end(self, message: DirectMessage, ending: Ending) -> None:
        if ending is Ending.REJECTED and self._driver not in source.ACT_ON_REJECTIONS:
            ending = Ending.ACKNOWLEDGED
        self._unacknowledged.discard(message)
        if ending is not Ending.ACKNOWLEDGED:
            self._endings.add(message.woken, ending)
            self._loop.tick_now()

    def _requeue_forgotten(self, *, may_start: bool) -> None:
        """As it disconnects, Celery drops the requests that it expects a broker to redeliver."""
        for message in self._unacknowledged.copy():
            if not message.is_running:
                is_unused = not (may_start or message.has_started)
                self._end(message, Ending.PASSED_ON if is_unused else Ending.REQUEUED)

    def _tick(self) -> float | None:
        with self._lock:
            self._inbox.open_for(queues := self._queues())
            self._receive()
            for message in self._schedule.give_up(queues):
                self._endings.add(message.woken, Ending.PASSED_ON)
            waiting = self._is_watching = bool(self._schedule.waiting)
            if waiting:
                self._inbox.wake_reader()
        self._endings.publish()
        if time.monotonic() - self._looked_at_backlog >= _INTERVAL:
            self._looked_at_backlog = time.monotonic()
            self._inbox.closed_keys.replace(seniority.keys_in_backlog(_INTERVAL))
        return _SHORT_INTERVAL if waiting else None
