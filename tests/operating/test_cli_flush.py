"""``flush``, in this process, on each store that has a waitlist."""

import pickle
import signal

import click
import pytest
from celery import chain
from kombu import serialization

from celery_dlock._admission import state, transitions
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._celery.app import runtime_of
from celery_dlock._core.needs import line_of
from celery_dlock.backends import Name
from tests.support import lines

KEY = Name("res:a")


@pytest.fixture
def desk(parking_desk):
    parking_desk.holder = parking_desk.occupy(KEY.key)
    return parking_desk


def parked(desk):
    return [waiter["task_id"] for waiter in desk.json("show", KEY.key)[0]["waiters"]]


def ids(results):
    return [result.id for result in results]


def before_publishing(desk, monkeypatch, number, act):
    """Call ``act`` just before that message is published."""
    publisher, seen = runtime_of(desk.app).publisher, []
    publish = publisher.publish

    def trapped(message):
        seen.append(message)
        if len(seen) == number:
            act()
        publish(message)

    monkeypatch.setattr(publisher, "publish", trapped)


def test_it_asks_first_and_sends_only_the_matching_keys(desk):
    desk.occupy("res:b")
    results, _ = desk.queue_up("a", 3), desk.queue_up("b")
    assert "Key res:a: 3 waiting" in desk.run("flush", "*:a", input="n\n", status=1)
    assert desk.work() == []
    assert "Sent 3 of 3" in desk.run("flush", "*:a", input="y\n")
    assert parked(desk) == []
    assert desk.work() == ids(results)
    assert "No such key" in desk.run("flush", "other")


def test_it_ends_though_waiters_park_again_and_they_keep_their_order(desk, monkeypatch):
    results = desk.queue_up("a", 4)
    before_publishing(desk, monkeypatch, 3, desk.work)
    assert "Sent 4 of 4" in desk.run("flush", "*", "--yes")
    desk.work()
    assert parked(desk) == ids(results)
    assert desk.labels("a") == []


def test_a_waiter_that_was_woken_while_it_asked_is_not_sent_twice(desk, monkeypatch):
    results = desk.queue_up("a", 2)
    monkeypatch.setattr(click, "confirm", lambda *_, **__: desk.run("break", KEY.key, "--yes"))
    assert "Sent 1 of 2" in desk.run("flush", "*")
    assert desk.work() == ids(results)


def test_a_woken_waiter_is_revoked_too_and_its_message_is_dropped(desk):
    results = desk.queue_up("a", 2)
    desk.run("break", KEY.key, "--yes")
    assert "Revoked 2 of 2" in desk.run("flush", "*", "--revoke", "--yes")
    assert desk.work() == ids(results[:1])
    assert ([x.state for x in results], desk.labels("a")) == (["REVOKED"] * 2, [])
    assert desk.json("list") == desk.json("backlog") == []


def test_it_takes_only_the_calls_of_one_queue_or_task(desk):
    desk.queue_up("a", 2)
    other = desk.t.queue_both.delay("a", other="b")
    desk.work()
    assert "Give a PATTERN" in desk.run("flush", status=2)
    assert "No such key" in desk.run("flush", "--queue", "another")
    assert "No such key" in desk.run("flush", "res:b", "--task", "queue")
    assert "Revoked 2 of 2" in desk.run("flush", "--task", "queue", "--revoke", "--yes")
    assert parked(desk) == [other.id]
    assert "Revoked 1 of 1" in desk.run("flush", "--queue", desk.queue, "--revoke", "--yes")
    assert (other.state, lines.stored(desk.backend)) == ("REVOKED", [])


