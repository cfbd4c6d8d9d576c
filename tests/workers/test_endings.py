"""A lease lives as long as the work does, and ends soon after, however the work ends."""

import os
import signal
import time

import celery
import psutil
import pytest

from celery_dlock import Lock
from tests.support.lab import outcome, value
from tests.support.waiting import until

pytestmark = pytest.mark.server


def outlast(start, seconds):
    """Let a TTL go by. Here the passing of time is itself the condition."""
    until(lambda: time.monotonic() > start["at"] + seconds)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_task_that_outlives_its_ttl_keeps_its_key(lab, name):
    holder = lab.hold(lab.t.skip_brief, name)
    outlast(lab.seen(name), 3)
    assert outcome(lab.t.skip_brief.delay(name))[0] == "REVOKED"
    lab.open(name)
    assert value(holder) == "holder"
    assert lab.seen(name, "end")["lost"] is False


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent", "eventlet"])
def test_renewal_survives_a_busy_loop_on_every_pool(redis_lab, name, pool):
    lab = redis_lab()
    lab.start(pool=pool, slots=2)
    holder = lab.hold(lab.t.skip_brief, name, how="spin")
    waiter = lab.t.queue_brief.delay(name, "other key")
    outlast(lab.seen(name), 3)
    assert [found.task_id for found in lab.t.skip_brief.holders(name)] == [holder.id]
    lab.open(name)
    assert (value(holder), value(waiter)) == ("holder", "other key")
    assert not any(line["lost"] for line in lab.history(name, "end"))
    in_turn = [lab.t.queue.delay(f"{name}q", n, seconds=0.02) for n in range(10)]
    assert [value(result) for result in in_turn] == list(range(10))
    assert lab.most_at_once(f"{name}q") == 1
    assert "Traceback" not in lab.logs()


def test_the_main_process_renews_for_a_child_that_keeps_the_gil(lab, name):
    holder = lab.t.skip_brief.delay(name, "holder", how="keep_the_gil", seconds=4)
    assert value(holder) == "holder"
    assert lab.seen(name, "end")["lost"] is False


def test_a_killed_child_s_key_is_free_at_once_whatever_its_ttl(lab, name):
    holder = lab.hold(lab.t.skip_long, name)
    os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    assert outcome(holder)[0] == "FAILURE"
    assert value(lab.t.skip_long.delay(name, "next")) == "next"


@pytest.mark.parametrize("task", ["skip_late", "held"])
def test_a_killed_child_s_message_runs_again(lab, name, task):
    holder = lab.hold(getattr(lab.t, task), name)
    os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    lab.seen(name, count=2)
    lab.open(name)
    assert value(holder) == "holder"


@pytest.mark.parametrize("how", [None, "ignore_sigterm"])
def test_a_hard_time_limit_frees_the_key_once_the_body_has_stopped(lab, name, how):
    lab.t.skip_long.apply_async((name,), {"gate": name, "how": how}, time_limit=1)
    pid = lab.seen(name)["pid"]
    with Lock(lab.t.skip_long.keys_for(name)[0], wait=60):
        assert lab.history(name, "end") or is_gone(pid)


def test_a_soft_time_limit_frees_the_key(lab, name):
    result = lab.t.skip_long.apply_async((name,), {"gate": name}, soft_time_limit=1)
    assert outcome(result)[0] == "FAILURE"
    assert lab.t.skip_long.holders(name) == []


@pytest.mark.parametrize("number", ["SIGTERM", "SIGKILL"])
def test_terminating_a_task_frees_its_key(lab, name, number):
    lab.hold(lab.t.skip_long, name).revoke(terminate=True, signal=number)
    until(lambda: lab.t.skip_long.holders(name) == [])


def test_a_terminated_body_that_runs_on_keeps_its_key(new_lab, name):
    lab = new_lab()
    lab.start(slots=2)
    holder = lab.hold(lab.t.skip_brief, name, how="swallow_exit")
    holder.revoke(terminate=True, signal="SIGTERM")
    outlast(lab.seen(name, "swallowed"), 3)
    assert outcome(holder)[0] == "REVOKED"
    assert [found.task_id for found in lab.t.skip_brief.holders(name)] == [holder.id]
    lab.open(name)
    until(lambda: lab.t.skip_brief.holders(name) == [])


def test_a_killed_worker_s_key_is_free_within_its_ttl_but_its_hold_stays(new_lab, name):
    lab = new_lab()
    worker = lab.start()
    lab.hold(lab.t.skip_brief, name)
    lab.hold(lab.t.held, name)
    worker.process.kill()  # The main process alone. Its children die with it.
    worker.process.wait()
    assert all(found.expires_in <= 2 for found in lab.t.skip_brief.holders(name))
    until(lambda: lab.t.skip_brief.holders(name) == [])
    until(lambda: [found.state for found in lab.t.held.holders(name)] == ["hold"])


@pytest.mark.parametrize("task", ["skip_late", "held"])
def test_a_twin_runs_if_the_original_died(new_lab, name, task):
    lab = new_lab(redeliver=True)
    doomed = lab.start(pool="solo")
    holder = lab.hold(getattr(lab.t, task), name)
    lab.start(slots=1)
    doomed.teardown()
    lab.seen(name, count=2)
    lab.open(name)
    assert value(holder) == "holder"
    assert len(lab.history(name, "end")) == 1


