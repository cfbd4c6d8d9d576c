"""One run of one case."""

import json
import logging
import math
import os
import random
import threading
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from celery import Celery, states
from celery.exceptions import Retry
from greenlet import getcurrent

from celery_dlock import Lock, SingletonTask
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._admission.state import workers_of
from celery_dlock._admission.sweep import SWEEP_INTERVAL
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.calls import collecting, sending
from celery_dlock._celery.worker import children
from celery_dlock._celery.worker.direct.sender import Sender
from celery_dlock._controls.limit import set_limit_in
from celery_dlock._controls.pause import pause_in, resume_in
from celery_dlock._core import ids
from celery_dlock._core.header import HEADER
from celery_dlock._leases import interrupting
from celery_dlock._leases.lease import parts_of
from celery_dlock._leases.watch import Interrupted
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._leases import is_hold
from celery_dlock.errors import DlockError
from tests.simulation.celery_side import Broker, Failed, Outgoing, Results
from tests.simulation.faults import SLOW, Fault
from tests.simulation.history import Visit
from tests.simulation.process import Process
from tests.simulation.scheduler import EPOCH, Scheduler, Violation
from tests.simulation.speed import shortcuts
from tests.simulation.store import Tables
from tests.simulation.tasks import KINDS, RATES, READER, TTL
from tests.simulation.worker import Inbox, Worker, run_traced

#: A run that goes on for this long after its last call was sent will never end.
_PATIENCE = 600.0
_MOST_STEPS_FOR_A_CALL = 500


def _in_this_thread(simulated, real):
    """A renewer may still be repeating an earlier test's request, and must not change the run."""
    thread = threading.get_ident()
    return lambda *args: (simulated if threading.get_ident() == thread else real)(*args)


class Stage:
    """The app and its tasks, which every run shares."""

    world = None

    def __init__(self):
        self.app = Celery("simulation", broker="memory://", set_as_current=False)
        self.app.finalize()
        self.results, self.idle = Results(self.app), []
        self.tasks = {name: self._define(name) for name in KINDS if KINDS[name].options}
        runtime_of(self.app).direct = Sender(self.app, Inbox())

    def _define(self, name):
        def body(task, a, b, items=()):
            return self.world.body(task, b, items)

        options = {"acks_late": True, "lock_ttl": TTL, **KINDS[name].options}
        options["reject_on_worker_lost"] = options["acks_late"]
        task = self.app.task(
            body, name=name, base=SingletonTask, bind=True, shared=False, **options
        )
        task.backend = self.results
        return task

    @contextmanager
    def installed(self):
        """Everything that the package asks of the machine comes from the current run."""
        tokens = _in_this_thread(lambda size: self.world.random.randbytes(size), os.urandom)
        pauses = _in_this_thread(lambda *span: self.world.pauses.uniform(*span), random.uniform)
        pool = SimpleNamespace(
            running_requests=lambda: list(self.world.scheduler.process.running),
            is_running=lambda request: request in self.world.scheduler.process.running,
        )
        logger = logging.getLogger("celery_dlock")
        with ExitStack() as stack:
            for owner, name, value in [
                (time, "time", lambda: EPOCH + self.world.scheduler.time),
                (ids, "os", SimpleNamespace(urandom=tokens)),
                (random, "uniform", pauses),
                (sending, "uuid", lambda: self.world.next_id),
                (children, "time", SimpleNamespace(monotonic=lambda: self.world.scheduler.time)),
                (children, "internals", pool),
                (children, "is_alive", lambda request: not request.worker_pid.is_dead),
                (collecting, "run_traced", run_traced),
                (interrupting, "_arm", lambda watch, _: self.world.arm(watch)),
                (runtime, "overrides", [None]),
                (runtime, "calls", {}),
                (runtime, "started", EPOCH),
                (runtime.events, "subscribers", []),
                (logger, "disabled", True),
                *shortcuts(),
            ]:
                stack.enter_context(patch.object(owner, name, value))
            stack.callback(self.app.close)
            self.world = SimpleNamespace(scheduler=Scheduler([]))
            yield self

    def play(self, case, chooser, seed=0, tracer=None):
        """Returns the world as the run has left it, or raises a `Violation`."""
        runtime.calls.clear()
        self.world = self.results.world = world = World(self, case, chooser, seed, tracer)
        Outgoing.world = Inbox.world = world
        world.courier.publisher = world.broker
        world.run()
        return world


