"""``lock_ordered``."""

import json
import os
import signal
from urllib.parse import urlsplit

import pytest
from celery import chain

from celery_dlock import BackendUnavailable, ConfigurationError, DlockError, Lock
from celery_dlock._admission import gate, state
from celery_dlock._conditions import order
from tests.support.lab import Lab, outcome, value
from tests.support.lines import stored
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.server


def drained(lab, name):
    until(lambda: all(x.home.key != f"res:{name}" for x in stored(lab.backend)), what=lab.logs)
    return lab.labels(name)


def test_calls_start_in_the_order_of_sending(lab, name):
    results = [lab.t.ordered.delay(name, n) for n in range(40)]
    assert [value(result) for result in results] == drained(lab, name) == list(range(40))


@pytest.mark.parametrize("countdown", [0, 0.5])
def test_a_retry_stays_at_the_front(lab, name, countdown):
    first = lab.t.ordered.delay(name, "retries", how="retry_later", seconds=countdown)
    assert (value(lab.t.ordered.delay(name, "next")), value(first)) == ("next", "retries")
    assert drained(lab, name) == ["retries", "retries", "next"]
    assert lab.seen(name, count=2)["at"] - lab.seen(name)["at"] >= countdown


def test_the_line_goes_on_after_a_failure_a_revocation_and_an_expiry(lab, name):
    task = lab.t.ordered_late
    with Lock(f"res:{name}"):
        task.delay(name, "fails", how="fail")
        revoked = task.delay(name, "revoked")
        expired = task.apply_async((name, "expired"), expires=0.5)
        last = task.delay(name, "last")
        assert len(lab.app.control.revoke(revoked.id, reply=True, limit=2, timeout=30)) == 2
        assert outcome(expired)[0] == "REVOKED"
    assert value(last) == "last"
    assert drained(lab, name) == ["fails", "last"]


def test_the_line_goes_on_after_a_hard_time_limit(lab, name):
    slow = lab.t.ordered_limited.delay(name, "slow", gate="never")
    assert value(lab.t.ordered_limited.delay(name, "next")) == "next"
    assert (outcome(slow)[0], drained(lab, name)) == ("FAILURE", ["slow", "next"])


@pytest.mark.parametrize("task", ["no such task", "ordered"], ids=["unknown", "no key"])
def test_the_line_goes_on_after_a_message_that_no_worker_can_run(lab, name, task, monkeypatch):
    def damaged(call, delay, parcel, park=order._park):
        message = json.loads(parcel.packed)
        message["headers"]["task"] = task
        message["body"] = "W1tdLCB7fSwge31d"  # No arguments.
        return park(call, delay, parcel._replace(packed=json.dumps(message).encode()))

    with monkeypatch.context() as patch:
        patch.setattr(order, "_park", damaged)
        broken = lab.t.ordered.delay(name)
    assert value(lab.t.ordered.delay(name, "next")) == "next"
    assert outcome(broken)[0] == "FAILURE"


@pytest.mark.parametrize("held", [False, True], ids=["by the broker", "direct"])
@pytest.mark.parametrize(
    "damage",
    [{"body": "bm8gSlNPTg=="}, {"content_type": "application/x-unknown"}],
    ids=["body", "content type"],
)
def test_the_line_goes_on_after_a_message_that_can_not_be_decoded(
    lab, name, damage, held, monkeypatch
):
    def damaged(call, delay, parcel, park=order._park):
        packed = json.dumps(json.loads(parcel.packed) | damage).encode()
        return park(call, delay, parcel._replace(packed=packed))

    if held:
        lab.hold(lab.t.ordered, name)
    with monkeypatch.context() as patch:
        patch.setattr(order, "_park", damaged)
        lab.t.ordered.delay(name, "damaged")
    last = lab.t.ordered.delay(name, "next")
    lab.open(name)
    assert value(last) == "next"
    assert drained(lab, name) == ["holder"] * held + ["next"]


def test_a_call_that_before_start_ends_fails_once(lab, name):
    errback = lab.t.note.si(name=name)
    failed = lab.t.ordered_wary.apply_async((name,), {"other": "fail early"}, link_error=errback)
    assert value(lab.t.ordered_wary.delay(name, "next")) == "next"
    lab.seen(name, "note")
    assert (outcome(failed)[0], drained(lab, name)) == ("FAILURE", ["next"])
    assert lab.logs().count(f"[{failed.id}] received") == 1


@pytest.mark.parametrize("how", [{"how": "requeue"}, {"other": "requeue early"}], ids=str)
def test_a_call_that_was_acknowledged_early_is_not_requeued(lab, name, how):
    rejected = lab.t.ordered_wary.delay(name, "rejected", **how)
    assert value(lab.t.ordered_wary.delay(name, "next")) == "next"
    assert drained(lab, name)[-1] == "next"
    assert lab.logs().count(f"[{rejected.id}] received") == 1