def test_a_message_that_redis_restores_during_its_run_runs_once(redis_lab, name):
    lab = redis_lab(redeliver=True)
    lab.start(slots=2)
    holder = lab.hold(lab.t.skip_late, name)
    lab.logged(holder, "retrying")
    assert holder.state == "STARTED"
    lab.open(name)
    lab.logged(holder, "dropped")
    assert (value(holder), lab.labels(name)) == ("holder", ["holder"])


def test_a_frozen_holder_is_told_and_does_not_free_its_successor(new_lab, name):
    lab = new_lab()
    frozen = lab.start(slots=1)
    first = lab.t.skip_brief.delay(name, "first", gate="first")
    lab.seen(name)
    frozen.send(signal.SIGSTOP)
    with Lock(lab.t.skip_brief.keys_for(name)[0], wait=60) as second:
        lab.open("first")
        frozen.send(signal.SIGCONT)
        assert value(first) == "first"
        assert [found.pid for found in lab.t.skip_brief.holders(name)] == [os.getpid()]
    assert lab.seen(name, "end")["lost"] is True
    assert second.fence > lab.seen(name)["fences"][second.key]
    assert lab.logs().count("lost: the lease on key") == 1


def test_a_warm_shutdown_renews_to_the_end(redis_lab, name):
    lab = redis_lab()
    worker = lab.start(slots=1)
    holder = lab.hold(lab.t.skip_brief, name)
    worker.process.terminate()
    outlast(lab.seen(name), 3)
    lab.open(name)
    assert (value(holder), worker.process.wait(60)) == ("holder", 0)
    assert lab.seen(name, "end")["lost"] is False
    assert list(lab.backend.scan()) == []


@pytest.mark.parametrize("pool", ["prefork", "gevent", "eventlet"])
def test_a_cold_shutdown_frees_the_key(redis_lab, name, pool):
    lab = redis_lab()
    worker = lab.start(pool=pool, slots=2)
    lab.hold(lab.t.skip_long, name)
    worker.process.send_signal(signal.SIGQUIT)
    worker.process.wait(60)
    assert lab.t.skip_long.holders(name) == []


@pytest.mark.parametrize(
    ("pool", "arguments"),
    [("gevent", ()), ("eventlet", ()), ("eventlet", ("-I", "tests.support.quick_kills"))],
)
def test_a_call_that_a_cold_shutdown_cancels_runs_again_first(redis_lab, name, pool, arguments):
    lab = redis_lab(redeliver=True)
    worker = lab.start(*arguments, pool=pool, slots=2)
    holder = lab.hold(lab.t.ordered_late, name)
    later = lab.t.ordered_late.delay(name, "later")
    unordered = lab.hold(lab.t.queue_brief, other := f"{name}2")
    worker.process.send_signal(signal.SIGQUIT)
    worker.process.wait(60)
    lab.open(name)
    lab.open(other)
    successor = lab.start(pool="threads", slots=2)
    assert (value(later), value(holder), value(unordered)) == ("later", "holder", "holder")
    # While it shuts down, a worker may still fetch the woken call, and start it once more.
    starts = [x["label"] for x in lab.history(name, "start") if x["pid"] == successor.process.pid]
    assert starts == ["holder", "later"]


@pytest.mark.skipif(celery.VERSION < (5, 5), reason="a cold shutdown cancels no request")
@pytest.mark.parametrize("task", ["queue", "queue_late"])
def test_a_call_that_has_just_failed_keeps_its_error_in_a_cold_shutdown(redis_lab, name, task):
    lab = redis_lab(imports=["tests.support.lingering"])
    worker = lab.start(slots=1)
    result = getattr(lab.t, task).delay(name, how="fail")
    lab.logged(result, "raised unexpected")
    worker.process.send_signal(signal.SIGQUIT)
    worker.process.wait(60)
    stored = result.backend.get_task_meta(result.id, cache=False)
    assert (stored["status"], repr(stored["result"])) == ("FAILURE", repr(ValueError(name)))


@pytest.mark.skipif(celery.VERSION < (5, 5), reason="a cold shutdown cancels no request")
def test_a_cancelled_call_does_not_keep_the_error_of_an_earlier_run_of_its_id(redis_lab, name):
    lab = redis_lab()
    worker = lab.start(slots=1)
    earlier = lab.t.queue.delay(f"{name}2", how="fail")
    assert outcome(earlier)[0] == "FAILURE"
    until(lambda: time.time() > earlier.date_done.timestamp() + 1.1)
    lab.t.queue.apply_async((name,), {"gate": name}, task_id=earlier.id)
    lab.seen(name)
    lab.accepted(earlier, count=2)
    worker.process.send_signal(signal.SIGQUIT)
    worker.process.wait(60)
    assert earlier.backend.get_task_meta(earlier.id, cache=False)["status"] == "RETRY"


def test_a_call_ends_if_a_result_is_collected_as_it_sends_its_errback(redis_lab, name):
    """Under redis-py 5.3, the child would wait for a mutex that it holds."""
    lab = redis_lab(imports=["tests.support.late_garbage"])
    lab.start(slots=1)
    for count in 1, 2, 3:
        errback = lab.t.note.s(name=name)
        result = lab.t.skip.apply_async((name,), {"how": "fail"}, link_error=errback)
        lab.logged(result, "raised unexpected")
        lab.seen(name, "note", count)
