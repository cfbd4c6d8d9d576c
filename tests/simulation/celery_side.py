"""Stands in for Celery's broker, its result backend and its sending."""

import json
from collections import deque
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from celery import states
from celery.backends.base import BaseBackend
from greenlet import getcurrent

from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.calls import sending
from celery_dlock._conditions.base import Parcel
from celery_dlock._core.header import HEADER


class Failed(Exception):
    """What a body raises if its call is to fail."""


class Trip(NamedTuple):
    """A message on its way to a worker."""

    message: StoredMessage
    #: When the store was last asked before it was sent, if it has come out of the store.
    woken: float | None = None
    redelivered: bool = False
    #: The package's `Woken`, if it passes no broker.
    direct: object = None


class Broker:
    """It stands in for the package's `Publisher` too. A higher priority is more urgent."""

    broker = "simulated://"
    names = (broker,)

    def __init__(self, world):
        self._world, self.ready = world, deque()
        #: How many messages were sent, through it or past it.
        self.published = 0

    def tier(self, priority):
        return -(priority or 0)

    def publish(self, message, countdown=0.0):
        trip = Trip(message, self._world.woken_at(message))
        self._world.scheduler.process.step("publish", self._put, trip, countdown)

    def deliver_again(self, trip):
        self._put(trip._replace(redelivered=True), 0.0)

    def hand_out(self):
        """Give each ready message to a worker that has a free slot."""
        workers = self._world.workers
        while self.ready and (worker := next((w for w in workers if w.has_room), None)):
            workers.append(workers.pop(workers.index(worker)))
            worker.take(self.ready.popleft())

    def _put(self, trip, countdown):
        self.published += 1
        delay = countdown + trip.message.headers[HEADER].get("delay", 0) + self._world.transit()
        self._world.later(partial(self._arrive, trip), delay)

    def _arrive(self, trip):
        self.ready.append(trip)
        self.hand_out()


class Results(BaseBackend):
    world = None

    def store_result(self, task_id, result, state, *_, **__):
        process = self.world.scheduler.process
        process.step("local", self._store, task_id, result, state)

    def get_task_meta(self, task_id, cache=True):
        if call := self.world.calls.get(task_id):
            done = datetime.fromtimestamp(call.stored, timezone.utc)
            return {"status": call.state, "result": call.result, "date_done": done}
        return self.world.shared_results[task_id]

    _get_task_meta_for = get_task_meta

    def _store(self, task_id, result, state):
        if not (call := self.world.calls.get(task_id)):
            self.world.shared_results[task_id] = {"status": state, "result": result}
            return
        visit = self.world.scheduler.process.visits.get(getcurrent())
        if visit and visit.call is call:
            visit.state = state
        if call.state != states.SUCCESS:  # As in Celery's own backends.
            call.state, call.result, call.stored = state, result, self.world.scheduler.unix_time()


class Outgoing(sending.OutgoingCall):
    world = None
    is_eager = False

    def submit(self):
        return self.send(None, lambda: False)

    def _publish(self, _):
        options, retries = self.celery_options, self.celery_options.get("retries", 0)
        headers = {"id": self.header.id, "retries": retries, HEADER: self.header.as_stored()}
        call = self.world.calls[self.header.id]
        if self.header.order and not retries:
            call.dated, call.has_read_the_clock = self.world.last_requests[getcurrent()], True
        properties = {"priority": call.priority} if call.priority else {}
        content = b"", "", ""
        if self.options.collect:  # The package reads no other body.
            headers["task"] = self.task_name
            content = json.dumps([self.args, {}, {}]).encode(), "application/json", "utf-8"
        message = StoredMessage(*content, headers, properties, "", "", "q", "q")
        if not (self.intercept and self.intercept(Parcel(message.pack(), 0, "q", (0, retries)))):
            if countdown := options.get("countdown") or 0.0:
                headers["eta"] = "later"
            # Celery tries again, with the same message.
            for _ in range(self._task.app.conf.task_publish_retry_policy["max_retries"]):
                with suppress(BrokerUnavailable):
                    self.world.broker.publish(message, countdown)
                    return self.header
            self.world.broker.publish(message, countdown)
        return self.header
