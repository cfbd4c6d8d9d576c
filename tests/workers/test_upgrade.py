"""What the real code of earlier releases has stored, and their workers beside ours."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from celery_dlock import Lock, TaskSkipped, resume
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.beat import record
from celery_dlock.backends import Name
from celery_dlock.backends._step import Read, Step
from tests.support.lab import outcome, value
from tests.support.lines import stored, waiting
from tests.support.releases import COMMITS, Release
from tests.support.servers import ROOT
from tests.support.waiting import until
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {x: Release(commit, tmp_path_factory.mktemp(x)) for x, commit in COMMITS.items()}


@pytest.fixture(params=["Redis", "SQLite"])
def lab(request, tmp_path):
    sqlite = {"dlock_backend_url": f"db+sqlite:///{tmp_path}/locks.db"}
    with ExitStack() as stack:
        yield open_lab(stack, tmp_path, None, **(sqlite if request.param == "SQLite" else {}))


def send(lab, release, *calls):
    """Each is Python that sends a call, with `t` for the tasks."""
    ids = release.run(lab, "\n".join(f"print(t.{call}.id)" for call in calls))
    return [lab.app.AsyncResult(id) for id in ids]


def park(lab, release, *calls):
    results = send(lab, release, *calls)
    for result in results:
        lab.logged(result, "parked")
    return results


def hold(lab, release, *keys):
    """Leave a lease on each key, with no process to renew it. Returns the first one's fence."""
    script = f"for x in (locks := [Lock(x, ttl=600) for x in {keys}]): print(x.__enter__().fence)"
    return int(release.run(lab, script)[0])


def end_leases(lab, *keys, held_after):
    for key in keys:
        (lease,) = lab.backend.inspect(Name(key))
        assert lease.remaining > 599 - (time.monotonic() - held_after)
        assert runtime_of(lab.app).store().locker.drop(Name(key), lease.owner)


def migrate_and_die(lab):
    command = [sys.executable, "-m", "tests.support.dying_migration"]
    killed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"LAB": lab.settings})
    assert int(killed) >= 6


def fill_as_any_release_can(lab, release):
    """Returns a function that checks what comes of it."""
    keys = ["res:queue", "res:two", *lab.t.coalesce.keys_for("coalesce")]
    began = time.monotonic()
    fence = hold(lab, release, *keys)
    queued = park(lab, release, *(f"queue.delay('queue', {n})" for n in range(60)))
    (latest,) = park(lab, release, "coalesce.delay('coalesce', 'old')")
    (reserved,) = send(lab, release, "deduped.apply_async(('deduped',), queue='unread')")

    def check():
        assert lab.t.deduped.delay("deduped").id == reserved.id
        assert outcome(lab.t.skip_shared.delay("two"))[0] == "REVOKED"
        later = lab.park(lab.t.queue, "queue", 60)
        assert not lab.history("queue") + lab.history("coalesce")
        end_leases(lab, *keys, held_after=began)
        assert [value(x) for x in (*queued, later)] == lab.labels("queue") == list(range(61))
        assert lab.seen("queue")["fences"]["res:queue"] > fence
        assert (value(latest), lab.labels("coalesce")) == ("old", ["old"])

    return check


def fill_as_0_2_0_can(lab, release):
    keys = ["res:ordered", "res:b", "db:slots", *lab.t.join.keys_for("join")]
    keys += lab.t.coalesce.keys_for("replaced")
    began = time.monotonic()
    hold(lab, release, *keys)
    beat = (
        "from celery_dlock._celery.app import runtime_of\n"
        "from celery_dlock._celery.beat.record import *\n"
        "tick, store = Tick('nightly', at=5.0, lifetime=600.0), runtime_of(app).store()\n"
        "write(store, 'beat:lab:nightly', tick, Caller('t', 'id'), version='1', replacing='')"
    )
    release.run(lab, f"pause('res:paused', 600)\n{beat}")
    ordered = send(lab, release, *(f"ordered.delay('ordered', {n})" for n in range(5)))
    sent = time.monotonic()
    for result in send(lab, release, *(f"hourly.delay('{x}', other='{x}')" for x in "xy")):
        value(result)
    both, slot, paused, replaced, debounced, _, *joiners = park(
        lab,
        release,
        "queue_both.delay('a', 'both', other='b')",
        "hourly.delay('slots', 'slot', other='slots')",
        "queue.delay('paused', 'paused')",
        "coalesce.delay('replaced', 'old')",
        "debounced_long.delay('debounced')",
        "hourly.delay('x', other='x')",
        *(f"join.delay('join', {n}, seconds=0.1)" for n in range(3)),
    )

    def check():
        tick = record.read(runtime_of(lab.app).store(), "beat:lab:nightly").tick
        assert (tick.entry, tick.at) == ("nightly", 5.0)
        lab.logged(lab.t.hourly.delay("y", other="y"), "parked")
        for key in "api:x", "api:y":
            now, _, (found,) = lab.backend.apply(
                Step(reads=[Read(Name(key, "rate.next"), "start")])
            )
            assert 3599 - (time.monotonic() - sent) < (found.rows[0].at - now) / 1e6 < 3601
        newer, last = lab.t.coalesce.delay("replaced", "new"), lab.t.ordered.delay("ordered", 5)
        assert type(outcome(replaced)[1]) is TaskSkipped
        assert not any(map(lab.history, ("ordered", "a", "slots", "join", "paused")))
        end_leases(lab, *keys, held_after=began)
        assert [value(x) for x in (*ordered, last)] == lab.labels("ordered") == list(range(6))
        assert [value(x) for x in (both, slot, newer)] == ["both", "slot", "new"]
        assert ([value(x) for x in joiners], lab.labels("join")) == ([0, 0, 0], [0])
        assert lab.history("paused") == []
        resume("res:paused")
        assert value(paused) == "paused"
        assert [len(waiting(lab.backend, key)) for key in ("api:x", "api:y")] == [1, 1]
        assert [len(lab.labels(x)) for x in ("x", "y", "debounced")] == [1, 1, 0]
        assert debounced.id in [waiter.task_id for waiter in stored(lab.backend)]

    return check


