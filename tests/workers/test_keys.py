"""Two calls share a key exactly when they are the same call."""

import os
import signal
from contextlib import ExitStack

import celery
import pytest
from celery import signals

from celery_dlock import DuplicateTask, Lock
from tests.support import keyed
from tests.support.keyed import Login, Order, as_tenant
from tests.support.lab import Lab, outcome, value
from tests.support.lines import stored
from tests.support.releases import Release
from tests.support.servers import Redis
from tests.support.waiting import until
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server
dumps_models = pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery can't send a model")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ExitStack() as stack:
        lab = open_lab(
            stack,
            tmp_path_factory.mktemp("lab"),
            None,
            task_send_sent_event=True,
            imports=["tests.support.keyed"],
        )
        lab.k = keyed.define(lab.app, lab.folder)
        lab.start(slots=4)
        yield lab


@pytest.fixture
def lab(shared, name):
    shared.app.set_current()
    yield shared
    shared.open(name)


@pytest.fixture
def by_signal():
    signals.before_task_publish.connect(keyed.add_tenant)
    yield
    signals.before_task_publish.disconnect(keyed.add_tenant)


@pytest.fixture(params=["option", "signal", "base class"])
def send(request, lab):
    """Sends a tenant's call, with the header added in one of the three ways."""
    if request.param == "signal":
        request.getfixturevalue("by_signal")

    def send(task, tenant, *args):
        task = getattr(lab.k, f"based_{task}" if request.param == "base class" else task)
        if request.param == "option":
            return task.apply_async(args, headers={"_schema_name": tenant})
        with as_tenant(tenant):
            return task.delay(*args)

    return send


@pytest.mark.parametrize("task", ["skip", "join", "deduped", "ordered"])
def test_each_tenant_s_call_runs_and_gets_its_own_result(lab, name, send, task):
    results = [send(task, tenant, name) for tenant in (None, "a", "b")]
    lab.seen(name, count=3)
    lab.open(name)
    assert [value(result) for result in results] == ["None", "a", "b"]


def test_one_tenant_s_calls_are_still_duplicates(lab, name, send):
    first, deduped = send("skip", "a", name), send("deduped", "a", name)
    send("refusing", "a", name)
    lab.seen(name, count=3)
    assert outcome(send("skip", "a", name))[0] == "REVOKED"
    assert send("deduped", "a", name).id == deduped.id
    with pytest.raises(DuplicateTask):
        send("refusing", "a", name)
    lab.open(name)
    assert (value(first), value(deduped)) == ("a", "a")
    assert value(send("deduped", "a", name, "2")) == "a2"


def test_one_tenant_s_calls_keep_their_order(lab, name, send):
    results = [send("ordered", "a", name, str(n)) for n in range(5)]
    lab.open(name)
    assert [value(x) for x in results] == lab.labels(name) == [f"a{n}" for n in range(5)]


def test_tenants_that_share_a_lock_key_do_not_replace_each_other_s_calls(lab, name):
    lab.open(name)
    with Lock(f"res:{name}"):
        results = [lab.park(lab.k.shared, name, headers={"_schema_name": x}) for x in "ab"]
    assert [value(result) for result in results] == ["a", "b"]


def test_the_key_of_a_tenant_s_killed_child_is_released(lab, name):
    doomed = lab.k.long.apply_async((name,), headers={"_schema_name": "a"})
    lab.seen(name)
    show = command(
        lab, "show", "keyed.long", "-a", f'["{name}"]', "--headers", '{"_schema_name": "a"}'
    )
    assert doomed.id in show
    (key,) = lab.k.long._dlock.options.keys((name,), {}, {"_schema_name": "a"})
    os.kill(Lock(key).holders()[0].pid, signal.SIGKILL)
    lab.open(name)
    assert value(lab.k.long.apply_async((name, "2"), headers={"_schema_name": "a"})) == "a2"


def test_each_secret_gets_its_own_result(lab, name):
    results = [lab.k.log_in.delay(name, Login(token=token)) for token in ("one", "two")]
    lab.seen(name, count=2)
    lab.open(name)
    assert [value(result) for result in results] == ["one", "two"]


@dumps_models
def test_a_model_and_its_dict_do_not_run_at_once(lab, name):
    lab.k.ship.delay(name, Order(id=1))
    lab.seen(name)
    assert outcome(lab.k.ship.delay(name, {"id": 1}))[0] == "REVOKED"


