"""No parked message is lost, whoever dies and however slow the broker is."""

import os
import signal

import pytest

from celery_dlock import Lock
from tests.support.lab import Lab, outcome, stores_revocations, value
from tests.support.lines import stored
from tests.support.waiting import until

pytestmark = pytest.mark.server


@pytest.mark.parametrize(
    "point",
    [
        "before-parking",
        "after-parking",
        "before-releasing",
        "after-releasing",
        "before-publishing",
        "after-publishing",
        "before-marking",
    ],
)
def test_a_worker_killed_at_any_step_loses_nothing(new_lab, name, point):
    lab = new_lab(redeliver=True)
    task, trap = lab.t.queue_brief, lab.folder / f"trap-{point}"
    traps = {"LAB_TRAPS": "1", "LAB_WAKES_BY_BROKER": "1"}
    doomed = lab.start("--prefetch-multiplier=1", pool="threads", slots=2, environment=traps)
    results, labels = [lab.hold(task, name)], ["holder", "first", "second"]
    results += [lab.park(task, name, label) for label in labels[1:]]
    if point.endswith("parking"):
        trap.touch()
        labels[len(results) :] = ["last"]
        results.append(task.delay(name, "last"))
    else:
        # A full worker fetches nothing. On Redis, kombu loses a message that it dies fetching.
        lab.t.skip_late.delay("filler", gate="filler")
        lab.seen("filler")
        trap.touch()
        lab.open(name)
    assert doomed.process.wait(60) == -signal.SIGKILL
    assert not trap.exists()
    lab.open(name)
    lab.open("filler")
    lab.start(pool="threads", slots=2)
    assert [value(r) for r in results] == labels
    until(lambda: not stored(lab.backend) and task.holders(name) == [])
    # Whatever the dead worker had begun and not acknowledged, Celery delivers again.
    survivor = [x["label"] for x in lab.history(name, "start") if x["pid"] != doomed.process.pid]
    assert len(survivor) == len(set(survivor))
    assert set(labels) == set(lab.labels(name))


@pytest.mark.parametrize("revoke", [False, pytest.param(True, marks=stores_revocations)])
def test_waiters_go_on_in_order_after_all_workers_died(new_lab, name, revoke):
    lab = new_lab()
    first = lab.start(slots=2)
    lab.t.queue_brief.delay(name, "holder", gate="never").forget()
    lab.seen(name)
    waiters = {n: lab.park(lab.t.queue, name, n) for n in range(5)}
    if revoke:
        waiters[2].revoke()
        assert outcome(waiters.pop(2))[0] == "REVOKED"
    first.teardown()
    lab.open("never")
    lab.start(slots=2)
    assert [value(waiter) for waiter in waiters.values()] == list(waiters)
    assert [label for label in lab.labels(name) if label != "holder"] == list(waiters)


def test_waiters_go_on_when_only_the_holder_s_child_dies(lab, name):
    lab.hold(lab.t.queue, name)
    waiters = [lab.park(lab.t.queue, name, n) for n in range(3)]
    os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    assert [value(waiter) for waiter in waiters] == lab.labels(name)[1:] == [0, 1, 2]


def test_a_backlog_longer_than_a_turn_slows_the_key_and_keeps_its_order(new_lab, name):
    lab = new_lab()
    lab.start(slots=1)
    with Lock(f"res:{name}"):
        waiters = [lab.park(lab.t.queue_brief, name, n) for n in range(4)]
        lab.t.plain.delay(gate="backlog")
    until(lambda: lab.waiting(lab.t.queue, name) <= 1)  # Two turns have run out unused.
    lab.open("backlog")
    assert [value(waiter) for waiter in waiters] == lab.labels(name) == [0, 1, 2, 3]


def test_two_apps_with_their_own_brokers_share_a_key_in_order(new_lab, tmp_path, name):
    lab = new_lab()
    theirs = lab.redis.url.replace("/0", "/1")
    shared = {"dlock_backend_url": lab.redis.url, "dlock_prefix": lab.queue}
    with Lab(tmp_path, theirs, theirs, **shared) as other:
        lab.start(slots=2)
        other.start(slots=1)
        lab.hold(lab.t.queue, name)
        waiters = [x.park(x.t.queue, name, n) for n, x in enumerate([other, lab, other, lab])]
        lab.open(name)
        assert [value(waiter) for waiter in waiters] == lab.labels(name)[1:] == [0, 1, 2, 3]


def test_a_waiter_finds_its_way_back_through_a_topic_exchange(new_lab, name):
    route = {"task_default_exchange_type": "topic", "task_default_routing_key": "work.#"}
    lab = new_lab(task_default_exchange=f"topic{name}", **route)
    lab.start(slots=1)
    with Lock(f"res:{name}"):
        waiter = lab.park(lab.t.queue, name, "routed", routing_key="work.a.b")
    assert value(waiter) == "routed"
    assert lab.seen(name)["seen"]["routing_key"] == "work.a.b"


def test_a_message_of_protocol_1_waits_too(new_lab, name):
    lab = new_lab(task_protocol=1)
    lab.start(slots=1)
    with Lock(f"res:{name}"):
        waiter = lab.park(lab.t.queue, name, "old")
    assert value(waiter) == "old"