def test_ctrl_c_leaves_each_waiter_either_sent_or_parked(desk, monkeypatch):
    results = desk.queue_up("a", 4)
    before_publishing(desk, monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    assert "Sent 2 of 4" in desk.run("flush", "*", "--yes", status=1)
    assert parked(desk) == ids(results[2:])
    assert desk.work() == ids(results[:2])


def test_a_second_ctrl_c_does_not_wait_for_the_broker(desk, monkeypatch):
    def insist():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    results = desk.queue_up("a", 2)
    before_publishing(desk, monkeypatch, 1, insist)
    assert "Sent 0 of 2" in desk.run("flush", "*", "--yes", status=1)
    assert parked(desk) == ids(results)


def test_a_broker_that_goes_away_loses_nothing(desk, monkeypatch):
    def fail():
        raise BrokerUnavailable("the broker is unavailable")

    results = desk.queue_up("a", 3)
    before_publishing(desk, monkeypatch, 2, fail)
    assert "Error: the broker is unavailable" in desk.run("flush", "*", "--yes", status=1)
    assert parked(desk) == ids(results[1:])


@pytest.mark.parametrize("how", [(), ("--revoke",)])
def test_waiters_from_another_broker_need_an_option(desk, monkeypatch, how):
    with monkeypatch.context() as patch:
        patch.setattr(runtime_of(desk.app).publisher, "broker", "redis://old-name:6379/0")
        results = desk.queue_up("a", 2)
    output = desk.run("flush", "*", "--yes", *how, status=1)
    assert "has 2 parked from redis://old-name:6379/0" in output
    assert parked(desk) == ids(results)
    desk.run("flush", "*", "--yes", "--any-broker", *how)
    assert parked(desk) == []
    assert desk.work() == ([] if how else ids(results))


def test_it_sends_what_was_kept_aside_and_keeps_what_is_damaged(desk):
    result, damaged = desk.queue_up("a", 2)
    first, second = lines.stored(desk.backend)
    runtime_of(desk.app).store().gate.lines.move([transitions.dismissal(first, "due", again_in=60)])
    desk.plant(line_of(KEY), "aa", "no waiter")
    desk.plant(state.messages_of(second), second.id, '{"body":')
    assert "2 could not be flushed" in desk.run("flush", "*", "--yes", status=1)
    (shown,) = desk.json("show", KEY.key)
    assert [parked["task_id"] for parked in shown["waiters"] + shown["aside"]] == [None, damaged.id]
    assert desk.work() == [result.id]


@pytest.mark.parametrize("serializer", ["json", "msgpack"])
def test_revoking_ends_a_chain_with_no_message_sent(desk, serializer):
    first = desk.t.queue.s("a").set(serializer=serializer, compression="zlib")
    last = chain(first, desk.t.echo.s())()
    desk.work()
    assert "Revoked 1 of 1" in desk.run("flush", "*", "--revoke", "--yes")
    assert (last.parent.state, last.state) == ("REVOKED", "REVOKED")
    assert parked(desk) == desk.work() == []


def test_revoking_frees_the_reservation(desk):
    task = desk.t.deduped_queue
    (key,) = task.keys_for("a")
    desk.occupy(key)
    result = task.delay("a")
    desk.work()
    assert desk.json("show", key)[0]["reservation"]["task_id"] == result.id
    desk.run("flush", key, "--revoke", "--yes")
    assert desk.json("show", key)[0]["reservation"] is None


def test_revoking_needs_no_code_of_the_task(desk):
    (result,) = desk.queue_up("a")
    del desk.app.tasks["queue"]
    desk.run("flush", "*", "--revoke", "--yes")
    assert result.state == "REVOKED"


def test_revoking_a_spare_copy_keeps_the_result_of_the_call(desk):
    (result,) = desk.queue_up("a")
    desk.app.backend.mark_as_failure(result.id, ValueError())
    desk.run("flush", "*", "--revoke", "--yes")
    assert (result.state, parked(desk)) == ("FAILURE", [])


def test_a_waiter_stays_if_its_state_cannot_be_stored(desk, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("refused")

    results = desk.queue_up("a")
    monkeypatch.setattr(desk.app.backend, "store_result", refuse)
    assert "storing REVOKED failed" in desk.run("flush", "*", "--revoke", "--yes", status=1)
    assert parked(desk) == ids(results)


def test_revoking_unpickles_nothing(desk, monkeypatch):
    result = desk.t.queue.apply_async(["a"], serializer="pickle")
    desk.work()
    decoded = []
    with monkeypatch.context() as patch:
        decoders = serialization.registry._decoders
        patch.setitem(decoders, "application/x-python-serialize", decoded.append)
        patch.setattr(pickle, "loads", decoded.append)
        desk.run("flush", "*", "--revoke", "--yes")
    assert (result.state, parked(desk), decoded) == ("REVOKED", [], [])
    desk.backend.release(KEY, desk.holder)
    assert desk.work() == [result.id]
    assert desk.labels("a") == []
