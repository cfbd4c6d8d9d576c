"""A worker starts the waiter that it wakes ahead of its backlog, as a whole Celery call."""

import json
import os
import signal
import threading
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import celery
import kombu
import pytest
from celery import chain, chord
from celery.concurrency import gevent
from celery.exceptions import TimeLimitExceeded
from kombu import Exchange, Queue

from celery_dlock._celery.app import runtime_of
from celery_dlock.backends import Claim, Name
from tests.support.lab import Lab, outcome, value
from tests.support.lines import stored, waiting
from tests.support.servers import Redis
from tests.support.sqs import SQS
from tests.support.waiting import until
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server
RECORDING = {"imports": ["tests.support.direct"]}
POOLS = ["prefork", "threads", "gevent", "eventlet"]
terminates_greenlets = pytest.mark.skipif(
    "terminate_job" not in vars(gevent.TaskPool), reason="this Celery can't terminate under gevent"
)


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    """Gives the one lab with a worker of that pool and size."""
    opened = {}

    def lab_with(pool, slots):
        if (pool, slots) not in opened:
            lab = open_lab(stack, tmp_path_factory.mktemp(pool), None, **RECORDING)
            lab.start("-E", pool=pool, slots=slots)
            opened[pool, slots] = lab
        opened[pool, slots].app.set_current()
        return opened[pool, slots]

    with ExitStack() as stack:
        yield lab_with


@pytest.fixture
def lab(request, labs, name):
    lab = labs(getattr(request, "param", "prefork"), 4)
    yield lab
    lab.open(name)
    until(lambda: not stored(lab.backend), what=lab.logs)


def on(*pools):
    return pytest.mark.parametrize("lab", pools, indirect=True)


def ways(lab, result):
    """For each time that a worker has received the call: whether it came without the broker."""
    return [line["direct"] for line in lab.history(result.id, "received")]


def behind_holder(lab, name, *args, task=None, **options):
    """Park a call, and then let the key's holder end."""
    lab.hold(lab.t.queue, name)
    result = lab.park(task or lab.t.queue, name, *args, **options)
    lab.open(name)
    return result


def backlog(lab, name, count, **options):
    """Calls that never wait for a key, and write to the same history."""
    return [lab.t.skip.delay(f"{name}-{n}", "other", **options) for n in range(count)]


def starts(lab, name):
    lines = [line for n in ("", *(f"-{n}" for n in range(20))) for line in lab.history(name + n)]
    return [x["label"] for x in sorted(lines, key=lambda x: x["at"]) if x["event"] == "start"]


def park_with_no_free_slot(lab, name, labels):
    """For a worker with one slot: the first call is woken by the sweep, and holds the key."""
    lab.backend.acquire(Name(f"res:{name}"), Claim("test", 600))
    results = [lab.park(lab.t.queue, name, "holder", name)]
    results += [lab.park(lab.t.queue, name, label) for label in labels]
    lab.backend.release(Name(f"res:{name}"), "test")
    lab.seen(name)
    lab.accepted(results[0], count=2)  # The first time, it was parked.
    return results


@on(*POOLS)
def test_waiters_run_while_the_backlog_has_every_other_slot(lab, name):
    lab.hold(lab.t.queue, name)
    waiters = [lab.park(lab.t.queue, name, n) for n in range(5)]
    others = backlog(lab, name, 6, gate=f"{name}-others")
    until(lambda: ways(lab, others[3]) and starts(lab, name).count("other") == 3)
    lab.open(name)
    try:
        assert [value(waiter) for waiter in waiters] == lab.labels(name)[1:] == [0, 1, 2, 3, 4]
    finally:
        lab.open(f"{name}-others")
    assert [value(other) for other in others] == ["other"] * 6


