"""The fixture `dlock`, as a user's tests would use it."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
from celery import Celery

from celery_dlock import (
    ConfigurationError,
    Lock,
    LockLost,
    LockNotHeld,
    LockTimeout,
    Rate,
    Shared,
    SingletonTask,
    Slots,
    TaskSkipped,
    current_lease,
    pause,
    resume,
    signals,
    testing,
)
from celery_dlock._process.runtime import runtime
from tests.support.servers import free_port

dlock = testing.dlock


@pytest.fixture(autouse=True)
def no_sleeping(monkeypatch):
    monkeypatch.setattr(time, "sleep", None)


@pytest.fixture
def define():
    """Its app names a store that is not there."""
    with Celery(broker="memory://", set_as_current=False) as app:
        app.conf.dlock_backend_url = f"redis://127.0.0.1:{free_port()}"

        def define(body=lambda: "ran", **options):
            def run(n, m=0):
                return body()

            return app.task(run, name="job", base=SingletonTask, shared=False, **options)

        yield define


def test_a_held_call_is_skipped_until_the_block_ends(dlock, define):
    job = define()
    with dlock.hold(job, n=1):
        with pytest.raises(TaskSkipped) as skipped:
            job(1)
        assert skipped.value.holder.task_name == "job"
        assert job.apply([1]).state == "REVOKED"
        assert job(2) == "ran"
    assert job(1) == "ran"


@pytest.mark.parametrize("again", [1, 2])
def test_a_hold_lasts_for_its_test_and_no_longer(dlock, again):
    dlock.hold("k")
    dlock.advance(timedelta(days=366))
    assert not Lock("k").acquire(blocking=False)
    assert not Lock("k", backend=f"redis://127.0.0.1:{free_port()}").acquire(blocking=False)


def test_a_hold_takes_one_slot(dlock, define):
    job = define(lock_limit=2, on_conflict="skip")
    dlock.hold(job, 1)
    assert job(1) == "ran"
    dlock.hold(job, 1)
    assert job.apply([1]).state == "REVOKED"


def test_a_hold_takes_all_keys_or_none(dlock, define):
    job = define(lock_key=["k{n}", "k{m}"], on_conflict="retry")
    dlock.hold("k2")
    with pytest.raises(LockTimeout, match="'k2' is held"):
        dlock.hold(job, 1, 2)
    assert job(1) == "ran"


@pytest.mark.parametrize("policy", ["retry", "queue", "coalesce"])
def test_a_waiting_policy_times_out_without_sleeping(dlock, define, policy):
    job = define(on_conflict=policy, lock_max_wait=60)
    dlock.hold(job, 1)
    with pytest.raises(LockTimeout, match=r"after 60\.0 s"):
        job(1)


def test_a_minimum_hold_elapses_to_the_millisecond(dlock, define):
    job = define(lock_min_hold=600)
    job(1)
    dlock.advance(599.999)
    assert job.apply([1]).state == "REVOKED"
    dlock.advance(0.001)
    assert job(1) == "ran"


def test_a_waiting_call_outlasts_a_minimum_hold(dlock, define):
    job = define(lock_min_hold=10, on_conflict="queue")
    assert [job(1), job(1)] == ["ran", "ran"]


def test_a_live_lease_is_renewed_with_no_thread(dlock, define):
    def body():
        dlock.advance(3600)
        assert not any(each.leases for each in runtime.renewers())
        return current_lease().lost, len(job.holders(1))

    job = define(body)
    assert job(1) == (False, 1)


def test_a_maximum_hold_elapses(dlock, define):
    def body():
        dlock.advance(95)
        assert not current_lease().lost
        dlock.advance(5)
        assert job.holders(1) == []
        current_lease().check()

    job = define(body, lock_max_hold=100)
    with pytest.raises(LockLost, match="lock_max_hold"):
        job(1)


def test_a_lost_lease_is_signalled_by_the_time_that_lose_returns(dlock, define, request):
    heard = []

    def hear(event, **_):
        heard.append(event.key)

    def body():
        dlock.lose()
        assert heard == job.keys_for(1)
        dlock.hold(job, 1)
        current_lease().check()

    signals.lock_lost.connect(hear)
    request.addfinalizer(lambda: signals.lock_lost.disconnect(hear))
    job = define(body)
    with pytest.raises(LockLost):
        job(1)
    assert len(job.holders(1)) == 1


def test_a_hold_reads_a_shared_key(dlock, define):
    job = define(lock_key=[], lock_needs=[Shared("k{n}")])
    with dlock.hold(job, 1), dlock.hold(job, 1):
        assert [holder.state for holder in Lock("k1").holders()] == ["shared"] * 2
        assert (job(1), Lock("k1").acquire(blocking=False)) == ("ran", False)
    with dlock.hold("k1"), pytest.raises(LockTimeout, match="'k1' is held"):
        dlock.hold(job, 1)
    assert Lock("k1").holders() == []


def test_a_hold_takes_one_of_the_slots_and_none_of_the_rate(dlock, define):
    job = define(lock_needs=lambda n, m: [Slots("db", 2), Rate("api", "1/h")], lock_max_wait=0)
    dlock.hold(job, 1)
    assert job(2) == "ran"
    dlock.hold(job, 2)
    with pytest.raises(LockTimeout, match="'db' is held"):
        dlock.hold(job, 3)
    assert job.holders(3) == []


def test_a_pause_ends_with_the_clock_or_with_resume(dlock, define):
    job = define(lock_key="k", on_conflict="skip", lock_max_wait=0)
    pause("k", 600)
    dlock.advance(599.9)
    with pytest.raises(LockTimeout, match="paused"):
        job(1)
    dlock.advance(0.1)
    assert job(1) == "ran"
    pause("k", 600)
    resume("k")
    assert job(1) == "ran"


def test_misuse_is_refused(dlock):
    with pytest.raises(LockNotHeld, match="no lease to lose"):
        dlock.lose()
    with pytest.raises(TypeError, match="a key alone"):
        dlock.hold("k", 1)
    with pytest.raises(ConfigurationError, match="seconds=-1"):
        dlock.advance(-1)


def test_a_conftest_loads_it_as_a_plugin(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["celery_dlock.testing"]')
    (tmp_path / "test_theirs.py").write_text("def test_it(dlock): dlock.hold('k')")
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-W", "error"]
    assert b"1 passed" in subprocess.check_output(command, cwd=tmp_path, env=environment)


DJANGO_TESTS = """
import sys, time

