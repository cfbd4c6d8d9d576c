"""Real prefork workers, and the operator's command, on each store."""

import json
import time
from contextlib import ExitStack

import pytest

from celery_dlock import Lock
from tests.operating.desk import invoke
from tests.support.coordinators import Consul, ZooKeeper
from tests.support.databases import MariaDB, MySQL, PostgreSQL
from tests.support.lab import Lab, Worker, outcome, value
from tests.support.redis_sets import Cluster, Redlock, Sentinel
from tests.support.waiting import until
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server

WITH_WAITLIST = ["SQLite", Sentinel, Cluster, PostgreSQL, MariaDB, MySQL, ZooKeeper, Consul]
WITHOUT_WAITLIST = [Redlock]


@pytest.fixture(
    scope="module", params=WITH_WAITLIST + WITHOUT_WAITLIST, ids=lambda s: getattr(s, "__name__", s)
)
def lab(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("lab")
    with ExitStack() as stack:
        url, options = f"db+sqlite:///{folder}/locks.db", {}
        if kind != "SQLite":
            servers = stack.enter_context(kind())
            url, options = servers.url, servers.options
        if kind is Redlock:
            options = {**options, "quarantine": 2}
            servers.await_voting(2)
        settings = {"dlock_backend_url": url, "dlock_backend_options": options}
        lab = open_lab(stack, folder, None, parking=kind in WITH_WAITLIST, **settings)
        lab.parks = kind in WITH_WAITLIST
        lab.start()
        yield lab


def test_a_task_outlives_its_ttl_and_its_duplicate_is_skipped(lab, name):
    holder = lab.hold(lab.t.skip_brief, name)
    first = lab.t.skip_brief.holders(name)[0]
    ends = time.monotonic() + first.expires_in
    until(lambda: time.monotonic() > ends + 0.5)
    assert outcome(lab.t.skip_brief.delay(name))[0] == "REVOKED"
    lab.open(name)
    assert value(holder) == "holder"
    assert lab.seen(name, "end")["lost"] is False


def test_calls_wait_in_turn_or_the_worker_says_which_stores_can(lab, name, tmp_path):
    if lab.parks:
        lab.hold(lab.t.queue, name)
        lab.hold(lab.t.coalesce, f"c{name}")
        waiters = [lab.park(lab.t.queue, name, n) for n in range(4)]
        *earlier, last = [lab.t.coalesce.delay(f"c{name}", n) for n in range(4)]
        assert {outcome(result)[0] for result in earlier} == {"REVOKED"}
        lab.open(name)
        lab.open(f"c{name}")
        assert [value(waiter) for waiter in waiters] == lab.labels(name)[1:] == [0, 1, 2, 3]
        assert value(last) == 3
    else:
        with Lab(tmp_path, **lab.config) as parking:
            parking.workers.append(worker := Worker(parking))
            assert worker.process.wait(60) != 0
            assert "has no waitlist" in worker.logs()
            assert "only Redlock has none" in worker.logs()


def test_calls_are_joined_and_debounced(lab, name):
    if not lab.parks:
        pytest.skip("the store has no waitlist")
    edits = [lab.t.debounced_at_most.delay(f"d{name}", n) for n in range(3)]
    lab.hold(lab.t.join_held, name)
    joiners = [lab.park(lab.t.join_held, name) for _ in range(2)]
    lab.open(name)
    assert [value(joiner) for joiner in joiners] == ["holder"] * 2
    assert (value(edits[-1]), lab.labels(f"d{name}")) == (2, [2])


def test_calls_are_de_duplicated_and_a_twin_is_dropped(lab, name):
    pending = lab.hold(lab.t.deduped, name)
    assert lab.t.deduped.delay(name).id == pending.id
    result, deliver = lab.capture(lab.t.skip_long, name, "real", gate=name)
    deliver()
    lab.seen(name, count=2)
    deliver()
    lab.logged(result, "retrying")
    lab.open(name)
    lab.logged(result, "dropped")
    assert lab.labels(name) == ["holder", "real"]


def test_an_operator_sees_a_holder_and_breaks_its_lease(lab, name):
    holder, key = lab.hold(lab.t.retry, name), f"res:{name}"
    (listed,) = json.loads(invoke(lab.app, "list", key, "--json"))
    assert (listed["waiting"], listed["holders"][0]["task_id"]) == (0, holder.id)
    assert holder.id in invoke(lab.app, "show", key)
    invoke(lab.app, "check")
    invoke(lab.app, "break", key, "--yes")
    with Lock(key, backend=lab.backend, wait=0):
        lab.open(name)
        lab.logged(holder, "lost")


def test_a_killed_worker_s_key_comes_free(lab, name):
    lab.hold(lab.t.skip_brief, name)
    lab.workers[-1].teardown()
    until(lambda: lab.t.skip_brief.holders(name) == [])
    lab.start()
    assert value(lab.t.skip_brief.delay(name, "next")) == "next"