@on(*POOLS)
def test_busy_keys_leave_half_of_the_slots_to_the_backlog(lab, name):
    keys, gate = [f"{name}{letter}" for letter in "abcd"], f"{name}-rest"
    waiters = []
    for key in keys[:3]:
        lab.hold(lab.t.queue, key)
        waiters.append(lab.park(lab.t.queue, key, "waiter", gate))
    others = backlog(lab, name, 4, gate=gate)
    until(lambda: ways(lab, others[1]) and starts(lab, name) == ["other"])
    try:
        for key in keys[:2]:
            lab.open(key)
            lab.seen(key, count=2)
        lab.open(keys[2])
        until(lambda: starts(lab, name) == ["other"] * 2, what=lab.logs)
        assert lab.labels(keys[2]) == ["holder"]
    finally:
        lab.open(gate)
    assert [value(result) for result in waiters + others] == ["waiter"] * 3 + ["other"] * 4


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
def test_with_one_slot_waiters_alternate_with_the_backlog(redis_lab, name, pool):
    lab = redis_lab(**RECORDING)
    lab.start("--prefetch-multiplier=16", pool=pool, slots=1)
    waiters = park_with_no_free_slot(lab, name, ["waiter"] * 4)
    others = backlog(lab, name, 10, seconds=0.05)
    until(lambda: pool == "solo" or ways(lab, others[0 if pool == "gevent" else -1]))
    lab.open(name)
    assert all(value(result) for result in waiters + others)
    assert all(ways(lab, waiter)[-1] for waiter in waiters)
    places = [place for place, label in enumerate(starts(lab, name)) if label != "other"]
    steps = {after - before for before, after in pairwise(places)}
    # These two see their backlog only once they have fetched it, which may take a moment.
    assert steps <= {1, 2} if pool in ("solo", "gevent") else steps == {2}
    assert 2 in steps


def test_a_pool_with_no_event_loop_starts_waiters_too(tmp_path, name):
    folders = {f"data_folder_{way}": str(tmp_path / "broker") for way in ("in", "out")}
    options = {**folders, "control_folder": str(tmp_path / "control"), "polling_interval": 0.05}
    (tmp_path / "broker").mkdir()
    with Redis() as redis, ExitStack() as stack:
        config = {"broker_transport_options": options, "dlock_backend_url": redis.url}
        lab = stack.enter_context(Lab(tmp_path, "filesystem://", redis.url, **config, **RECORDING))
        lab.start("--prefetch-multiplier=16", slots=2, environment={"LAB_EXPECTS_BACKLOG": "1"})
        lab.hold(lab.t.queue, name)
        waiters = [lab.park(lab.t.queue, name, "waiter") for _ in range(3)]
        others = backlog(lab, name, 20, seconds=0.1)
        until(lambda: "other" in starts(lab, name))
        lab.open(name)
        assert all(value(result) for result in waiters + others)
        assert all(ways(lab, waiter)[-1] for waiter in waiters)
        assert starts(lab, name)[-1] == "other"


@on(*POOLS)
def test_signals_events_and_inspect_show_an_ordinary_call(lab, name):
    events, listening = [], threading.Event()

    def listen():
        with lab.app.connection_for_read() as connection:
            receiver = lab.app.events.Receiver(connection, {"*": events.append})
            receiver.on_consume_ready = lambda *_, **__: listening.set()
            for _ in receiver.itercapture(timeout=60):
                if any("waiter" in event.get("result", "") for event in events):
                    return

    (listener := threading.Thread(target=listen, daemon=True)).start()
    listening.wait(60)
    until(lambda: lab.t.echo.delay(1) and events)
    lab.hold(lab.t.queue, name)
    result = lab.park(lab.t.queue, name, "waiter", f"{name}-end", priority=3, headers={"mine": 1})
    until(lambda: any(e["type"] == "task-retried" and e["uuid"] == result.id for e in events))
    lab.open(name)
    seen = lab.seen(name, count=2)["seen"]
    assert (seen["routing_key"], seen["priority"], seen["redelivered"]) == (lab.queue, 3, False)
    assert seen["headers"]["mine"] == 1
    (active,) = lab.app.control.inspect(limit=1, timeout=30).active().values()
    assert result.id in [request["id"] for request in active]
    lab.open(f"{name}-end")
    assert (value(result), ways(lab, result)) == ("waiter", [False, True])
    listener.join(60)
    ours = sorted((e for e in events if e.get("uuid") == result.id), key=lambda e: e["timestamp"])
    assert [e["type"] for e in ours][-3:] == ["task-received", "task-started", "task-succeeded"]
    lab.seen(result.id, "task_postrun", 2)
    assert len(lab.history(result.id, "task_prerun")) == 2