sys.modules["pytest"] = None

import django
from celery import Celery
from django.conf import settings
from django.core.management import call_command
from django.test import TestCase

from celery_dlock import Rate, SingletonTask
from celery_dlock.testing import DlockTestMixin

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}})
django.setup()
app = Celery(broker="memory://")
app.conf.dlock_backend_url = sys.argv[1]
time.sleep = None


@app.task(base=SingletonTask, lock_min_hold=600, lock_needs=[Rate("mail", "1/h")])
def digest(shop):
    return shop


class Digests(DlockTestMixin, TestCase):
    @classmethod
    def setUpTestData(cls):
        digest(7)

    def setUp(self):
        self.assertEqual(digest(7), 7)

    def test_a_hold_lasts_until_the_clock_moves(self):
        self.assertEqual(digest.apply([7]).state, "REVOKED")
        self.dlock.advance(600)
        self.assertEqual(digest(7), 7)

    def test_a_rate_does_not_sleep(self):
        self.assertEqual([digest(8), digest(9)], [8, 9])
        self.dlock.hold(digest, 1)

    def test_nothing_is_left_from_another_test(self):
        self.assertEqual(digest(1), 1)


call_command("test", "__main__")
"""


@pytest.mark.slow
def test_djangos_runner_gets_the_same_from_a_mixin_without_pytest():
    command = [sys.executable, "-c", DJANGO_TESTS, f"redis://127.0.0.1:{free_port()}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Ran 3 tests" in done.stderr) == (0, True), done.stderr
