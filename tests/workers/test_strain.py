"""The line under strain: kills, a distant store, short-lived children, many or large calls."""

import json
import os
import signal
import time

import pytest

from celery_dlock import Lock, TaskSkipped
from celery_dlock._admission.sweep import Sweep
from celery_dlock._celery.app import runtime_of
from tests.support.lab import outcome, value
from tests.support.lines import stored
from tests.support.proxy import Proxy
from tests.support.servers import Redis
from tests.support.waiting import until

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def broker():
    return None


def test_a_need_may_have_the_name_of_its_task(lab, name):
    results = [lab.t.export.delay(name, n, seconds=0.1) for n in range(3)]
    assert [value(result) for result in results] == [0, 1, 2]
    assert lab.most_at_once(name) == 1
    assert all(lab.logs().count(f"[{result.id}] received") <= 2 for result in results)


def test_only_the_last_of_several_large_calls_runs(lab, name):
    lab.hold(lab.t.coalesce, name, other="x" * 200_000)
    second, third = (lab.t.coalesce.delay(name, n, other="x" * 200_000) for n in (2, 3))
    assert type(outcome(second)[1]) is TaskSkipped
    lab.open(name)
    assert (value(third), lab.labels(name)) == (3, ["holder", 3])


@pytest.mark.parametrize("size", [10**6, 16 * 2**20 - 1000])
def test_a_large_call_keeps_its_place(lab, name, size):
    lab.hold(lab.t.queue, name)
    results = [lab.park(lab.t.queue, name, 0, kwargs={"other": "x" * size})]
    results += [lab.park(lab.t.queue, name, n) for n in range(1, 4)]
    lab.open(name)
    assert [value(result) for result in results] == lab.labels(name)[1:] == [0, 1, 2, 3]


@pytest.mark.parametrize("task", ["coalesce", "debounced"])
def test_a_call_that_is_older_than_one_that_has_run_is_skipped(lab, name, task, monkeypatch):
    task = getattr(lab.t, task)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() + 3600)  # Its sender's clock.
        older, deliver_older = lab.capture(task, name, "older")
    assert value(task.delay(name, "newer")) == "newer"
    deliver_older()
    assert (type(outcome(older)[1]), lab.labels(name)) == (TaskSkipped, ["newer"])


def test_one_sweep_sends_all_waiters_that_reach_their_longest_wait_together(redis_lab, name):
    lab = redis_lab()
    with Lock(f"res:{name}"):
        for n in range(1500):
            lab.t.ordered_impatient.apply_async((name, n), ignore_result=True)
        last = time.time()
        until(lambda: time.time() > last + 1)
        Sweep(runtime_of(lab.app).store().gate.lines, "broker").run()
        sent = map(json.loads, lab.redis.client.lrange(lab.queue, 0, -1))
        assert len({message["headers"]["id"] for message in sent}) == 1500


def test_a_worker_that_is_killed_while_it_shuts_down_loses_no_waiter(redis_lab):
    lab = redis_lab()
    keys, worker = [f"key{n}" for n in range(4)], lab.start(slots=2)
    locks = [Lock(f"res:{key}") for key in keys]
    for lock in locks:
        lock.acquire()
    for key in keys:
        for n in range(30):
            lab.t.queue_short.delay(key, n, seconds=0.03).forget()
    until(lambda: len(stored(lab.backend)) == 120)
    for lock in locks:
        lock.release()

    def started():
        return {(key, label) for key in keys for label in lab.labels(key)}

    for count in 10, 45, 80:
        until(lambda count=count: len(started()) > count)
        os.kill(worker.process.pid, signal.SIGTERM)
        time.sleep(0.1)
        worker.teardown()
        worker = lab.start(slots=2)
    until(lambda: len(started()) == 120 and not stored(lab.backend), what=lab.logs)


def starts_at_a_rate(lab, task, name, count):
    results = [task.delay(name, n) for n in range(count)]
    assert [value(result) for result in results] == list(range(count))
    return [line["at"] for line in lab.history(name, "start")]


def test_a_rate_holds_when_the_store_is_far_away(redis_lab, name):
    with Redis() as store, Proxy(store.port) as proxy:
        lab = redis_lab(dlock_backend_url=f"redis://127.0.0.1:{proxy.port}/0")
        lab.start(slots=3)
        proxy.delay = 0.014  # In each direction.
        starts = starts_at_a_rate(lab, lab.t.ten_a_second, name, 30)
    # A body notes its time a little after its start was counted.
    assert starts[-1] - starts[0] > 29 * 0.1 - 0.15


def test_a_rate_goes_on_when_each_child_runs_one_task(redis_lab, name):
    lab = redis_lab(worker_max_tasks_per_child=1)
    lab.start(slots=2)
    starts = starts_at_a_rate(lab, lab.t.five_a_second, name, 7)
    assert starts[-1] - starts[0] > 5 * 0.2 - 0.15
