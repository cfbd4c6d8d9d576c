"""Readers and writers, slots, rates and pauses."""

import os
import signal
import time

import pytest

from celery_dlock import Lock, pause, resume
from celery_dlock._core.needs import Need
from tests.support.lab import value
from tests.support.lines import waiting
from tests.support.waiting import until

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def broker():
    return None


def send_to_wait(lab, need, task, *args, **kwargs):
    before = len(waiting(lab.backend, need.key))
    result = task.delay(*args, **kwargs)
    until(lambda: len(waiting(lab.backend, need.key)) > before, what=lab.logs)
    return result


def test_readers_overlap_and_a_writer_runs_after_those_admitted(redis_lab, name):
    """Of two workers, one whose slots both readers fill could prefetch the next call."""
    lab, key = redis_lab(), Need(f"res:{name}")
    lab.start(slots=3)
    for _ in range(2):
        lab.hold(lab.t.reader, name)
    writer = send_to_wait(lab, key, lab.t.queue, name, "writer", seconds=0.1)
    later = [send_to_wait(lab, key, lab.t.reader, name, "later", gate=f"{name}2") for _ in range(2)]
    holders = Lock(key.key, backend=lab.backend).holders()
    assert [holder.state for holder in holders] == ["shared", "shared"]
    lab.open(name)
    lab.seen(name, count=5)  # Both of the later readers are in their bodies at once.
    lab.open(f"{name}2")
    assert [value(result) for result in (writer, *later)] == ["writer", "later", "later"]
    events = [(line["event"], line["label"]) for line in lab.history(name)]
    assert events[4:6] == [("start", "writer"), ("end", "writer")]


@pytest.mark.parametrize("limit", [1, 2])
def test_no_reader_runs_beside_another_kind_of_holder(lab, name, limit):
    with Lock(f"res:{name}", limit=limit):
        reader = send_to_wait(lab, Need(f"res:{name}"), lab.t.reader, name, "reader")
    assert value(reader) == "reader"
    with Lock(f"res:{name}", shared=True):
        writer = lab.park(lab.t.queue_two if limit > 1 else lab.t.queue, name, "writer")
    assert value(writer) == "writer"


def test_one_for_each_customer_and_two_overall(lab, name):
    customers = [f"{name}{n}" for n in range(4)]
    results = [lab.t.one_of_two.delay(c, other=name, seconds=0.05) for c in customers * 3]
    for result in results:
        value(result)
    assert [lab.most_at_once(customer) for customer in customers] == [1] * 4
    events = sorted((x["at"], x["event"]) for c in customers for x in lab.history(c))
    running = [
        sum(1 if e == "start" else -1 for _, e in events[: n + 1]) for n in range(len(events))
    ]
    assert max(running) == 2


def test_a_function_gives_the_needs_and_a_dead_child_s_are_released(lab):
    lab.hold(lab.t.by_plan, "p")  # One slot.
    waiter = send_to_wait(lab, Need("res:p"), lab.t.by_plan, "p", "next")
    os.kill(lab.seen("p")["pid"], signal.SIGKILL)
    until(waiter.ready, timeout=20)  # Its TTL is 30 s.
    assert value(waiter) == "next"


def test_starts_are_spaced_after_a_burst(lab, name):
    results = [lab.t.five_a_second.delay(name, n) for n in range(8)]
    assert [value(result) for result in results] == list(range(8))
    starts = [line["at"] for line in lab.history(name, "start")]
    # A body notes its time a little after its start was counted, by however long it was put off.
    assert starts[-1] - starts[0] > (len(starts) - 2) * 0.2 - 0.15


def test_a_call_that_lacks_a_slot_spends_no_rate_and_holds_no_key(lab, name):
    with Lock(f"db:{name}"):
        waiter = send_to_wait(lab, Need(f"db:{name}"), lab.t.hourly, name, "first", other=name)
        assert lab.t.hourly.holders(name) == []
    assert value(waiter) == "first"
    send_to_wait(lab, Need.rate(f"api:{name}"), lab.t.hourly, name, "in an hour", other=name)
    assert Lock(f"db:{name}").holders() == []


def test_one_tenant_s_backlog_delays_no_other(lab, name):
    slots, a, b = Need(f"db:{name}"), f"{name}a", f"{name}b"
    with Lock(slots.key):
        for n in range(60):
            lab.t.tenant.delay(a, n, other=name)
        until(lambda: len(waiting(lab.backend, slots.key)) == 60)
        other = send_to_wait(lab, slots, lab.t.tenant, b, "b", other=name)
        send_to_wait(lab, slots, lab.t.tenant, a, "last", other=name)
    assert value(other) == "b"
    assert len(lab.labels(a)) == 1


@pytest.mark.parametrize(
    ("task", "key"),
    [("skip_shared", "res"), ("queue_two", "res"), ("reader", "res"), ("five_a_second", "api")],
)
def test_a_pause_holds_calls_back_under_any_policy(lab, name, task, key):
    pause(f"{key}:{name}", 600)
    pause(f"{key}:{name}", 0.001)  # It never shortens a pause.
    result = getattr(lab.t, task).delay(name, "runs")
    lab.logged(result, "parked")
    assert (result.state, lab.history(name)) == ("RETRY", [])
    resume(f"{key}:{name}")
    assert value(result) == "runs"


def test_a_pause_lets_a_running_call_go_on_and_ends_by_itself(lab, name):
    holder = lab.hold(lab.t.queue, name)
    waiter = lab.park(lab.t.queue, name, "after")
    paused = time.monotonic()
    pause(f"res:{name}", "1")
    lab.open(name)
    assert (value(holder), value(waiter)) == ("holder", "after")
    assert not lab.seen(name, "end")["lost"]
    assert lab.seen(name, count=2)["at"] - paused > 0.99


def test_a_pause_loses_nothing_through_a_restart(redis_lab, name):
    lab = redis_lab()
    first = lab.start(slots=1)
    pause(f"res:{name}", 600)
    results = [lab.park(lab.t.queue, name, n) for n in range(3)]
    first.teardown()
    lab.start(slots=1)
    assert value(lab.t.echo.delay("up")) == "up"
    assert (lab.history(name), len(waiting(lab.backend, f"res:{name}"))) == ([], 3)
    resume(f"res:{name}")
    assert [value(result) for result in results] == lab.labels(name) == [0, 1, 2]