class World:
    def __init__(self, stage, case, chooser, seed, tracer):
        self.tasks, self.case, self.chooser, self.tracer = stage.tasks, case, chooser, tracer
        self.random, self.pauses = random.Random(seed), random.Random(seed)
        self.scheduler = Scheduler(stage.idle)
        self.store, self.broker = Tables(self.scheduler.unix_time), Broker(self)
        self.store.on_new_entry, self.store.on_expiry = self._on_park, self._on_expiry
        self.store.on_entry = self._keep_sweeping
        self.courier = runtime_of(stage.app)
        #: By thread: when the store last carried out a request of it.
        self.last_requests, self._woken = {}, {}
        self.workers = []
        self.calls, self.shared_results, self.next_id = {}, {}, ""
        self.steps, self.faults, self.expired = 0, [], []
        self._most_steps = _MOST_STEPS_FOR_A_CALL * len(case.calls)
        self._deadline = max(call.at for call in case.calls) + _PATIENCE
        self._outside = SimpleNamespace(is_dead=False, frozen_until=0.0, enter=lambda: None)
        self._sender, self._visit, self._is_sweeping = None, None, False
        if tracer:
            tracer.begin(self)

    def run(self):
        self.workers += [Worker(self, f"worker{n}") for n in range(self.case.workers)]
        if self.case.announced:
            self.store.acquire(workers_of(Broker.broker), Claim("workers", _PATIENCE))
        for number, call in enumerate(self.case.calls):
            call.id = f"call{number}"
            self.calls[call.id] = call
            self.later(partial(self._as_client, self._make, call), call.at)
        for pause in self.case.pauses:
            self.later(partial(self._as_client, self._pause, pause), pause.at)
        for override in self.case.overrides:
            self.later(partial(self._as_client, self._override, override), override.at)
        try:
            self.scheduler.run()
        except Exception as error:
            raise Violation("errors", traceback.format_exc()) from error
        finally:
            self.scheduler.stop()

    def later(self, function, delay):
        """For what no fault can strike."""
        self.scheduler.start(self._outside, function, delay)

    def next_step(self, kind, visit, in_child):
        self.steps += 1
        if self.steps > self._most_steps or self.scheduler.time > self._deadline:
            raise Violation("draining", f"the run does not end: {self.store.lists()}")
        from_broker = bool(visit and visit.trip and not visit.trip.direct)
        return self.chooser.fault(self.steps, kind, from_broker, in_child)

    def note_fault(self, process, fault, visit):
        self.faults.append((self.scheduler.time, fault))
        has_marker = fault is Fault.DUPLICATE and visit.trip.message.headers[HEADER].get("copied")
        if visit and not (has_marker or fault is Fault.SLOW_REPLY):
            visit.call.faults.append(fault)
        if self.tracer:
            self.tracer.fault(process, fault)

    def carry_out(self, process, visit, action, args):
        self._visit = visit
        return self.tracer.step(process, visit, action, args) if self.tracer else action(*args)

    def arrive_late(self, *step):
        self.later(partial(self.carry_out, *step), self.random.choice([0.005, SLOW]))

    def transit(self):
        least, most = self.case.transit
        return least + (most - least) * self.random.random()

    def legs(self):
        """How long a request takes to reach the store, and its reply to come back."""
        there = (distance := self.case.distance) and distance * self.random.uniform(0.3, 0.7)
        return there, distance - there

    def woken_at(self, message):
        """For a message that is about to be sent. See `Trip`."""
        if not (waiter := message.headers[HEADER].get("waiter")):
            return None
        woken = self._woken.setdefault(waiter, self.last_requests.get(getcurrent()))
        call = self.calls[message.headers["id"]]
        call.woken = min(call.woken, woken)
        return woken

    def replace(self, worker):
        self.workers[self.workers.index(worker)] = Worker(self, worker.name + "'")
        self.broker.hand_out()

    def arm(self, watch):
        self.scheduler.process.visits[getcurrent()].watch = watch
        return True

    def body(self, task, b, items):
        visit = self.scheduler.process.visits[getcurrent()]
        call, visit.b, visit.items = visit.call, b, items
        self._hold(task.lease)
        if visit.trip and visit.attempt < len(call.retries):
            options = {"retries": visit.attempt + 1, "countdown": call.retries[visit.attempt]}
            args, half = task.request.args, len(items) // 2
            if items and call.halves:
                visit.done, args = items[:half], (call.a, b, items[half:])
            Outgoing(task._dlock, args, {}, call.id, None, options).submit()
            raise Retry
        visit.done = items
        if call.fails:
            raise Failed(call.id)
        return call.id

    def _hold(self, lease):
        process, scheduler = self.scheduler.process, self.scheduler
        visit, parts = process.visits[getcurrent()], parts_of(lease)
        visit.asked = max(min(held.started for held in parts), visit.arrived)
        visit.fences = lease.fences
        if "own" in visit.call.kind.holds:
            visit.fences = dict.fromkeys(visit.call.holds, lease.fence)

        def start():
            visit.start = scheduler.time

        def end():
            visit.end = scheduler.time
            stored = (self.store.inspect(held.name) for held in parts)
            return all(any(t.owner == parts[0].owner for t in each) for each in stored)

        process.step("local", start)
        if visit.call.seconds > TTL and process.main is not process:  # As if it kept the GIL.
            process.frozen_until = max(process.frozen_until, scheduler.time + visit.call.seconds)
        interruption = self._spend_time(visit)
        if not process.step("local", end) and not lease.lost:
            raise Violation("loss", f"{visit} has lost its lease, and is not told")
        if interruption:
            raise interruption

    def _spend_time(self, visit):
        """Returns what has interrupted the body. Its watch is asked as often as a real one."""
        left, interval = visit.call.seconds, interrupting._INTERVAL
        try:
            while visit.watch and left > interval:
                self.scheduler.sleep(interval)
                left -= interval
                visit.watch.interrupt()
        except Interrupted as interruption:
            visit.interrupted = self.scheduler.time
            self.scheduler.sleep(visit.call.cleanup)
            return interruption
        self.scheduler.sleep(left)
        return None

    def _as_client(self, function, argument):
        if self._sender is None or self._sender.is_dead or self._sender.stalls:
            self._sender = Process(self, f"client{self.steps}")
        self.scheduler.start(self._sender, partial(function, self._sender, argument))

    def _make(self, process, call):
        visit = process.visits[getcurrent()] = Visit(call, process, self.scheduler.time)
        call.sending = self.scheduler.time
        try:
            if call.kind.is_local:
                call.visits.append(visit)
                self._call_here(call)
                call.state = visit.state = states.SUCCESS
            else:
                self._send(call)
        except (Failed, DlockError, BrokerUnavailable) as error:
            if call.kind.is_local:
                call.state, call.result = states.FAILURE, error.with_traceback(None)
        visit.left = self.scheduler.time
        del process.visits[getcurrent()]

    def _send(self, call):
        self.next_id, task = call.id, self.tasks[call.kind_name]
        call.dated = call.sending
        result = Outgoing(task._dlock, call.args, {}, None, None, {}).submit()
        call.sent, call.stand_in = self.scheduler.time, result.id if result.id != call.id else ""

    def _call_here(self, call):
        call.sent = self.scheduler.time
        if call.kind.options:
            self.tasks[call.kind_name](call.a, call.b)
        else:
            with Lock(call.a, ttl=TTL, shared=call.holds[call.a] == READER) as lease:
                self._hold(lease)

    def _pause(self, process, pause):
        with suppress(DlockError):
            pause.until = self.scheduler.time + pause.seconds - 0.001
            pause_in(process.store, pause.key, pause.seconds)
            pause.since = self.scheduler.time
            if pause.resumed_after is not None:
                self.scheduler.sleep(pause.resumed_after)
                pause.until = min(pause.until, self.scheduler.time)
                resume_in(process.store, pause.key)

    def _override(self, process, override):
        override.earliest = self.scheduler.time
        ending = partial(self._as_client, self._end_override, override)
        try:
            with suppress(DlockError):
                value = f"{override.value}/s" if override.key in RATES else override.value
                set_limit_in(process.store, override.key, value)
                override.since = self.scheduler.time
        finally:
            self.later(ending, override.seconds)

    def _end_override(self, process, override):
        """The operator tries until it has worked."""
        override.until = min(override.until, self.scheduler.time)
        try:
            with suppress(DlockError):
                set_limit_in(process.store, override.key, None)
                override.latest = self.scheduler.time
        finally:
            if override.latest == math.inf:
                self.later(partial(self._as_client, self._end_override, override), 1.0)

    def _on_park(self):
        call = self._visit.call
        call.parked = min(call.parked, self.scheduler.time)

    def _keep_sweeping(self):
        """A `Lock` that the sweep has removed comes back under the same id."""
        if self.case.sweeps and not self._is_sweeping:
            self._is_sweeping = True
            self.later(self._sweep, 0)

    def _on_expiry(self, name, row):
        if name == Name(name.key) and not is_hold(row) and row.owner != "pause":
            call = self.calls.get(json.loads(row.data or "{}").get("id"))
            # The checks have a name of their own for a key that is derived from arguments.
            self.expired += call.holds if call and "own" in call.kind.holds else [name.key]
        if self.tracer and row.owner:
            self.tracer.expiry(name, row.owner)

    def _sweep(self):
        """The workers take turns, as they do by the sweep's own lease."""
        while self.store.lists() and self.scheduler.time < self._deadline:
            self.scheduler.sleep(SWEEP_INTERVAL)
            worker = self.random.choice(self.workers)
            self.scheduler.start(worker, worker.sweep)
        self._is_sweeping = False
