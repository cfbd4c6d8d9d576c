"""Stands in for Celery: its broker, its result backend, a worker's consumer and its tracer."""

import math
from collections import deque
from contextlib import suppress
from functools import partial

from celery import states
from celery.backends.base import BaseBackend
from celery.exceptions import Ignore, Retry
from greenlet import getcurrent

from celery_dlock._celery.broker.messages import RECEIVED, StoredMessage
from celery_dlock._celery.calls import postrun, sending
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._core.header import HEADER
from celery_dlock._core.ids import token
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._waitlist.sweep import Sweep
from celery_dlock.errors import BackendUnavailable, DlockError
from tests.simulation.history import Visit
from tests.simulation.process import Process

_RESTART = 0.5


class Failed(Exception):
    """What a body raises if its call is to fail."""


class Broker:
    """It stands in for the package's `Publisher` too."""

    broker = "simulated://"

    def __init__(self, world):
        self._world, self._ready = world, deque()
        self.published = 0

    def publish(self, message, countdown=0.0):
        self._world.scheduler.process.step("publish", self._put, message, countdown)

    def wake(self, packed, wake):
        self.publish(StoredMessage.unpack(packed).amended(**wake._asdict()))

    def deliver_again(self, message):
        self._put(message._replace(properties={"redelivered": True}), 0.0)

    def hand_out(self):
        """Give each ready message to a worker that has a free slot."""
        workers = self._world.workers
        while self._ready and (worker := next((w for w in workers if w.has_room), None)):
            workers.append(workers.pop(workers.index(worker)))
            worker.take(self._ready.popleft())

    def _put(self, message, countdown):
        self.published += 1
        delay = countdown + message.headers[HEADER].get("delay", 0) + self._world.transit()
        self._world.later(partial(self._arrive, message), delay)

    def _arrive(self, message):
        self._ready.append(message)
        self.hand_out()


class Results(BaseBackend):
    world = None

    def store_result(self, task_id, result, state, *_, **__):
        process = self.world.scheduler.process
        process.step("local", self._store, task_id, result, state)

    def get_task_meta(self, task_id, cache=True):
        if call := self.world.calls.get(task_id):
            return {"status": call.state, "result": call.result}
        return self.world.shared_results[task_id]

    _get_task_meta_for = get_task_meta

    def _store(self, task_id, result, state):
        if not (call := self.world.calls.get(task_id)):
            self.world.shared_results[task_id] = {"status": state, "result": result}
            return
        if visit := self.world.scheduler.process.visits.get(getcurrent()):
            visit.state = state
        if call.state != states.SUCCESS:  # As in Celery's own backends.
            call.state, call.result = state, result


class Outgoing(sending.OutgoingCall):
    world = None
    is_eager = False

    def _publish(self, _):
        options = self.celery_options
        headers = {"id": self.header.id, "retries": options.get("retries", 0)}
        headers[HEADER] = self.header.as_stored()
        message = StoredMessage(b"", "", "", headers, {}, "", "", "q", "q")
        if not (self.intercept and self.intercept(message.pack())):
            if countdown := options.get("countdown") or 0.0:
                headers["eta"] = "later"
            try:
                self.world.broker.publish(message, countdown)
            except BrokerUnavailable:  # Celery tries again, with the same message.
                self.world.broker.publish(message, countdown)
        return self.header


class Worker(Process):
    def __init__(self, world, name):
        super().__init__(world, name)
        self._unacked, self._busy = [], 0
        self._sweep = Sweep(self.store.env, self.store.line, Broker.broker)
        self._is_sweeping = False

    @property
    def has_room(self):
        return self._busy < self.world.case.slots and self.frozen_until <= self.scheduler.time

    def take(self, message):
        self._busy += 1
        self._unacked.append(message)
        self.scheduler.start(self, partial(self._work, message))

    def sweep(self):
        if not self._is_sweeping:
            self._is_sweeping = True
            with suppress(BackendUnavailable, BrokerUnavailable):
                self._sweep.run()
            self._is_sweeping = False

    def die(self):
        super().die()
        self._busy = math.inf
        for message in self._unacked:
            self.world.broker.deliver_again(message)
        self.world.later(partial(self.world.replace, self), _RESTART)

    def _freeze(self):
        super()._freeze()
        self.world.broker.hand_out()

    def _work(self, message):
        headers, now = message.headers, self.scheduler.time
        call = self.world.calls[headers["id"]]
        task = self.world.tasks[call.kind_name]
        visit = self.visits[getcurrent()] = Visit(call, self, now, message, headers["retries"])
        call.visits.append(visit)
        if not task.acks_late:
            self._unacked.remove(message)
        received = (token(), self.scheduler.unix_time(), headers, b"", "", "", ("q",))
        task.push_request(
            id=call.id,
            args=(call.a, call.b),
            kwargs={},
            headers={},
            retries=visit.attempt,
            called_directly=False,
            delivery_info={"exchange": "", "routing_key": "q", **message.properties},
            properties={RECEIVED: received},
        )
        try:
            if call.revoked_at <= now:
                task.backend.store_result(call.id, None, states.REVOKED)
                Delivery(task._dlock, task.request).discard()
            else:
                postrun.on_postrun(task, self._trace(task, call))
        finally:
            task.pop_request()
        if task.acks_late:
            self.step("local", self._ack, message)
        visit.left = self.scheduler.time
        del self.visits[getcurrent()]
        self._busy -= 1
        self.world.broker.hand_out()

    def _trace(self, task, call):
        try:
            result, state = task(call.a, call.b), states.SUCCESS
        except Retry:
            return states.RETRY
        except Ignore:
            return states.IGNORED
        except (Failed, DlockError, BrokerUnavailable) as error:
            result, state = error.with_traceback(None), states.FAILURE
        task.backend.store_result(call.id, result, state)
        return state

    def _ack(self, message):
        self._unacked.remove(message)
