"""Celery's own options and headers mean what they mean without a lock."""

import math
import re
from contextlib import ExitStack

import pytest

from celery_dlock import ConfigurationError, Lock
from celery_dlock._admission.changes import scheduled
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import line_of
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._step import Batch, Step
from tests.support.lab import outcome, value
from tests.support.proxy import Proxy
from tests.support.servers import Redis
from tests.support.waiting import until
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server

FIELDS = "sending sent from_holder reserved twin copied since shown warned waits delay misses"
WRONG = ["0.5", -1, 1e300, math.nan, [1], {"a": 1}, None, "\x00\ud800", 10**40]


@pytest.fixture(scope="module")
def broker():
    return None


@pytest.mark.parametrize("wrong", WRONG, ids=ascii)
def test_a_wrong_value_in_the_header_is_ignored_and_logged(lab, name, wrong):
    fields = dict.fromkeys([*FIELDS.split(), "reason", "entry", "rank", "turn"], wrong)
    headers = {"dlock": {"v": 1, "id": name, **fields}}
    with Lock(f"res:{name}"):
        result = lab.app.send_task("queue", (name, "runs"), task_id=name, headers=headers)
        until(lambda: lab.waiting(lab.t.queue, name), what=lab.logs)
    assert value(result) == "runs"
    assert f"delay can't be {wrong!r:.40}" in lab.logs()


@pytest.mark.parametrize("header", ["text", [1], {"v": "1"}, {"v": 2}])
def test_a_header_of_another_shape_is_ignored_and_logged(lab, name, header):
    result = lab.app.send_task("skip", (name, "runs"), headers={"dlock": header})
    assert value(result) == "runs"
    assert f"[{result.id}]: ignoring what is wrong in its header" in lab.logs()


def test_a_policy_of_a_later_release_is_refused_with_the_cause(lab, name):
    headers = {"dlock": {"v": 1, "id": name, "on_conflict": "teleport"}}
    state, error = outcome(lab.app.send_task("skip", (name,), task_id=name, headers=headers))
    assert (state, type(error), lab.history(name)) == ("FAILURE", ConfigurationError, [])
    assert "'teleport'" in str(error)
    assert "newer celery-dlock" in str(error)


def test_a_call_is_not_skipped_for_a_turn_that_is_never_used(lab, name):
    key = Name(f"res:{name}")
    lab.backend.acquire(key, Claim("other", 600, Caller("transfer", "id").info(rank=1)))
    result = lab.t.skip_shared.delay(name, "runs")
    lab.logged(result, "retrying")
    lab.backend.release(key, "other")
    assert value(result) == "runs"


def test_a_call_is_skipped_for_a_holder_that_has_all_its_keys(lab, name):
    lab.hold(lab.t.transfer, name, other="z")
    assert outcome(lab.t.skip_shared.delay(name))[0] == "REVOKED"


def test_a_fork_that_exits_leaves_the_lease_to_its_parent(redis_lab, name):
    lab = redis_lab()
    lab.start(pool="threads", slots=2)
    lab.hold(lab.t.skip, name, how="fork")
    child = lab.seen(name, "forked")["child"]
    assert lab.seen(name, "end")["pid"] == child
    assert outcome(lab.t.skip.delay(name))[0] == "REVOKED"


def test_a_silent_store_does_not_use_up_a_time_limit(redis_lab, name):
    with Redis() as store, Proxy(store.port) as proxy:
        lab = redis_lab(dlock_backend_url=f"redis://127.0.0.1:{proxy.port}/0")
        lab.start(slots=4)
        ending = lab.hold(lab.t.limited, name)
        proxy.silent = True
        lab.open(name)
        results = [lab.t.limited.delay("a", "hard"), lab.t.limited_softly.delay("b", "soft")]
        results.append(lab.t.skip.apply_async(("c", "per call"), time_limit=1.5))
        assert value(ending) == "holder"
        for result in results:
            lab.logged(result, "retrying", count=3)
        proxy.heal()
        assert [value(result) for result in results] == ["hard", "soft", "per call"]


def test_only_a_start_spends_the_rate_limit(redis_lab, name):
    lab = redis_lab()
    lab.start(slots=2)
    with Lock(f"res:{name}"):
        for waiter in [lab.t.rated.delay(name, n) for n in range(6)]:
            lab.logged(waiter, "retrying", count=2)
        assert value(lab.t.rated.delay("free", "first")) == "first"
        lab.logged(lab.t.rated.delay("free", "an hour later"), "received")
        value(lab.t.echo.delay("behind it"))
        assert lab.labels("free") == ["first"]


def test_a_failure_that_the_broker_brings_back_runs_again(tmp_path, rabbitmq, name):
    back = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name}
    queues = {"task_queues": {name: {"queue_arguments": back}}, "task_default_queue": name}
    with ExitStack() as stack:
        lab = open_lab(stack, tmp_path, rabbitmq, **queues)
        lab.start(slots=1)
        with Lock(f"res:{name}"):
            options = {"kwargs": {"how": "fail_once", "seconds": 4}}
            result = lab.park(lab.t.unacknowledged, name, "again", **options)
        lab.logged(result, "succeeded")  # Though lock_max_wait has passed since its first wait.
        assert lab.labels(name) == ["again", "again"]


@pytest.mark.parametrize("send_task", [False, True])
def test_the_copies_of_a_message_with_a_countdown_run_once(redis_lab, name, send_task):
    lab = redis_lab(redeliver=True)
    lab.start(slots=1)
    send = (lambda *a, **k: lab.app.send_task("skip", *a, **k)) if send_task else None
    result = (send or lab.t.skip.apply_async)((name, "once"), countdown=6)
    assert value(result) == "once"
    copies = lab.logs().count(f"[{result.id}] received") - 1
    assert copies > 0
    lab.logged(result, "dropped", count=copies)
    assert lab.labels(name) == ["once"]


def test_one_key_that_can_t_be_read_holds_up_no_other(redis_lab, name):
    lab = redis_lab()
    lab.start(slots=1)
    broken = [f"{name}{n}" for n in range(4)]
    for each in [*broken, name]:
        lab.backend.acquire(Name(f"res:{each}"), Claim("dead", 600))
        waiter = lab.park(lab.t.queue, each, "woken")
    for each in broken:
        lab.redis.client.set(f"{lab.queue}:lease:lock:res:{each}", "not JSON")
        lab.backend.apply(Step([Batch((), [scheduled(line_of(Name(f"res:{each}")))])]))
    lab.backend.release(Name(f"res:{name}"), "dead")  # Only the sweep can wake it.
    assert value(waiter) == "woken"
    for each in broken:
        until(lambda each=each: re.search(f"passes over .*res:{each}", lab.logs()), what=lab.logs)
