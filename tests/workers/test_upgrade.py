"""A worker of release 0.1.0 shares a store and a broker with this one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock import Lock
from celery_dlock.backends import Name
from tests.support.lab import Worker, outcome, value
from tests.support.servers import ROOT
from tests.support.waiting import until

pytestmark = pytest.mark.server
RELEASE = "64f6250"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """That release's package, and its own copy of the test tasks."""
    folder = tmp_path_factory.mktemp("release")
    files = subprocess.check_output(["git", "archive", RELEASE, "celery_dlock", "tests"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
    where = [sys.executable, "-c", "import celery_dlock; print(celery_dlock.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(folder))
    return folder


def start_old(lab, release, slots=2):
    lab.workers.append(worker := Worker(lab, slots=slots, folder=release))
    assert worker.ready()
    return worker


@pytest.mark.parametrize("old_parks", [True, False], ids=["old to new", "new to old"])
def test_calls_that_one_release_parked_run_on_the_other(redis_lab, release, name, old_parks):
    lab = redis_lab()
    starts = [lambda: start_old(lab, release), lambda: lab.start(slots=2)]
    first, second = starts if old_parks else reversed(starts)
    parker = first()
    with Lock(f"res:{name}"):
        waiters = [lab.park(lab.t.queue, name, n) for n in range(5)]
        for waiter in waiters:
            lab.logged(waiter, "parked")
        parker.teardown()
        second()
    assert [value(waiter) for waiter in waiters] == lab.labels(name) == list(range(5))


def test_old_and_new_workers_share_a_key(redis_lab, release, name):
    lab = redis_lab()
    old = start_old(lab, release)
    lab.hold(lab.t.skip, name)
    lab.start(slots=2)
    assert {outcome(lab.t.skip.delay(name))[0] for _ in range(6)} == {"REVOKED"}
    lab.open(name)
    key = f"{name}2"
    results = [lab.t.queue.delay(key, n, seconds=0.02) for n in range(40)]
    assert [value(result) for result in results] == sorted(lab.labels(key)) == list(range(40))
    assert lab.most_at_once(key) == 1
    assert all("Task queue[" in worker.logs() for worker in lab.workers)
    assert "kept aside" not in old.logs()


def test_an_old_worker_respects_a_lock_s_place_in_line(redis_lab, release, name):
    def locked():
        with Lock(f"res:{name}", backend=lab.backend):
            return lab.labels(name)

    lab = redis_lab()
    start_old(lab, release)
    lab.hold(lab.t.queue, name)
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(locked)
        until(lambda: lab.backend.waitlist.length(Name(f"res:{name}")))
        after = lab.park(lab.t.queue, name, "after")
        lab.open(name)
    assert (seen.result(), value(after)) == (["holder"], "after")