@dumps_models
def test_the_worker_ends_the_reservation_of_a_model_that_was_dumped_in_part(lab, name):
    first = lab.k.ship_once.delay(name, Order(id=1))
    lab.seen(name)
    assert lab.k.ship_once.delay(name, {"id": 1}).id == first.id
    lab.open(name)
    until(lambda: f"[{first.id}] succeeded" in lab.logs())
    assert lab.k.ship_once.delay(name, Order(id=1)).id != first.id
    lab.seen(name, count=2)


def apart(prefix):
    return {"dlock_prefix": None, "broker_transport_options": {"global_keyprefix": prefix}}


def test_apps_with_different_global_keyprefixes_share_nothing(lab, tmp_path, name):
    with Lab(tmp_path, lab.redis.url, lab.redis.url, **apart("production:")) as production:
        production.start(slots=1)
        with Lab(tmp_path, lab.redis.url, lab.redis.url, **apart("staging:")) as staging:
            (key,) = staging.t.skip.keys_for(name)
            with Lock(key, backend=staging.backend):
                assert value(production.t.skip.delay(name, "ran")) == "ran"


def command(lab, *arguments):
    done = lab.command(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def park_on_release(lab, commit, url, prefix, name, sends):
    """Have a worker of that release park these calls, and stop it."""
    release = Release(commit, lab.folder / "release")
    old = release.start(lab, slots=1)
    keys = {key for task, *_ in sends for key in lab.app.tasks[task].keys_for(name)}
    store = f"store = open_backend({url!r}, prefix={prefix!r})\n"
    release.run(lab, store + f"for key in {keys}: store.acquire(Name(key), Claim('test', 600))")
    results = []
    for task, label, options in sends:
        results.append(lab.app.send_task(task, (name, label), **options))
        lab.logged(results[-1], "parked")
    old.teardown()
    release.run(lab, store + f"for key in {keys}: store.release(Name(key), 'test')")
    return results


def test_the_upgrade_step_moves_what_0_2_0_parked_under_the_plain_prefix(redis_lab, name):
    lab = redis_lab(**apart("shop:"))
    sends = [(task, n, {}) for n, task in enumerate(["ordered"] * 3 + ["queue"] * 3)]
    results = park_on_release(lab, "733307b", lab.redis.url, "dlock", name, sends)
    assert "--prefix dlock flush" in command(lab, "check")
    assert "Sent 6 of 6" in command(lab, "--prefix", "dlock", "flush", "*", "--yes")
    assert "--prefix dlock flush" not in command(lab, "check")
    lab.start(slots=2)
    assert [value(result) for result in results] == list(range(6))
    assert [n for n in lab.labels(name) if n < 3] == [0, 1, 2]


def test_the_upgrade_step_finds_what_0_1_0_parked_in_database_0(tmp_path, name):
    with Redis() as redis:
        server = redis.url.rpartition("/")[0]
        with Lab(tmp_path, server, redis.url, broker_vhost="3") as lab:
            results = park_on_release(
                lab, "64f6250", f"{server}/0", lab.queue, name, [("queue", n, {}) for n in range(6)]
            )
            assert f"res:{name}" not in command(lab, "list")
            assert f"res:{name}" in command(lab, "--store", f"{server}/0", "list")
            command(lab, "--store", f"{server}/0", "flush", "*", "--any-broker", "--yes")
            lab.start(slots=2)
            assert [value(result) for result in results] == list(range(6))


@pytest.mark.parametrize("task", ["keyed.long", "keyed.ordered"])
def test_the_calls_that_0_2_0_parked_under_one_key_for_all_tenants_run(redis_lab, name, task):
    lab = redis_lab(imports=["tests.support.keyed"])
    keyed.define(lab.app, lab.folder)
    lab.open(name)
    sends = [(task, n, {"headers": {"_schema_name": x}}) for n, x in enumerate("abab")]
    results = park_on_release(lab, "733307b", lab.redis.url, lab.queue, name, sends)
    command(lab, "flush", "*", "--yes")
    lab.start(slots=2)
    assert [value(result) for result in results] == ["a0", "b1", "a2", "b3"]
    until(lambda: not stored(lab.backend))


@pytest.mark.parametrize("task", ["skip", "ordered"])
def test_the_headers_of_a_route_arrive(redis_lab, name, task):
    lab = redis_lab(task_routes={task: {"headers": {"_schema_name": "a", "routed": 1}}})
    lab.start(slots=1)
    assert value(getattr(lab.t, task).delay(name, "routed")) == "routed"
    assert lab.seen(name)["seen"]["headers"].items() >= {"_schema_name": "a", "routed": 1}.items()
    assert "dlock" in lab.seen(name)["seen"]["headers"]
    value(getattr(lab.t, task).apply_async((name,), headers={"own": 1}))
    assert "routed" not in lab.seen(name, count=2)["seen"]["headers"]  # As for any task.