@on(*POOLS)
def test_retries_chains_and_chords_go_on(lab, name):
    lab.hold(lab.t.queue, name)
    retried = lab.park(lab.t.queue, name, "retried", kwargs={"how": "retry_thrice"})
    chained = chain(lab.t.queue.si(name, "link"), lab.t.echo.s()).delay()
    joined = chord([lab.t.queue.si(name, n) for n in range(2)], lab.t.echo.s()).delay()
    until(lambda: lab.waiting(lab.t.queue, name) == 4)
    lab.open(name)
    assert [value(result) for result in (retried, chained, joined)] == ["retried", "link", [0, 1]]
    assert all(ways(lab, result)[1] for result in (retried, chained.parent, *joined.parent))


@on(*POOLS)
def test_a_revoked_waiter_passes_the_key_on(lab, name):
    lab.hold(lab.t.queue, name)
    revoked, last = (lab.park(lab.t.queue, name, label) for label in ("revoked", "last"))
    lab.app.control.revoke(revoked.id, reply=True, limit=1, timeout=30)
    lab.open(name)
    assert (value(last), outcome(revoked)[0]) == ("last", "REVOKED")
    assert lab.labels(name) == ["holder", "last"]


@on("prefork", pytest.param("gevent", marks=terminates_greenlets), "eventlet")
def test_it_can_be_terminated(lab, name):
    lab.hold(lab.t.queue, name)
    doomed, last = lab.park(lab.t.queue, name, 1, "never"), lab.park(lab.t.queue, name, "last")
    lab.open(name)
    lab.seen(name, count=2)
    doomed.revoke(terminate=True)
    assert (value(last), outcome(doomed)[0], ways(lab, doomed)[-1]) == ("last", "REVOKED", True)


def test_an_expired_waiter_passes_the_key_on(lab, name):
    sweep = Name(runtime_of(lab.app).publisher.broker, "sweep")  # Which would find it first.
    lab.hold(lab.t.queue, name)
    until(lambda: lab.backend.acquire(sweep, Claim("test", 60)).fence)
    expired, sent = lab.park(lab.t.queue, name, "expired", expires=2), time.monotonic()
    last = lab.park(lab.t.queue, name, "last")
    until(lambda: time.monotonic() > sent + 2)
    lab.open(name)
    assert (value(last), outcome(expired)[0]) == ("last", "REVOKED")
    lab.backend.release(sweep, "test")
    assert lab.labels(name) == ["holder", "last"]


def test_its_time_limit_applies(lab, name):
    result = behind_holder(lab, name, "slow", "never", time_limit=1)
    assert isinstance(outcome(result)[1], TimeLimitExceeded)
    assert ways(lab, result)[-1]


def test_its_rate_limit_applies(lab, name):
    lab.hold(lab.t.queue, name)
    waiters = [lab.park(lab.t.queue_brief, name, n) for n in range(3)]
    limited = time.monotonic()  # kombu's bucket counts its refill from when it is made.
    lab.app.control.rate_limit("queue_brief", "2/s", reply=True, limit=1, timeout=30)
    lab.open(name)
    assert [value(waiter) for waiter in waiters] == [0, 1, 2]
    lab.app.control.rate_limit("queue_brief", 0, reply=True, limit=1, timeout=30)
    assert ways(lab, waiters[0])[-1]
    assert lab.seen(name, count=4)["at"] - limited >= 1


@pytest.mark.parametrize("options", [{"compression": "zlib"}, {"serializer": "pickle"}], ids=str)
def test_its_body_is_read_as_it_was_sent(lab, name, options):
    result = behind_holder(lab, name, "é", **options)
    assert (value(result), ways(lab, result)) == ("é", [False, True])


def test_protocol_1_is_started_too(redis_lab, name):
    lab = redis_lab(task_protocol=1, **RECORDING)
    lab.start(pool="threads")
    result = behind_holder(lab, name, "old")
    assert (value(result), ways(lab, result)) == ("old", [False, True])


@on(*POOLS)
def test_a_requeued_call_comes_back_through_the_broker(lab, name):
    result = behind_holder(lab, name, 1, task=lab.t.queue_brief, kwargs={"how": "requeue_once"})
    assert (value(result), ways(lab, result)[:3]) == (1, [False, True, False])
    assert [x["seen"]["redelivered"] for x in lab.history(name, "start")[1:]] == [False, True]


def test_a_requeued_call_that_has_to_wait_again_is_back_in_line_at_once(lab, name):
    lab.hold(lab.t.queue, name)
    result = lab.park(lab.t.queue_late, name, "requeued", kwargs={"how": "requeue_once"})
    lab.park(lab.t.queue, name, "next", f"{name}-next")
    lab.open(name)
    lab.logged(result, "parked", count=2)
    assert [waiter.task_id for waiter in waiting(lab.backend, f"res:{name}")] == [result.id]
    lab.open(f"{name}-next")
    assert value(result) == "requeued"


