"""Stands in for a worker: its consumer, its pool and Celery's tracer.

The pool is one of threads, or of child processes that the package's own monitor looks after.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from billiard.exceptions import WorkerLostError
from celery import states
from celery.exceptions import Ignore, Retry
from greenlet import getcurrent

from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._admission.sweep import Sweep
from celery_dlock._admission.transitions import token_in
from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.calls import postrun
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.internals.revocations import Revocations
from celery_dlock._celery.worker import children
from celery_dlock._celery.worker.direct import schedule, sender
from celery_dlock._celery.worker.direct.endings import Ending, Endings
from celery_dlock._core.header import HEADER
from celery_dlock._core.ids import token
from celery_dlock.errors import BackendUnavailable, DlockError
from tests.simulation.celery_side import Broker, Failed, Trip
from tests.simulation.history import Visit
from tests.simulation.process import Process

_RESTART = 0.5
#: Celery may notice a child's death before the package's monitor does, or long after.
_REAPING = (0.01, 0.5)


@dataclass(eq=False)
class Request:
    """What the main process has of a message that it has given to its pool."""

    trip: Trip
    task: object
    request_dict: dict
    #: The process that works on it.
    worker_pid: Process


class Inbox:
    """Takes a woken message to the worker that has woken it."""

    world = None

    def is_open_for(self, queue):
        return self.world.case.direct and isinstance(self.world.scheduler.process.main, Worker)

    def send(self, data):
        process, woken = self.world.scheduler.process, sender.read(data)
        trip = Trip(woken.message, self.world.woken_at(woken.message), direct=woken)
        process.step("local", process.main.start_directly, trip)
        return True


class Child(Process):
    def __init__(self, main, name):
        super().__init__(main.world, name, main)
        self.store.gate.lines.link.known.pass_timer = self._pass_timer

    def die_alone(self):
        self.end()
        self.main.on_death_of(self)

    def _pass_timer(self, *timer):
        self.main.store.gate.lines.advance_later(*timer)
        return True


class Worker(Process):
    def __init__(self, world, name):
        super().__init__(world, name)
        self.running, self._unacked, self._woken = [], [], []
        #: For each free slot, the process that has it.
        self._free = [self._new_slot() for _ in range(world.case.slots)]
        self._sweep, self._is_sweeping = Sweep(self.store.gate.lines, Broker.broker), False
        self._monitor, self._is_watching = children.ChildMonitor(None), False
        self._monitor.enabled = world.case.prefork

    @property
    def has_room(self):
        return self._free and not self.is_dead and self.frozen_until <= self.scheduler.time

    def take(self, trip):
        headers, process = trip.message.headers, self._free.pop(0)
        call, handover = self.world.calls[headers["id"]], trip.direct and trip.direct.handover
        own_token = token_in(headers[HEADER]["turn"]) if handover else token()
        args, revoked, content = (call.a, call.b), None, trip.message[:3]
        if trip.message.body:
            ids = (x.id for x in self.world.case.calls if x.revoked_at <= self.scheduler.time)
            args, revoked = json.loads(trip.message.body)[0], Revocations(frozenset(ids), {})
        now = self.scheduler.unix_time()
        received = (own_token, now, headers, *content, ("q",), handover, revoked)
        fields = {
            "id": call.id,
            "args": args,
            "kwargs": {},
            "headers": {},
            "retries": headers["retries"],
            "called_directly": False,
            "delivery_info": {"exchange": "", "routing_key": "q", "redelivered": trip.redelivered},
            "properties": {**trip.message.properties, RECEIVED: received},
        }
        request = Request(trip, self.world.tasks[call.kind_name], fields, process)
        self.running.append(request)
        self._unacked.append(request)
        self.scheduler.start(process, partial(self._work, request, call))
        if self._monitor.enabled and not self._is_watching:
            self._is_watching = True
            self.scheduler.start(self, self._watch, children.INTERVAL)

    def start_directly(self, trip):
        self.world.broker.published += 1
        self._woken.append(trip)
        self._use_free_slots()
        if self._woken:
            backlog = self.world.broker.ready
            patience = schedule._PATIENCE_WITH_BACKLOG if backlog else schedule._PATIENCE
            self.scheduler.start(self, partial(self._pass_on, trip), patience)

    def sweep(self):
        if not self._is_sweeping:
            self._is_sweeping = True
            with suppress(BackendUnavailable, BrokerUnavailable):
                self._sweep.run()
            self._is_sweeping = False

    def die(self):
        super().die()
        for request in self._unacked:
            if not request.trip.direct:
                self.world.broker.deliver_again(request.trip)
        self.world.later(partial(self.world.replace, self), _RESTART)

    def on_death_of(self, child):
        if child in self._free:
            self._free[self._free.index(child)] = self._new_slot()
        for request in self.running:
            if request.worker_pid is child:
                delay = self.world.random.choice(_REAPING)
                self.scheduler.start(self, partial(self._on_worker_lost, request), delay)

    def thaw(self):
        self._use_free_slots()

    def _new_slot(self):
        return Child(self, f"{self.name}.{len(self.family)}") if self.world.case.prefork else self

    def _use_free_slots(self):
        while self._woken and self.has_room:
            self.take(self._woken.pop(0))
        self.world.broker.hand_out()

    def _pass_on(self, trip):
        if any(each is trip for each in self._woken):
            self._woken.remove(trip)
            self._tell_the_broker(trip, Ending.PASSED_ON)

    def _tell_the_broker(self, trip, ending):
        self.world.broker.published -= 1
        endings = Endings(self.world.broker)
        endings.add(trip.direct, ending)
        endings.publish()

    def _watch(self):
        self._monitor.tick()
        self._is_watching = bool(self.running or self._monitor._children)
        if self._is_watching:
            self.scheduler.start(self, self._watch, children.INTERVAL)

    def _on_worker_lost(self, request):
        self._monitor.release_if_dead(request)
        self.running.remove(request)
        if request not in self._unacked:
            lost = WorkerLostError()
            request.task.backend.store_result(request.request_dict["id"], lost, states.FAILURE)
        elif request.trip.direct:
            self._unacked.remove(request)
            self._tell_the_broker(request.trip, Ending.REQUEUED)
        else:
            self._unacked.remove(request)
            self.world.broker.deliver_again(request.trip)
        self._monitor.on_failure_stored(request)
        self._free.append(self._new_slot())
        self._use_free_slots()

    def _work(self, request, call):
        task, process, now = request.task, request.worker_pid, self.scheduler.time
        visit = Visit(call, process, now, request.trip, request.request_dict["retries"])
        process.visits[getcurrent()] = visit
        call.visits.append(visit)
        if not task.acks_late:
            self._ack(request)
        task.push_request(**request.request_dict)
        try:
            if call.revoked_at <= now:
                task.backend.store_result(call.id, None, states.REVOKED)
                Delivery(task._dlock, task.request).discard()
            else:
                postrun.on_postrun(task, _trace(task, partial(task, *task.request.args)))
        finally:
            task.pop_request()
        if task.acks_late:
            process.step("local", self._ack, request)
        visit.left = self.scheduler.time
        del process.visits[getcurrent()]
        self.running.remove(request)
        self._free.append(process)
        self._use_free_slots()

    def _ack(self, request):
        self._unacked.remove(request)


def run_traced(task, request, _, body):
    """For a call that a run has collected."""
    task.push_request(**request)
    try:
        _trace(task, body)
    finally:
        task.pop_request()


def _trace(task, body):
    try:
        result, state = body(), states.SUCCESS
    except Retry:
        return states.RETRY
    except Ignore:
        return states.IGNORED
    except (Failed, DlockError, BrokerUnavailable) as error:
        result, state = error.with_traceback(None), states.FAILURE
    task.backend.store_result(task.request.id, result, state)
    return state
