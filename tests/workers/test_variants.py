"""The main features on Valkey, in pool children that are spawned, and with signed messages."""

import os
import signal
import subprocess
from contextlib import ExitStack
from copy import copy
from unittest.mock import patch

import celery
import psutil
import pytest
from kombu.serialization import registry

from celery_dlock import Lock, TaskSkipped, exclusive
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock.backends import Name
from tests.support.lab import Lab, outcome, value
from tests.support.lines import waiting
from tests.support.servers import Redis, program
from tests.support.valkey import Valkey
from tests.support.waiting import until

pytestmark = pytest.mark.server


def on_valkey(stack, folder):
    server = stack.enter_context(Valkey())
    assert server.client.info()["server_name"] == "valkey"
    lab = stack.enter_context(Lab(folder, server.url, server.url))
    lab.start(slots=2)
    return lab


def spawned(stack, folder):
    if celery.VERSION < (5, 7):
        pytest.skip("worker_pool_start_method is new in Celery 5.7")
    url = stack.enter_context(Redis()).url
    config = {"worker_pool_start_method": "spawn", "worker_proc_alive_timeout": 60}
    lab = stack.enter_context(Lab(folder, url, url, **config))
    worker = lab.start("--include=tests.support.worker_app", slots=2)
    value(lab.t.skip.delay("first"))
    assert command_line(lab.seen("first")["pid"]) != command_line(worker.process.pid)
    return lab


def command_line(pid):
    return psutil.Process(pid).cmdline()


def signed(stack, folder):
    if celery.VERSION[:2] == (5, 4):
        pytest.skip("setup_security() fails in Celery 5.4, which compares naive and aware times")
    key, certificate = str(folder / "key.pem"), str(folder / "cert.pem")
    make = [program("openssl"), "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=lab"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    config = {
        "security_key": key,
        "security_certificate": certificate,
        "security_cert_store": certificate,
        "task_serializer": "auth",
        "imports": ["tests.support.signed"],
        "accept_content": ["auth"],
        "result_accept_content": ["json"],
    }
    url = stack.enter_context(Redis()).url
    lab = stack.enter_context(Lab(folder, url, url, **config))
    # The serializers belong to the whole process, which goes on to other tests.
    stack.enter_context(patch.dict(vars(registry), {k: copy(v) for k, v in vars(registry).items()}))
    lab.app.setup_security()
    lab.start(slots=2)
    lab.app.send_task("skip", ("unsigned",), serializer="json")
    until(lambda: "Refusing to deserialize untrusted content" in lab.logs(), what=lab.logs)
    return lab


@pytest.fixture(scope="module", params=[on_valkey, spawned, signed])
def variant(request, tmp_path_factory):
    with ExitStack() as stack:
        yield request.param(stack, tmp_path_factory.mktemp("variant"))


@pytest.fixture
def lab(variant, name):
    variant.app.set_current()
    yield variant
    variant.open(name)


def test_a_duplicate_is_skipped(lab, name):
    holder = lab.hold(lab.t.skip, name)
    state, error = outcome(lab.t.skip.delay(name))
    assert (state, type(error)) == ("REVOKED", TaskSkipped)
    lab.open(name)
    assert value(holder) == "holder"


def test_parked_calls_get_the_key_in_turn(lab, name):
    lab.hold(lab.t.queue, name)
    results = [lab.park(lab.t.queue, name, n) for n in range(3)]
    lab.open(name)
    assert [value(result) for result in results] == [0, 1, 2]
    assert (lab.labels(name), lab.most_at_once(name)) == (["holder", 0, 1, 2], 1)


def test_ordered_calls_keep_their_order_through_a_retry(lab, name):
    results = [lab.t.ordered.delay(name, 0, how="retry_later", seconds=0.1)]
    results += [lab.t.ordered.delay(name, n) for n in range(1, 8)]
    assert [value(result) for result in results] == list(range(8))
    assert lab.labels(name) == [0, *range(8)]


def test_a_reader_waits_for_a_writer(lab, name):
    with Lock(key := f"res:{name}"):
        reader = lab.t.reader.delay(name, "reader")
        until(lambda: waiting(lab.backend, key), what=lab.logs)
        assert lab.history(name) == []
    assert value(reader) == "reader"


def test_the_key_of_a_dead_child_is_free_long_before_its_ttl(lab, name):
    holder = lab.hold(lab.t.skip_long, name)
    os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    until(lambda: not lab.t.skip_long.holders(name), what=lab.logs)
    assert outcome(holder)[0] == "FAILURE"
    assert value(lab.t.skip_long.delay(name, "next")) == "next"


def test_an_exclusive_workflow_runs(lab, name):
    steps = lab.t.echo.s([1]) | lab.t.link.s(name)
    assert value(exclusive(steps, name).delay()) == [1, name]


def forge(lab, task, task_id, **header):
    """Publish a message with this header of ours, which a worker that wants signatures refuses."""
    headers = {"task": task, "id": task_id, "dlock": {"v": 1, "id": task_id, **header}}
    with lab.app.producer_or_acquire() as producer:
        body = [[f"forged-{task_id}"], {}, {}]
        producer.publish(body, routing_key=lab.queue, serializer="json", headers=headers)


@pytest.mark.parametrize("task", ["queue", "unknown", "echo"])
def test_a_header_removes_no_other_call_from_the_line(lab, name, task):
    need = [key := f"res:{name}", "key", Name(key).facet, 1, 0.0, False]
    with Lock(key):
        results = [lab.park(lab.t.queue, name, n) for n in range(3)]
        for digit in "0123456789abcdef":
            forge(lab, task, name + digit, entry=digit, needs=[need, need])
        if task == "unknown":
            for entry, result in zip(waiting(lab.backend, key), results, strict=True):
                forge(lab, task, name, entry=entry.id, needs=[need])
                forge(lab, task, result.id, entry=entry.id, needs=[need])
                forge(lab, task, result.id, entry=entry.id, waiter=entry.dump())
        value(lab.t.echo.delay("after them"))
    until(lambda: lab.labels(name) == [0, 1, 2], what=lab.logs)


def test_an_ordered_call_that_was_changed_after_it_was_sent_leaves_the_line(lab, name):
    with Lock(key := f"res:{name}"):
        results = [lab.park(lab.t.ordered, name, label) for label in ("changed", "next")]
        message = StoredMessage.unpack(lab.message_of(waiter := waiting(lab.backend, key)[0]))
        changed = message._replace(body=message.body[:-8] + b"AAAAAAAA")
        lab.replace_message(waiter, changed.pack().decode())
    assert (value(results[1]), lab.labels(name)) == ("next", ["next"])


def test_an_ordered_call_that_the_worker_refuses_leaves_the_line(lab, name, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(lab.t.ordered, "name", "unknown")
        lab.t.ordered.delay(name, "refused")
    assert value(lab.t.ordered.delay(name, "next")) == "next"
