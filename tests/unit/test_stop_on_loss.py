import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from celery_dlock import BackendUnavailable, LockLost, current_lease, testing
from celery_dlock._celery.app import runtime_of
from celery_dlock._leases.lease import parts_of
from tests.unit.helpers import define

dlock = testing.dlock


@pytest.fixture
def job(app):
    def make(**options):
        return define(app, lambda act: act(), unique_on=[], lock_stop_on_loss="yes", **options)

    return make


def in_a_thread(function):
    with ThreadPoolExecutor(1) as other:
        return other.submit(function).result()


@pytest.mark.parametrize("where", [lambda run: run(), in_a_thread], ids=["main", "other"])
@pytest.mark.parametrize("how", ["lose", "advance"])
def test_the_fixture_interrupts_and_autoretry_does_not_catch_it(job, dlock, where, how):
    steps = []

    def body():
        try:
            with suppress(Exception):
                dlock.lose() if how == "lose" else dlock.advance(10)
            steps.append("went on")
        finally:
            steps.append("cleaned up")

    task = job(autoretry_for=(Exception,), lock_max_hold=10)
    result = where(lambda: task.apply([body]))
    assert (result.state, type(result.result), steps) == ("FAILURE", LockLost, ["cleaned up"])
    assert "in body" in result.traceback


def test_a_body_that_swallows_it_fails_and_is_interrupted_only_once(job, dlock):
    def body():
        with suppress(BaseException):
            dlock.lose()
        time.sleep(0.2)
        slept.append(True)

    slept = []
    with pytest.raises(LockLost, match="expired or was broken"):
        job()(body)
    assert slept


def test_after_a_check_the_clean_up_is_not_interrupted(job):
    def body():
        parts_of(current_lease())[0].lose("a test says so")
        try:
            current_lease().check()
        finally:
            time.sleep(0.2)
            slept.append(True)

    slept = []
    with pytest.raises(LockLost):
        job()(body)
    assert slept


def test_a_body_stops_while_the_renewer_waits_for_a_silent_store(app, job, monkeypatch, told):
    unstuck = threading.Event()

    def silent(*_):
        unstuck.wait()
        raise BackendUnavailable("silent")

    monkeypatch.setattr(runtime_of(app).store().backend, "renew", silent)
    try:
        with pytest.raises(LockLost, match="renewed in time"):
            job(lock_ttl=0.5)(lambda: time.sleep(600))
        assert [event.kind for event in told] == ["acquired", "lost", "released"]
    finally:
        unstuck.set()


def test_a_caller_is_interrupted_inside_the_task_that_it_calls(job):
    inner, handler = job(), signal.getsignal(signal.SIGURG)

    def body():
        with suppress(LockLost):
            inner(lambda: time.sleep(600))
        time.sleep(600)

    with pytest.raises(LockLost, match="lock_max_hold"):
        job(lock_max_hold=0.5)(body)
    assert signal.getsignal(signal.SIGURG) == handler


def test_no_interruption_lands_after_the_body(job, monkeypatch):
    monkeypatch.setattr("celery_dlock._leases.interrupting._INTERVAL", 0.0005)
    task, interrupted = job(), set()

    def body(seconds):
        parts_of(current_lease())[0].distrust()
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0)

    for n in range(300):
        with pytest.raises(LockLost) as raised:
            task(lambda n=n: body(n * 0.00002))
        interrupted.add(raised.value.__cause__ is not None)
    time.sleep(0.01)
    assert interrupted == {False, True}


def test_another_thread_runs_on_and_then_fails(job, caplog):
    task = job(lock_max_hold=0.5)
    with pytest.raises(LockLost):
        in_a_thread(lambda: task(lambda: time.sleep(0.6)))
    assert in_a_thread(lambda: task(lambda: 7)) == 7
    assert caplog.text.count("outside the main thread") == 1
