"""The hand-over's invariants, under seeded interleavings with crashes.

Celery's tracer and all of our policy code run for real, over the memory backend. Each process is a
greenlet that stops before and after every call to the backend or the broker; a crash is a
greenlet that is never resumed. Time is simulated.
"""

import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import greenlet
import pytest
from celery.app.trace import build_tracer
from kombu.utils import json

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._core import ids
from celery_dlock._leases.environment import Environment
from celery_dlock._leases.renewer import Renewer
from celery_dlock._runtime import runtime
from celery_dlock._store import Store
from celery_dlock._waitlist.sweep import Sweep
from celery_dlock._waitlist.waiter import read
from celery_dlock.backends import open_backend
from tests.unit.helpers import define

TTL = 30


class Clock:
    time = 0.0

    def now(self):
        return self.time


class Threadless(Renewer):
    def _wake_by(self, moment):
        pass


class Stepped:
    """Lets another process run before and after each method call."""

    def __init__(self, real, world):
        self._real, self._world = real, world

    def __getattr__(self, name):
        member = getattr(self._real, name)
        if name == "waitlist":
            return Stepped(member, self._world)
        return self._world.stepped(member) if callable(member) else member


class World:
    def __init__(self, app, monkeypatch, seed, *, crashes, sweeps, latency=0, **options):
        self.app, self.random, self.clock = app, random.Random(seed), Clock()
        self.crashes, self.sweeps, self.latency = crashes, sweeps, latency
        self.backend = open_backend("memory://", {"clock": self.clock.now})
        self.publisher = runtime_of(app).publisher
        self.publisher.publish = self.stepped(lambda p: self.send(p.headers, p.body))
        env = Environment(Stepped(self.backend, self), self.clock, runtime.events)
        self.renewer = Threadless(self.clock)
        store = Store(env, self.renewer, lambda _: self.publisher.wake)
        self.sweeper = Sweep(env, store.line, self.publisher.broker)
        monkeypatch.setattr(runtime, "overrides", [store])
        monkeypatch.setattr(ids, "os", SimpleNamespace(urandom=self.random.randbytes))
        self.task = define(app, lambda n: self.work(n), lock_key="k", lock_ttl=TTL, **options)
        self.trace = build_tracer(self.task.name, self.task, app=app)
        self.limit = options.get("lock_limit", 1)
        self.broker, self.processes, self.dead = [], [], []
        self.running, self.runs, self.excused, self.order = set(), Counter(), Counter(), []
        self.published, self.ranks = 0, {}
        self.watch_ranks(self.backend.waitlist)

    def watch_ranks(self, waitlist):
        def park(name, id, *args, park=waitlist.park, **terms):
            parked = park(name, id, *args, **terms)
            for entry in waitlist.find(name, id):
                self.ranks.setdefault(read(entry).info.task_id, entry.rank)
            return parked

        waitlist.park = park

    def stepped(self, function):
        def step(*args, **kwargs):
            self.pause()
            result = function(*args, **kwargs)
            self.pause()
            return result

        return step

    def pause(self):
        process = greenlet.getcurrent()
        if process in self.dead:
            raise greenlet.GreenletExit
        if process.parent:
            process.parent.switch()

    def work(self, n):
        process = greenlet.getcurrent()
        self.running.add(process)
        assert len(self.running) <= self.limit, "more holders than the limit"
        self.runs[n] += 1
        self.order.append(n)
        process.ran = n
        for _ in range(self.random.randrange(8)):
            self.pause()
        self.running.discard(process)
        return n

    def call(self, n):
        header = {"v": 1, "id": self.id(n), "sending": "first", "sent": float(n + 1)}
        headers = {"id": self.id(n), "task": self.task.name, "dlock": header}
        self.send(headers, json.dumps([[n], {}, {}]))

    def id(self, n):
        return f"{self.task.name}-{n}"

    def send(self, headers, body, redelivered=False):
        delay = self.latency + headers["dlock"].get("delay", 0)
        self.broker.append((self.clock.time + delay, json.dumps(headers), body, redelivered))
        self.published += 1

    def receive(self, message):
        _, headers, body, redelivered = message
        headers, token = json.loads(headers), ids.token()
        received = (token, 0, headers, body, "application/json", "utf-8")
        route = {"exchange": "", "routing_key": "q", "redelivered": redelivered}
        request = {**headers, "properties": {RECEIVED: received}, "delivery_info": route}
        process = greenlet.greenlet(
            lambda: self.trace(headers["id"], json.loads(body)[0], {}, request)
        )
        process.message, process.token, process.ran = (headers, body), token, None
        self.processes.append(process)

    def sweep(self):
        process = greenlet.greenlet(lambda: self.sweeper.run())
        process.message, process.token, process.ran = None, "none", None
        self.processes.append(process)

    def crash(self, process):
        self.crashes -= 1
        self.processes.remove(process)
        self.dead.append(process)
        self.running.discard(process)
        self.renewer.leases -= {x for x in self.renewer.leases if x.owner.startswith(process.token)}
        self.excused[process.ran] += 1
        if process.message:  # As under acks_late.
            self.send(*process.message, redelivered=True)

    def step(self):
        """Returns false if only time can change anything."""
        ready = [message for message in self.broker if message[0] <= self.clock.time]
        if ready and len(self.processes) < 4 and (not self.processes or self.random.random() < 0.3):
            message = self.random.choice(ready[:3])
            self.broker.remove(message)
            self.receive(message)
        elif self.processes:
            process = self.random.choice(self.processes)
            if self.crashes and self.random.random() < 0.02:
                self.crash(process)
                return True
            for _ in range(self.random.choice([1, 1, 1, 12])):
                process.switch()
                if process.dead:
                    self.processes.remove(process)
                    break
            if self.sweeps and self.random.random() < 0.01:
                self.sweep()
        else:
            return False
        return True

    def settle(self):
        while self.step():
            pass

    def pass_time(self):
        self.clock.time += TTL / 4
        if self.sweeps:
            self.sweep()
        self.settle()

    def drain(self):
        self.settle()
        for _ in range(2000):
            if not (self.broker or self.backend.waitlist.names()):
                break
            self.pass_time()
        for process in self.dead:
            with suppress(Exception):
                process.throw()
        assert not self.broker, "a message never ended"
        assert not self.backend.waitlist.names(), "a waiter was never woken"

    def state(self, n):
        return self.app.backend.get_task_meta(self.id(n), cache=False)["status"]