def test_the_line_goes_on_after_an_unknown_task_of_protocol_1(redis_lab, name, monkeypatch):
    lab = redis_lab(task_protocol=1)
    lab.start(pool="threads")
    with monkeypatch.context() as patch:
        patch.setattr(lab.t.ordered, "name", "unknown")
        lab.t.ordered.delay(name, "refused")
    assert value(lab.t.ordered.delay(name, "next")) == "next"


@pytest.mark.parametrize("first", ["runs", "waits", "fails early"])
def test_a_sender_may_have_another_name_for_the_broker(lab, name, first):
    port = urlsplit(url := lab.config["broker_url"]).port
    with Proxy(port) as proxy:
        config = {"dlock_backend_url": url, **lab.config}
        config["broker_url"] = url.replace(f":{port}", f":{proxy.port}")
        with Lab(lab.folder, **config) as sender:
            task, other = sender.t.ordered_wary, "fail early" if first == "fails early" else None
            if first == "waits":
                lab.hold(lab.t.queue, name)
            for n in range(4):
                task.delay(name, n, other=None if n else other).forget()
            lab.open(name)
            assert drained(lab, name)[-3:] == [1, 2, 3]


def test_a_call_whose_task_is_no_longer_locked_leaves_the_line(lab, name, monkeypatch):
    def to_plain_task(call, delay, parcel, park=order._park):
        packed = parcel.packed.replace(b'"task": "ordered"', b'"task": "echo"')
        return park(call, delay, parcel._replace(packed=packed))

    monkeypatch.setattr(order, "_park", to_plain_task)
    assert value(lab.t.ordered.delay(name)) == name
    assert drained(lab, name) == []


def test_a_countdown_and_send_task_take_their_place_at_a_worker(lab, name):
    with Lock(f"res:{name}"):
        later = lab.t.ordered.apply_async((name, "countdown"), countdown=1)
        lab.t.ordered.delay(name, "first")
        until(lambda: lab.waiting(lab.t.ordered, name) == 2)
        sent = lab.app.send_task("ordered", (name, "send_task"))
        until(lambda: lab.waiting(lab.t.ordered, name) == 3)
    assert (value(later), value(sent)) == ("countdown", "send_task")
    assert drained(lab, name) == ["first", "countdown", "send_task"]


def test_a_parked_call_keeps_its_options_and_its_workflow(lab, name):
    options = {"serializer": "pickle", "compression": "zlib", "headers": {"mine": 1}, "priority": 3}
    steps = chain(lab.t.ordered.s(name, "a").set(**options), lab.t.ordered.si(name, "b"))
    assert value((steps | lab.t.echo.s())()) == "b"
    seen = lab.seen(name)["seen"]
    assert (seen["headers"]["mine"], seen["priority"]) == (1, 3)


def test_a_call_keeps_its_place_while_it_waits_for_a_rate(lab, name):
    results = [lab.t.ordered_at_a_rate.delay(name, n) for n in range(10)]
    assert [value(result) for result in results] == drained(lab, name) == list(range(10))


@pytest.mark.parametrize("whole_worker", [False, True], ids=["child", "worker"])
@pytest.mark.parametrize(("task", "runs"), [("ordered", 1), ("ordered_late", 2)])
def test_a_killed_call_runs_again_first_only_with_acks_late(
    redis_lab, name, task, runs, whole_worker
):
    lab = redis_lab()
    task, worker = getattr(lab.t, task), lab.start(slots=2)
    lab.hold(task, name)
    if whole_worker:  # Until the store has heard of the start, any call comes again.
        until(lambda: not any(lab.backend.names([state.BACKLOG])))
    last = task.delay(name, "next")
    if whole_worker:
        worker.teardown()
        lab.start(slots=2)
    else:
        os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    lab.open(name)
    assert value(last) == "next"
    assert drained(lab, name) == ["holder"] * runs + ["next"]


def test_a_message_that_the_broker_loses_is_sent_again(new_lab, name):
    lab = new_lab()
    results = [lab.t.ordered.delay(name, n) for n in range(2)]
    assert until(lab.take_message).headers["id"] == results[0].id
    lab.start(slots=1)
    assert [value(result) for result in results] == drained(lab, name) == [0, 1]


@pytest.mark.parametrize("options", [{}, {"countdown": 1}])
def test_a_message_too_large_to_park_is_refused(lab, name, options):
    with pytest.raises(ConfigurationError, match="Pass an id instead"):
        lab.t.ordered.apply_async((name, "x" * lab.backend.largest_message), **options)
    too_large = lab.app.send_task("ordered", (name, "x" * lab.backend.largest_message))
    assert "Pass an id instead" in str(outcome(too_large)[1])


def test_nothing_is_sent_if_the_line_is_full_or_the_store_is_away(tmp_path, name, monkeypatch):
    monkeypatch.setattr(gate, "LONGEST_LINE", 0)
    away = f"redis://127.0.0.1:{free_port()}"
    for url, error, text in (
        ("memory://", DlockError, "is full"),
        (away, BackendUnavailable, "unav"),
    ):
        with Lab(tmp_path, "memory://", "cache+memory://", dlock_backend_url=url) as lab:
            with pytest.raises(error, match=text):
                lab.t.ordered.delay(name)
            assert lab.take_message() is None