def test_an_unacknowledged_call_stays_in_the_store_and_with_its_worker(lab, name):
    result = behind_holder(lab, name, "long", None, 3, task=lab.t.queue_brief)
    lab.seen(name, count=2)
    assert result.id in [waiter.task_id for waiter in stored(lab.backend)]
    assert not waiting(lab.backend, f"res:{name}")
    assert (value(result), ways(lab, result)) == ("long", [False, True])


def test_a_queue_that_the_worker_no_longer_reads_gets_its_waiter_back(lab, name):
    queue, control = f"{lab.queue}.{name}", {"reply": True, "limit": 1, "timeout": 30}
    lab.app.control.add_consumer(queue, **control)
    lab.hold(lab.t.queue, name)
    result = lab.park(lab.t.queue, name, "elsewhere", queue=queue)
    lab.app.control.cancel_consumer(queue, **control)
    lab.open(name)
    until(lambda: lab.redis.client.llen(queue) == 1)
    lab.app.control.add_consumer(queue, **control)
    assert (value(result), ways(lab, result)) == ("elsewhere", [False, False])


def test_a_waiter_that_gets_no_slot_goes_to_another_worker(redis_lab, name):
    lab = redis_lab(**RECORDING)
    lab.start("--prefetch-multiplier=2", pool="threads", slots=1)
    _, waiter = park_with_no_free_slot(lab, name, ["waiter"])
    others = backlog(lab, name, 3, gate="never")
    until(lambda: ways(lab, others[1]))
    lab.open(name)
    lab.start(pool="threads", slots=4)
    assert (value(waiter), ways(lab, waiter)[-1]) == ("waiter", False)


def test_a_rejected_call_reaches_the_dead_letter_exchange(tmp_path, rabbitmq, name):
    with ExitStack() as stack:
        lab = open_lab(stack, tmp_path, rabbitmq, **RECORDING)
        environment = {"LAB_QUEUES": "amqp", "CELERY_CONFIG_MODULE": "tests.support.routed"}
        lab.start(pool="threads", environment=environment)
        channel = stack.enter_context(lab.app.connection_for_write()).default_channel
        dead = Queue(name, Exchange(f"{lab.queue}-dead"), "mortal")(channel)
        dead.declare()
        route = {"exchange": f"{lab.queue}-direct", "routing_key": "mortal", "declare": []}
        failing = {"task": lab.t.unacknowledged, "kwargs": {"how": "fail_once"}}
        result = behind_holder(lab, name, "rejected", **failing, **route)
        letter = until(lambda: dead.get(no_ack=True), what=lab.logs)
        assert (letter.headers["id"], ways(lab, result)) == (result.id, [False, True])
        assert lab.seen(name, count=2)["seen"]["routing_key"] == "mortal"
        lab.deliver(letter)
        assert lab.seen(name, count=3)["label"] == "rejected"


@pytest.fixture
def sqs_lab(tmp_path, monkeypatch):
    if kombu.VERSION[:2] < (5, 5):
        pytest.skip("this kombu gives no count of deliveries")
    with SQS() as sqs, ExitStack() as stack:
        for variable, text in sqs.client_environment.items():
            monkeypatch.setenv(variable, text)
        # Longer than a body and two polls, for which kombu 5.5 blocks its event loop.
        options = {**sqs.options, "visibility_timeout": 5}
        lab = open_lab(stack, tmp_path, sqs, broker_transport_options=options, **RECORDING)
        # With no redrive policy, kombu 5.7 deletes a rejected message.
        client = stack.enter_context(lab.app.connection_for_write()).default_channel.sqs()
        dead = client.create_queue(QueueName="dead")["QueueUrl"]
        read = partial(client.get_queue_attributes, QueueUrl=dead, AttributeNames=["All"])
        arn = read()["Attributes"]["QueueArn"]
        policy = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": 3})
        attributes = {"RedrivePolicy": policy, "VisibilityTimeout": "5"}
        client.create_queue(QueueName=lab.queue, Attributes=attributes)
        lab.dead_letters = lambda: int(read()["Attributes"]["ApproximateNumberOfMessages"])
        lab.start(pool="threads")
        yield lab