SEEDS = range(40)
POLICIES = {
    "queue": {"on_conflict": "queue"},
    "three at once": {"on_conflict": "queue", "lock_limit": 3},
    "coalesce": {"on_conflict": "coalesce"},
}


@pytest.mark.parametrize("policy", POLICIES)
def test_with_no_crash_no_wake_up_is_lost_even_without_the_sweep(app, monkeypatch, policy):
    for seed in SEEDS:
        world = World(app, monkeypatch, seed, crashes=0, sweeps=False, **POLICIES[policy])
        for n in range(8):
            world.call(n)
        world.settle()  # Too little time passes for expiry to heal anything.
        assert not world.backend.waitlist.names(), seed
        states = [world.state(n) for n in range(8)]
        assert states == ["SUCCESS" if world.runs[n] else "REVOKED" for n in range(8)], seed
        assert set(world.runs.values()) == {1}, seed
        assert len(world.runs) == 8 if policy != "coalesce" else world.runs[7], seed
        assert world.published <= 2 * 8, seed
        assert all(name.facet.startswith("mark.") for name, _ in world.backend.scan()), seed


def test_waiters_run_in_the_order_they_joined(app, monkeypatch):
    waited = 0
    for seed in range(100):
        world = World(app, monkeypatch, seed, crashes=0, sweeps=False, on_conflict="queue")
        for n in range(8):
            world.call(n)
        world.settle()
        ranks = [world.ranks[world.id(n)] for n in world.order if world.id(n) in world.ranks]
        assert ranks == sorted(ranks), seed
        waited += len(ranks)
    assert waited > 100


@pytest.mark.parametrize("latency", [0, 3 * TTL])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_message_ends_whoever_crashes(app, monkeypatch, policy, latency):
    for seed in SEEDS:
        options = {"crashes": 4, "sweeps": True, "latency": latency, **POLICIES[policy]}
        world = World(app, monkeypatch, seed, **options)
        for n in range(8):
            world.call(n)
        world.drain()
        for n in range(8):
            may_be_skipped = policy == "coalesce" and n < 7
            assert world.state(n) == "SUCCESS" or (may_be_skipped and world.state(n) == "REVOKED")
            assert world.runs[n] <= 1 + world.excused[n], (seed, n)
        world.clock.time += world.task._dlock.results.marker_lifetime + 1
        assert list(world.backend.scan()) == [], seed


def test_a_waiter_behind_a_slow_broker_is_not_starved_by_new_arrivals(app, monkeypatch):
    for seed in range(3):
        world = World(app, monkeypatch, seed, crashes=0, sweeps=True, on_conflict="queue")
        world.latency = 5 * TTL
        for n in range(100):
            world.call(n)
            if n > 4:
                world.pass_time()
        assert all(world.runs[n] == 1 for n in range(5)), seed
        world.drain()
        assert sorted(world.order) == list(range(100)), seed
        assert world.published <= 3 * 100, seed
