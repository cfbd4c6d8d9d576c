"""Waiting in turn, and coalescing."""

from urllib.parse import urlsplit

import pytest
from celery import chain, chord

from celery_dlock import ConfigurationError, Lock, TaskSkipped
from celery_dlock._admission.state import ASIDE
from celery_dlock.backends import Name
from celery_dlock.backends._step import Batch, Put, Read, Step
from tests.support.lab import outcome, value
from tests.support.lines import stored, waiting
from tests.support.waiting import until

pytestmark = pytest.mark.server


def test_waiters_run_in_order_and_hold_no_slot(lab, name):
    lab.hold(lab.t.queue, name)
    waiters = [lab.park(lab.t.queue, name, n) for n in range(10)]
    assert value(lab.t.echo.delay("a slot is free")) == "a slot is free"
    lab.open(name)
    assert [value(waiter) for waiter in waiters] == list(range(10))
    assert lab.labels(name) == ["holder", *range(10)]
    assert lab.most_at_once(name) == 1


def test_a_hundred_tasks_run_once_each_for_two_messages_each(lab, name):
    results = [lab.t.queue.delay(name, n, seconds=0.02) for n in range(100)]
    assert [value(result) for result in results] == list(range(100))
    assert sorted(lab.labels(name)) == list(range(100))
    assert lab.most_at_once(name) == 1
    logs = lab.logs()
    assert 100 < sum(logs.count(f"[{result.id}] received") for result in results) <= 200
    fences = [line["fences"][f"res:{name}"] for line in lab.history(name, "start")]
    assert fences == sorted(set(fences))


def test_a_lock_wakes_the_waiters_as_it_releases(lab, name):
    with Lock(f"res:{name}"):
        waiter = lab.park(lab.t.queue, name, "waiter", name)
    assert [holder.task_id for holder in lab.t.queue.holders(name)] == [waiter.id]
    lab.open(name)
    assert value(waiter) == "waiter"


def test_waiters_complete_their_workflows(lab, name):
    t = lab.t
    lab.hold(t.queue, name)
    chained = chain(t.queue.s(name, "a"), t.echo.s(), t.queue.si(name, "b"))()
    joined = chord([t.queue.s(name, n) for n in range(3)], t.echo.s())()
    until(lambda: lab.waiting(t.queue, name) == 4)
    lab.open(name)
    assert (value(chained), value(joined)) == ("b", [0, 1, 2])


def test_a_revoked_or_expired_waiter_never_runs(lab, name):
    with Lock(f"res:{name}"):
        revoked = lab.park(lab.t.queue, name, "revoked")
        last = lab.park(lab.t.queue, name, "last")
        expired = lab.t.queue.apply_async((name, "expired"), expires=2)
        assert len(lab.app.control.revoke(revoked.id, reply=True, limit=2, timeout=30)) == 2
        assert outcome(expired)[0] == "REVOKED"  # While the key is still held.
    assert value(last) == "last"
    assert lab.app.AsyncResult(revoked.id).state == "REVOKED"
    assert lab.labels(name) == ["last"]


def test_a_woken_message_that_is_lost_delays_the_key_by_one_turn(lab, name):
    with Lock(f"res:{name}"):
        lab.park(lab.t.queue_brief, name, "lost", queue=f"{lab.queue}.other")
        last = lab.park(lab.t.queue_brief, name, "last")
        lab.app.control.cancel_consumer(f"{lab.queue}.other", reply=True, limit=2, timeout=30)
    try:
        assert value(last) == "last"
    finally:
        lab.app.control.add_consumer(f"{lab.queue}.other", reply=True, limit=2, timeout=30)
    lab.seen(name, "end", count=2)  # It was only slow, and needs no turn to run.


def test_a_woken_message_that_arrives_twice_runs_once(lab, name):
    with Lock(key := f"res:{name}"):
        waiter = lab.park(lab.t.queue, name, "real")
        deliver_again = lab.copier_of(waiting(lab.backend, key)[0])
    deliver_again()
    lab.logged(waiter, "dropped")
    assert value(waiter) == "real"
    assert lab.labels(name) == ["real"]


def test_a_reused_task_id_runs_again(lab, name):
    for count in (1, 2):
        with Lock(f"res:{name}"):
            result = lab.park(lab.t.queue, name, count, task_id=name)
        lab.logged(result, "succeeded", count)
    assert lab.labels(name) == [1, 2]


def test_starts_are_a_minimum_hold_apart(lab, name):
    results = [lab.t.held_briefly.delay(name, n) for n in range(3)]
    assert [value(result) for result in results] == [0, 1, 2]
    first, second, third = (x["fences"][f"res:{name}"] for x in lab.history(name, "start"))
    assert min(second - first, third - second) > 0.99e6  # On Redis a fence is in microseconds.


def test_a_message_too_large_to_park_fails_at_once(lab, name):
    with Lock(f"res:{name}"):
        large = lab.t.queue.delay(name, "large", other="x" * lab.backend.largest_message)
        state, error = outcome(large)
    assert (state, type(error)) == ("FAILURE", ConfigurationError)
    assert "Pass an id instead" in str(error)


def test_a_damaged_entry_is_kept_and_blocks_no_one(lab, name, caplog):
    with Lock(key := f"res:{name}"):
        damaged, last = (lab.park(lab.t.queue, name, label) for label in ("damaged", "last"))
        waiter = waiting(lab.backend, key)[0]
        lab.replace_message(waiter, "{}")
        garbage = Put(waiter.lines[0], "aa", "", "no waiter", 0, "zero")
        lab.backend.apply(Step([Batch((), [garbage])]))
    assert value(last) == "last"
    (aside,) = lab.backend.apply(Step(reads=[Read(Name(key, ASIDE), count=9)])).found
    assert [row.data for row in aside.rows] == ["no waiter"]
    assert damaged.id in [waiter.task_id for waiter in stored(lab.backend)]
    until(lambda: (lab.logs() + caplog.text).count(f"on key {key!r} is kept aside") == 2)


def test_a_parked_message_has_no_broker_password(lab, name):
    with Lock(key := f"res:{name}"):
        result = lab.park(lab.t.queue, name)
        (waiter,) = waiting(lab.backend, key)
        data = waiter.dump() + lab.message_of(waiter).decode()
    assert urlsplit(lab.config["broker_url"]).password not in data
    value(result)


def test_a_burst_during_a_run_gives_one_more_run_with_the_last_arguments(lab, name):
    lab.hold(lab.t.coalesce, name)
    *earlier, last = [lab.t.coalesce.delay(name, n) for n in range(20)]
    assert {type(outcome(result)[1]) for result in earlier} == {TaskSkipped}
    lab.open(name)
    assert value(last) == 19
    assert lab.labels(name) == ["holder", 19]


def test_the_call_sent_last_stays_even_if_it_arrived_first(lab, name):
    lab.hold(lab.t.coalesce, name)
    older, deliver_older = lab.capture(lab.t.coalesce, name, "older")
    newer = lab.park(lab.t.coalesce, name, "newer")
    deliver_older()
    assert outcome(older)[0] == "REVOKED"
    lab.open(name)
    assert value(newer) == "newer"