def test_sqs_s_most_receives_count_across_waits(sqs_lab, name):
    for label in "ab":
        sqs_lab.t.queue_late.delay(name, label, how="requeue", seconds=1.2)
    until(lambda: sqs_lab.dead_letters() == 2, what=sqs_lab.logs)
    assert sorted(sqs_lab.labels(name)) == list("aaabbb")
    assert sqs_lab.logs().count("] parked") > 1


def test_a_rejected_call_comes_back_from_sqs(sqs_lab, name):
    lab = sqs_lab
    failing = {"task": lab.t.unacknowledged, "kwargs": {"how": "fail_once"}}
    result = behind_holder(lab, name, "rejected", **failing)
    assert lab.seen(name, count=3)["at"] - lab.seen(name, count=2)["at"] > 1
    assert ways(lab, result)[:3] == [False, True, False]


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
def test_a_warm_shutdown_leaves_nothing_behind(redis_lab, name, pool):
    lab = redis_lab(task_acks_late=True, **RECORDING)
    worker = lab.start(pool=pool, slots=1)
    first, second = park_with_no_free_slot(lab, name, ["second"])
    os.kill(worker.process.pid, signal.SIGTERM)
    until(lambda: "Warm shutdown" in worker.logs())
    clients = lab.redis.client.client_list
    if pool != "gevent":  # A BRPOP from before the signal would still fetch the second call.
        until(lambda: not any(x["cmd"] == "brpop" and "b" in x["flags"] for x in clients()))
    lab.open(name)
    worker.process.wait(60)
    assert (value(first), ways(lab, first)[-1]) == ("holder", True)
    assert first.id not in [waiter.task_id for waiter in stored(lab.backend)]
    assert True not in ways(lab, second)
    left = [message.headers["id"] for message in iter(lab.take_message, None)]
    if pool == "gevent" and second.ready():  # There Celery fetches once more after the signal.
        assert not left or celery.VERSION < (5, 5)  # Those restore messages that have ended.
    else:
        assert left == [second.id]


def test_direct_starts_go_on_after_the_broker_connection_is_lost(redis_lab, name):
    lab = redis_lab(**RECORDING)
    lab.start(slots=2)
    value(lab.t.echo.delay(1))
    for client in lab.redis.client.client_list():
        if client["cmd"] in ("brpop", "psubscribe"):
            lab.redis.client.client_kill_filter(_id=client["id"])
    until(lambda: lab.logs().count("Connected to") == 2, what=lab.logs)
    result = behind_holder(lab, name, "after")
    assert (value(result), ways(lab, result)) == ("after", [False, True])


def test_a_worker_killed_at_any_step_loses_nothing(redis_lab, name):
    lab = redis_lab(redeliver=True, **RECORDING)
    task, traps = lab.t.queue_brief, {"LAB_DIRECT_TRAPS": "1"}
    points = ["before-passing", "after-passing", "after-receiving", "after-accepting", "body"]
    results = {}
    for point in [*points, "before-acknowledging"]:
        key, queue = f"{name}-{point}", f"{lab.queue}.{point}"
        doomed = lab.start("-Q", queue, pool="threads", environment=traps)
        lab.t.queue.apply_async((key, "holder", key), queue=queue)
        lab.seen(key)
        results[key] = lab.park(task, key, point, "body" if point == "body" else None, queue=queue)
        (lab.folder / f"trap-{point}").touch()
        lab.open(key)
        if point == "body":
            lab.seen(key, count=2)
            doomed.kill()
        assert doomed.process.wait(60) == -signal.SIGKILL
    lab.open("body")
    # A copy that met the dead worker's lease would wait, and then no longer be a redelivery.
    until(lambda: not lab.backend.inspect(Name(f"res:{name}-body")))
    queues = [key.replace(f"{name}-", f"{lab.queue}.") for key in results]
    survivor = lab.start("-Q", ",".join(queues), pool="threads").process.pid
    assert [f"{name}-{value(result)}" for result in results.values()] == list(results)
    until(lambda: not stored(lab.backend), what=lab.logs)
    # Another thread may have run the body between the passing and the kill.
    runs = [[x["pid"] == survivor for x in lab.history(key, "start")[1:]] for key in results]
    assert runs.pop(1) in ([True], [False, True], [False])
    assert runs == [[True], [True], [True], [False, True], [False]]
    assert lab.seen(f"{name}-body", count=3)["seen"]["redelivered"]