@pytest.mark.parametrize("killed", [False, True], ids=["at once", "killed halfway"])
@pytest.mark.parametrize("version", COMMITS)
def test_a_store_of_an_earlier_release_opens_whole(lab, releases, version, killed):
    release = releases[version]
    old = release.start(lab, pool="threads", slots=1)
    checks = [fill_as_any_release_can(lab, release)]
    checks += [fill_as_0_2_0_can(lab, release)] if version == "0.2.0" else []
    old.teardown()
    if killed:
        migrate_and_die(lab)
    lab.start(slots=2)
    for check in checks:
        check()
    assert lab.backend.old.lists() == []
    assert "kept aside" not in lab.logs()


@pytest.mark.parametrize("version", COMMITS)
def test_beside_an_old_worker_nothing_overlaps_and_nothing_is_lost(lab, releases, version):
    release = releases[version]
    old = release.start(lab, slots=2)
    results = send(lab, release, "queue.delay('key', 'holder', gate='key')")
    fence = lab.seen("key")["fences"]["res:key"]
    results += park(lab, release, *(f"queue.delay('key', {n})" for n in range(10)))
    lab.start(slots=2)
    until(lambda: len(waiting(lab.backend, "res:key")) == 10, what=lab.logs)
    results += [lab.t.queue.delay("key", n, seconds=0.02) for n in range(10, 15)]
    lab.open("key")
    calls = (f"queue.delay('key', {n}, seconds=0.02)" for n in range(15, 20))
    results += send(lab, release, *calls)
    until(lambda: len(lab.labels("key")) > 10, what=lab.logs)
    old.process.terminate()
    assert [value(result) for result in results] == ["holder", *range(20)]
    assert (len(lab.labels("key")), lab.most_at_once("key")) == (21, 1)
    assert not any(line["lost"] for line in lab.history("key", "end"))
    fences = [line["fences"]["res:key"] for line in lab.history("key", "start")]
    assert fences == sorted({fence, *fences})
    until(lambda: not stored(lab.backend) and not lab.backend.old.lists(), what=lab.logs)


def test_an_old_worker_waits_for_a_key_that_this_release_holds(redis_lab, releases, name):
    lab = redis_lab()
    releases["0.2.0"].start(lab, pool="threads")
    with Lock(f"res:{name}"):
        result = lab.t.skip_shared.delay(name, "after")
        lab.logged(result, "retrying", count=2)
        assert lab.history(name) == []
    assert value(result) == "after"


def test_a_direct_start_that_a_killed_old_worker_had_not_acknowledged_runs(redis_lab, releases):
    lab, release = redis_lab(), releases["0.2.0"]
    old = release.start(lab, pool="threads")
    send(lab, release, "queue.delay('key', 'holder', gate='holder')")
    lab.seen("key")
    (result,) = park(lab, release, "queue_brief.delay('key', 'direct', gate='direct')")
    lab.open("holder")
    lab.seen("key", count=2)
    old.teardown()
    lab.open("direct")
    lab.start(pool="threads")
    assert (value(result), lab.labels("key")) == ("direct", ["holder", "direct", "direct"])
    until(lambda: not stored(lab.backend), what=lab.logs)


@pytest.mark.parametrize("version", COMMITS)
def test_a_call_that_an_old_release_has_woken_starts_in_its_turn(redis_lab, releases, version):
    lab, release = redis_lab(), releases[version]
    parker = release.start(lab, pool="threads", slots=1)
    waker = release.start(lab, "-Q", "other", pool="threads", slots=1)
    send(lab, release, "queue.apply_async(('key', 'holder', 'key'), queue='other')")
    lab.seen("key")
    results = park(lab, release, *(f"queue.delay('key', {n})" for n in range(3)))
    parker.teardown()
    lab.open("key")
    until(lambda: lab.redis.client.llen(lab.queue), what=lab.logs)
    waker.process.terminate()
    waker.process.wait(60)
    assert [holder.task_id for holder in lab.t.queue.holders("key")] == [results[0].id]
    worker = lab.start(slots=1)
    assert [value(result) for result in results] == lab.labels("key")[1:] == [0, 1, 2]
    assert f"[{results[0].id}] parked" not in worker.logs()
