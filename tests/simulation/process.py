"""A process: its own leases, renewer and timers, and the steps at which a fault can strike it."""

import math

from greenlet import getcurrent

from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._core.environment import Environment
from celery_dlock._leases.renewer import Renewer
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store
from celery_dlock.errors import BackendUnavailable
from tests.simulation.faults import DELAYS, SLOW, STALL, Fault
from tests.simulation.scheduler import Killed
from tests.simulation.store import Connection

_REQUESTS = ("read", "write")
_MISHAPS = (Fault.LOST_REQUEST, Fault.LATE_REQUEST, Fault.LOST_REPLY, Fault.SLOW_REPLY)


class Process:
    is_dead = _is_timing = False
    frozen_until = cut_off_until = 0.0
    died = math.inf

    def __init__(self, world, name, main=None):
        """A pool's child has a ``main`` process, and is frozen or cut off together with that."""
        self.world, self.name, self.scheduler = world, name, world.scheduler
        self.main, self.family = main or self, main.family if main else []
        self.family.append(self)
        #: When each freeze or outage began.
        self.stalls = main.stalls if main else []
        #: When a request failed or was slow, apart from those times.
        self.mishaps = []
        #: What each of its threads works on, if that is a call.
        self.visits = {}
        self._timers = {}
        backend = Connection(self, world.store, world.case.wake_ups)
        env = Environment(backend, self.scheduler, runtime.events, self._set_timer, self._run_apart)
        self.store = Store(env, _Renewer(self), lambda _: world.courier)

    def enter(self):
        runtime.overrides[-1] = self.store

    def step(self, kind, action, *args):
        """Do one thing that other processes can see. It is atomic."""
        world, scheduler = self.world, self.scheduler
        if self.is_dead:
            raise Killed
        visit, is_request = self.visits.get(getcurrent()), kind in _REQUESTS
        fault = world.next_step(kind, visit, self.main is not self)
        there, back = world.legs() if is_request else (0.0, 0.0)
        if fault is Fault.LATE_REQUEST:
            world.arrive_late(self, visit, action, args)
        if fault and fault not in DELAYS:
            self._before(fault, kind, visit)
        if delay := there + (DELAYS.get(fault, 0.0) if fault else world.chooser.delay()):
            scheduler.sleep(delay)
        if is_request and self.main.cut_off_until > scheduler.time:
            scheduler.sleep(0.2)
            raise BackendUnavailable("the store is away")
        result = world.carry_out(self, visit, action, args)
        if is_request:
            world.last_requests[getcurrent()] = scheduler.time
        if fault is Fault.LATE_REPLY:
            self._freeze()
        if back := back + (SLOW if fault is Fault.SLOW_REPLY else 0.0):
            scheduler.sleep(back)
        if fault is Fault.LOST_REPLY:
            raise _error(kind)
        return result

    def was_stalled(self, since, until):
        return any(began <= until and began + STALL >= since for began in self.stalls)

    def die(self):
        for process in self.family:
            process.end()

    def end(self):
        if not self.is_dead:
            self.is_dead, self.died = True, self.scheduler.time
            for visit in self.visits.values():
                visit.cut_short(self.scheduler.time)

    def thaw(self):
        """Its freeze is over."""

    def _before(self, fault, kind, visit):
        self.world.note_fault(self, fault, visit)
        if kind in _REQUESTS and fault in _MISHAPS:
            self.mishaps.append(self.scheduler.time)
            if visit and fault is not Fault.SLOW_REPLY:
                visit.missed_the_store = True
        if fault is Fault.CRASH:
            self.main.die()
            raise Killed
        if fault is Fault.CHILD_CRASH:
            self.die_alone()
            raise Killed
        if fault is Fault.FREEZE:
            self._freeze()
        elif fault is Fault.OUTAGE:
            self.stalls.append(self.scheduler.time)
            self.main.cut_off_until = self.scheduler.time + STALL
        elif fault is Fault.DUPLICATE:
            self.world.broker.deliver_again(visit.trip)
        elif fault in (Fault.LOST_REQUEST, Fault.LATE_REQUEST):
            raise _error(kind)

    def _freeze(self):
        self.stalls.append(self.scheduler.time)
        for process in self.family:
            process.frozen_until = self.scheduler.time + STALL
        self.scheduler.sleep(STALL)
        self.main.thaw()

    def _run_apart(self, name, work):
        self.scheduler.start(self, work)

    def _set_timer(self, name, seconds, function):
        """Of two timers with the same name, the earlier one stays."""
        due = self.scheduler.time + seconds
        if name not in self._timers or due < self._timers[name][0]:
            self._timers[name] = due, function
            self.scheduler.start(self, self._run_timers, seconds)

    def _run_timers(self):
        """One thread runs them all, one after another."""
        if self._is_timing:
            return
        self._is_timing = True
        while self._timers:
            name = min(self._timers, key=lambda name: self._timers[name][0])
            if self._timers[name][0] > self.scheduler.time:
                break
            self._timers.pop(name)[1]()
        self._is_timing = False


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
