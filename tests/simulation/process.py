"""A process: its own leases, renewer and timers, and the steps at which a fault can strike it."""

import math

from greenlet import getcurrent

from celery_dlock._core.environment import Environment
from celery_dlock._leases.renewer import Renewer
from celery_dlock._runtime import runtime
from celery_dlock._store import Store
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock.errors import BackendUnavailable
from tests.simulation.faults import DELAYS, STALL, Fault
from tests.simulation.scheduler import Killed
from tests.simulation.store import Connection


class Process:
    is_dead = False
    frozen_until = cut_off_until = 0.0

    def __init__(self, world, name):
        self.world, self.name, self.scheduler = world, name, world.scheduler
        #: When each freeze or outage began.
        self.stalls = []
        #: What each of its threads works on, if that is a call.
        self.visits = {}
        self._timers = {}
        backend = Connection(self, world.store, world.listeners)
        env = Environment(backend, self.scheduler, runtime.events, self._set_timer)
        self.store = Store(env, _Renewer(self), lambda _: world.broker.wake)

    def enter(self):
        runtime.overrides[-1] = self.store

    def step(self, kind, action, *args, **terms):
        """Do one thing that other processes can see. It is atomic."""
        world = self.world
        if self.is_dead:
            raise Killed
        visit = self.visits.get(getcurrent())
        fault = world.next_step(kind, visit)
        if visit and kind in ("read", "write") and fault in (Fault.LOST_REQUEST, Fault.LOST_REPLY):
            visit.missed_the_store = True
        if delay := DELAYS.get(fault) if fault else world.chooser.delay():
            self.scheduler.sleep(delay)
        elif fault:
            self._before(fault, kind, visit)
        if self.cut_off_until > self.scheduler.time and kind in ("read", "write"):
            self.scheduler.sleep(0.2)
            raise BackendUnavailable("the store is away")
        if world.tracer:
            result = world.tracer.step(self, visit, action, args, terms)
        else:
            result = action(*args, **terms)
        if fault is Fault.LATE_REPLY:
            self._freeze()
        elif fault is Fault.LOST_REPLY:
            raise _error(kind)
        return result

    def was_stalled(self, since, until):
        return any(began <= until and began + STALL >= since for began in self.stalls)

    def die(self):
        self.is_dead = True
        for visit in self.visits.values():
            visit.cut_short(self.scheduler.time)

    def _before(self, fault, kind, visit):
        self.world.note_fault(self, fault, visit)
        if fault is Fault.CRASH:
            self.die()
            raise Killed
        if fault is Fault.FREEZE:
            self._freeze()
        elif fault is Fault.OUTAGE:
            self.stalls.append(self.scheduler.time)
            self.cut_off_until = self.scheduler.time + STALL
        elif fault is Fault.DUPLICATE:
            self.world.broker.deliver_again(visit.message)
        elif fault is Fault.LOST_REQUEST:
            raise _error(kind)

    def _freeze(self):
        self.stalls.append(self.scheduler.time)
        self.frozen_until = self.scheduler.time + STALL
        self.scheduler.sleep(STALL)

    def _set_timer(self, name, seconds, function):
        """Of two timers with the same name, the earlier one stays."""
        if (earlier := self._timers.get(name)) and earlier[3]:
            if earlier[0] <= self.scheduler.time + seconds:
                return
            self.scheduler.cancel(earlier)
        self._timers[name] = self.scheduler.start(self, function, seconds)


def _error(kind):
    return (BrokerUnavailable if kind == "publish" else BackendUnavailable)("no reply")


class _Renewer(Renewer):
    """Its thread is a simulated one."""

    def __init__(self, process):
        super().__init__(process.scheduler)
        self._process, self._scheduler = process, process.scheduler
        self._next, self._is_ticking = None, False

    def _wake_by(self, moment):
        if moment < self._alarm:
            self._alarm = moment
            if self._next:
                self._scheduler.cancel(self._next)
            if not self._is_ticking:
                delay = max(moment - self._scheduler.time, 0.001)
                self._next = self._scheduler.start(self._process, self._run, delay)

    def _run(self):
        self._alarm, self._is_ticking = math.inf, True
        soonest = min(self.tick(), self._alarm)
        self._alarm, self._is_ticking = math.inf, False
        self._wake_by(soonest)
