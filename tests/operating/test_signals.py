"""The signals, and what a receiver can't harm."""

import dataclasses
import os
import secrets
import subprocess
import sys
import threading

import pytest
from celery import Celery

from celery_dlock import BackendUnavailable, Lock, SingletonTask, current_lease, signals
from celery_dlock._celery.app import runtime_of
from celery_dlock._process import relay as relays
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Claim, Name
from tests.operating.desk import invoke
from tests.support.lab import value
from tests.support.waiting import until


@pytest.fixture
def app():
    with Celery(broker="memory://", set_as_current=False) as app:
        app.conf.dlock_prefix = secrets.token_hex(4)
        yield app


@pytest.fixture
def backend(app):
    return runtime_of(app).store().backend


@pytest.fixture
def job(app):
    @app.task(
        name="job", base=SingletonTask, lock_key="k", on_conflict="skip", lock_ttl=3, shared=False
    )
    def job(body=str):
        return body()

    return job


@pytest.fixture
def listen():
    """Connects a receiver that notes each event and then calls ``act``."""
    connected = []

    def listen(signal, act=str, sender=None):
        heard = []

        def receiver(event, **_):
            heard.append(event)
            act()

        signal.connect(receiver, sender=sender)
        connected.append((signal, receiver, sender))
        return heard

    yield listen
    for signal, receiver, sender in connected:
        signal.disconnect(receiver, sender=sender)
    runtime.flush_events()


@pytest.fixture
def gate(listen):
    yield (gate := threading.Event())
    gate.set()


def test_a_run_is_told_to_those_who_listen_to_its_task(job, listen):
    acquired = listen(signals.lock_acquired, sender="job")
    released = listen(signals.lock_released)
    others = listen(signals.lock_acquired, sender="other")
    result = job.apply()
    until(lambda: acquired and released)
    told = [(e.kind, e.key, e.task_name, e.task_id) for e in acquired + released + others]
    assert told == [("acquired", "k", "job", result.id), ("released", "k", "job", result.id)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        acquired[0].key = "other"


def test_a_conflict_has_its_outcome_and_the_holder(job, backend, listen):
    heard = listen(signals.lock_conflict)
    backend.acquire(Name("k"), Claim("other", 600, '{"id": "theirs"}'))
    job.apply()
    job.apply(on_conflict="raise")
    until(lambda: len(heard) == 2)
    told = [(event.outcome, event.holder.task_id) for event in heard]
    assert told == [("skipped", "theirs"), ("raised", "theirs")]


def test_a_backend_error_is_told(tmp_path, listen):
    heard = listen(signals.backend_error)
    with pytest.raises(BackendUnavailable):
        Lock("mine", backend=f"sqlite:///{tmp_path}/no/folder.db").acquire()
    (event,) = until(lambda: [event for event in heard if event.key == "mine"])
    assert "is unavailable" in event.reason


def test_blocked_receivers_hold_up_no_task_no_renewal_and_no_loss(job, backend, listen, gate):
    blocked = listen(signals.lock_acquired, gate.wait)
    listen(signals.lock_released, gate.wait)
    lost = listen(signals.lock_lost, gate.wait)

    def lose_it():
        until(lambda: blocked)
        backend.release(Name("k"), backend.inspect(Name("k"))[0].owner)
        return until(lambda: lost)[0].reason

    def outlast_a_renewal():
        until(lambda: backend.inspect(Name("k"))[0].renewed)
        return current_lease().lost

    assert "expired or was broken" in job(lose_it)
    assert job(outlast_a_renewal) is False


@pytest.mark.parametrize("fail", [lambda: 1 / 0, sys.exit])
def test_a_receiver_that_raises_is_logged_and_hears_the_next_event(job, listen, fail, caplog):
    heard = listen(signals.lock_acquired, fail)
    assert [job(), job()] == ["", ""]
    until(lambda: sum(bool(record.exc_info) for record in caplog.records) >= 2)
    assert len(heard) == 2


def test_a_full_queue_drops_the_newest_and_says_so_once(listen, gate, monkeypatch, caplog):
    monkeypatch.setattr(relays, "ROOM", 3)
    heard = listen(signals.lock_acquired, gate.wait)
    for key in "abcdef":
        runtime.events.emit(signals.Event("acquired", key))
    gate.set()
    until(lambda: len(heard) == 3)
    runtime.events.emit(signals.Event("acquired", "g"))
    until(lambda: len(heard) == 4)
    assert [event.key for event in heard] == list("abcg")
    assert caplog.text.count("Events for lock_acquired are dropped") == 1


def test_nothing_is_queued_without_a_receiver(job, monkeypatch):
    queued = []
    for relay in runtime._relays:
        monkeypatch.setattr(relay, "put", queued.append)
    job()
    assert queued == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_delivers_its_own_events_only(listen, gate):
    parent = os.getpid()
    heard = listen(signals.lock_acquired, lambda: os.getpid() == parent and gate.wait())
    runtime.events.emit(signals.Event("acquired", "delivered"))
    runtime.events.emit(signals.Event("acquired", "queued"))
    until(lambda: heard)
    with signals.lock_acquired.lock:
        if not (child := os.fork()):
            try:
                runtime.events.emit(signals.Event("acquired", "child"))
                os._exit(until(lambda: heard[1:])[0].key != "child")
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "patch",
    ["", "import gevent.monkey as m; m.patch_all()", "import eventlet; eventlet.monkey_patch()"],
)
def test_a_process_that_never_yields_hears_events_and_its_exit_waits_briefly(patch):
    program = f"""{patch}
import time
from celery_dlock import Lock, signals
heard = []
@signals.lock_acquired.connect
def hang(**_):
    time.sleep(600)
@signals.lock_released.connect
def dawdle(**_):
    heard.append(1)
    time.sleep(0.1)
    print("told")
with Lock("k", backend="memory://"):
    pass
while not heard:
    pass
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120) == b"told\n"


@pytest.mark.server
def test_a_pool_child_tells_of_a_loss_during_the_body_and_of_the_release_as_it_exits(lab):
    lab.start("--include", "tests.operating.listening", "--max-tasks-per-child=1", slots=1)
    holder = lab.hold(lab.t.queue_brief, "a")
    invoke(lab.app, "break", "res:a", "--yes")
    assert lab.seen("res:a", "lock_lost")["id"] == holder.id
    assert lab.history("a", "end") == []
    lab.open("a")
    assert value(holder) == "holder"
    assert lab.seen("res:a", "lock_released")["id"] == holder.id
