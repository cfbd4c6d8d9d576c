"""Locking a task changes nothing else about it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import celery
import pytest
from celery import Celery, chain, chord, group

from celery_dlock import DuplicateTask, Lock, SingletonTask, TaskSkipped
from tests.operating.desk import invoke
from tests.support.lab import Lab, Worker, outcome, value
from tests.support.unchanged_tasks import add_tasks
from tests.support.waiting import until
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("lab")
        lab = open_lab(stack, folder, None)
        lab.u = add_tasks(lab.app, folder)
        lab.start("--include", "tests.support.unchanged_tasks", slots=3)
        yield lab


@pytest.fixture
def lab(module_lab):
    module_lab.app.set_current()
    return module_lab


@contextmanager
def held(lab, task, name):
    holder = lab.hold(task, name)
    try:
        yield
    finally:
        lab.open(name)
        value(holder)


@pytest.mark.parametrize("task", ["needy", "keyed"])
def test_an_error_in_a_lock_function_is_retried_as_one_in_the_body(lab, name, task):
    result = getattr(lab.u, task).delay(name, "ran")
    lab.seen(name, "down", count=3)
    lab.open(f"database-{name}")
    assert value(result) == "ran"
    assert lab.labels(name) == ["ran"]


@pytest.mark.parametrize(("task", "tries"), [("needy_twice", 3), ("needy_once", 1)])
def test_the_limits_of_autoretry_hold_for_lock_needs(lab, name, task, tries):
    state, error = outcome(getattr(lab.u, task).delay(name))
    assert (state, type(error)) == ("FAILURE", ConnectionError)
    assert len(lab.history(name, "down")) == tries


def test_an_ordered_call_keeps_its_place_while_lock_needs_is_retried(lab, name):
    results = [lab.u.needy_in_order.delay(name, label) for label in range(3)]
    lab.seen(name, "down", count=3)
    lab.open(f"database-{name}")
    assert [value(result) for result in results] == lab.labels(name) == [0, 1, 2]


def test_a_call_stays_pending_while_lock_needs_is_retried(lab, name):
    first = lab.u.needy_deduped.delay(name)
    lab.logged(first, "retry", count=2)
    assert lab.u.needy_deduped.delay(name).id == first.id
    lab.open(f"database-{name}")
    value(first)


def test_an_eager_call_retries_lock_needs_and_a_direct_call_does_not(lab, name):
    assert isinstance(lab.u.needy_twice.apply((name,)).result, ConnectionError)
    assert len(lab.history(name, "down")) == 3
    with pytest.raises(ConnectionError):
        lab.u.needy_twice(name)
    assert len(lab.history(name, "down")) == 4


def failing(lab, name, *errbacks):
    return lab.t.skip.apply_async((name,), {"how": "fail"}, link_error=list(errbacks))


def test_a_locked_errback_runs_once_for_each_failed_call(lab, name):
    errbacks = lab.u.errback.s(name), lab.t.note.s(name=name)
    failed = [failing(lab, f"{name}{n}", *errbacks) for n in range(3)]
    lab.seen(name, "note", count=3)
    calls = [(line["failed"], line["error"]) for line in lab.history(name, "errback")]
    assert sorted(calls) == sorted((result.id, "ValueError") for result in failed)


def test_a_locked_errback_runs_in_the_main_process_for_a_child_that_was_killed(lab, name):
    errback = lab.u.errback.s(name)
    result = lab.t.skip.apply_async((name,), {"gate": name}, link_error=errback)
    os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    assert lab.seen(name, "errback")["failed"] == result.id


def test_an_errback_with_a_key_of_its_own_follows_its_policy_and_stops_no_other(lab, name):
    errbacks = lab.u.errback_by_name.s(name), lab.u.errback.s(f"{name}-other")
    with held(lab, lab.t.queue, name):
        failing(lab, f"{name}1", *errbacks, lab.u.errback_in_line.s(name))
        lab.seen(f"{name}-other", "errback")
        assert not lab.history(name, "errback")
    lab.seen(name, "errback")
    assert "raised an exception" not in lab.logs()


def items(name):
    return [(name, 0), *((f"{name}-other", n) for n in range(1, 5))]


def test_a_skipped_item_of_a_chunk_gives_none_and_the_others_run(lab, name):
    with held(lab, lab.t.skip, name):
        (part,) = lab.t.skip.chunks(items(name), 5).apply_async().results
        assert value(part) == [None, 1, 2, 3, 4]
        assert value(lab.t.skip.map([name, f"{name}-map"]).delay()) == [None, None]
        assert lab.t.skip.starmap(items(name)).apply().result == [None, 1, 2, 3, 4]
    assert lab.labels(name) == ["holder"]
    assert lab.history(f"{name}-map", "start")


def test_a_skipped_item_gives_its_skip_result(lab, name):
    with held(lab, lab.t.skip_to_value, name):
        assert value(lab.t.skip_to_value.starmap(items(name)).delay()) == ["skipped", 1, 2, 3, 4]


def test_an_item_that_raises_for_a_conflict_fails_its_map_once_the_others_have_run(lab, name):
    with held(lab, lab.t.raises, name):
        state, error = outcome(lab.t.raises.starmap(items(name)).delay())
    assert (state, type(error)) == ("FAILURE", DuplicateTask)
    assert lab.labels(f"{name}-other") == [1, 2, 3, 4]


def test_an_item_that_waits_lets_other_keys_pass_and_keeps_its_order(lab, name):
    with held(lab, lab.t.queue, name):
        result = lab.u.hasty.starmap([*items(name), (name, 5)]).delay()
        lab.seen(f"{name}-other", count=4)
        until(lambda: "unchanged.hasty[] timed out" in lab.logs(), what=lab.logs)  # Past its TTL.
    assert value(result) == [0, 1, 2, 3, 4, 5]
    assert lab.labels(name) == ["holder", 0, 5]


def test_an_error_in_the_body_of_an_item_ends_its_map_as_in_celery(lab, name):
    fails = (f"{name}-fails", None, None, 0, "fail")
    with held(lab, lab.t.queue, name):
        result = lab.t.queue.starmap([(name, 0), fails, (f"{name}-later", 1)]).delay()
        lab.seen(f"{name}-fails", "end")
    assert isinstance(outcome(result)[1], ValueError)
    assert (lab.labels(name), lab.labels(f"{name}-later")) == (["holder", 0], [])


@pytest.mark.parametrize("replacer", ["replace", "replace_locked"])
@pytest.mark.parametrize("how", ["task", "chain", "group"])
def test_a_link_that_follows_a_replaced_task_is_skipped(lab, name, replacer, how):
    first = getattr(lab.u, replacer).si(how, name)
    with held(lab, lab.t.skip, name):
        for rest in [], [lab.t.echo.s()]:
            state, error = outcome(chain(first.clone(), *rest, lab.t.skip.si(name)).delay())
            assert (state, type(error)) == ("REVOKED", TaskSkipped)


def test_a_group_that_follows_a_replaced_task_is_skipped(lab, name):
    members = group(lab.t.skip.si(name), lab.t.echo.si(1))
    with held(lab, lab.t.skip, name):
        results = chain(lab.u.replace.si("task", name), members).delay().results
        assert [outcome(result)[0] for result in results] == ["REVOKED", "SUCCESS"]


@pytest.mark.parametrize("how", ["locked", "locked last"])
def test_a_replacement_still_waits(lab, name, how):
    with held(lab, lab.t.skip, name):
        result = chain(lab.u.replace.si(how, name), lab.t.echo.si("end")).delay()
        lab.logged(result.parent, "is waiting")
    assert value(result) == "end"


def every_result(result):
    for member in getattr(result, "results", ()):
        yield from every_result(member)
    if not hasattr(result, "results"):
        yield result
    if result.parent:
        yield from every_result(result.parent)


RESTS = {
    "task": lambda e: [e(), e()],
    "group": lambda e: [group(e(), e())],
    "group of chains": lambda e: [e(), group(e() | e(), e())],
    "chord": lambda e: [group(e(), e()), e(), e()],
    "chord with a group for its body": lambda e: [chord([e(), e()], group(e(), e()))],
}


@pytest.mark.parametrize("rest", RESTS)
@pytest.mark.parametrize("ignores", [False, True])
def test_all_that_follows_a_skipped_link_ends(lab, name, rest, ignores):
    task = lab.u.quiet if ignores else lab.t.skip
    with taken(lab, task, name):
        first = task.si(name).set(task_id=name)
        results = list(every_result(chain(first, *RESTS[rest](lambda: lab.t.echo.si(1))).delay()))
        assert {outcome(result)[0] for result in results if result.id != name} == {"REVOKED"}
    assert lab.app.AsyncResult(name).state == ("PENDING" if ignores else "REVOKED")


@pytest.mark.parametrize("rest", RESTS)
def test_a_chord_fails_whatever_follows_a_skipped_link_in_its_header(lab, name, rest):
    member = chain(lab.t.skip.si(name), *RESTS[rest](lambda: lab.t.echo.si(1)))
    with taken(lab, lab.t.skip, name):
        assert outcome(chord([member, lab.t.echo.si(1)], lab.t.echo.s()).delay())[0] == "FAILURE"


def test_the_rest_of_a_chain_ends_under_protocol_1(tmp_path, name):
    with ExitStack() as stack:
        old = open_lab(stack, tmp_path, None, task_protocol=1)
        old.start(pool="solo")
        with taken(old, old.t.skip, name):
            result = chain(old.t.skip.si(name), old.t.echo.s(), old.t.echo.s()).delay()
            assert {outcome(each)[0] for each in every_result(result)} == {"REVOKED"}


@contextmanager
def taken(lab, task, name):
    """From another thread: what a key's own holder sends is never skipped."""
    lock = Lock(task.keys_for(name)[0], backend=lab.backend)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lock.acquire).result()
        try:
            yield
        finally:
            thread.submit(lock.release).result()


@pytest.mark.parametrize("task", ["own_queue", "bare_queue"])
def test_a_call_with_a_strategy_of_its_own_is_parked(lab, name, task):
    with held(lab, lab.t.queue, name):
        results = [lab.park(getattr(lab.u, task), name, label) for label in range(4)]
    assert [value(result) for result in results] == lab.labels(name)[1:] == [0, 1, 2, 3]


@pytest.mark.parametrize("task", ["own_retry", "bare_retry"])
def test_a_call_with_a_strategy_of_its_own_pauses_between_its_tries(lab, name, task):
    with held(lab, lab.t.queue, name):
        began, result = time.monotonic(), getattr(lab.u, task).delay(name, "ran")
        lab.logged(result, "is waiting", count=5)
        assert time.monotonic() - began >= (0.1 + 0.2 + 0.4 + 0.8) / 2
    assert value(result) == "ran"


def test_a_call_that_ignores_its_result_stands_in_for_none_that_does_not(lab, name):
    lab.t.deduped_queue.apply_async((name,), queue=f"{lab.queue}.unread", ignore_result=True)
    assert value(lab.t.deduped_queue.delay(name, "ran")) == "ran"


def test_a_worker_refuses_dedupe_on_send_with_rpc(tmp_path):
    with Lab(tmp_path, "memory://", "rpc://", dlock_backend_url="memory://") as lab:
        lab.workers.append(worker := Worker(lab, pool="solo"))
        until(lambda: worker.status == "exited", what=worker.logs)
        assert "task deduped: dedupe_on_send=True: rpc://" in worker.logs()


def test_rpc_will_do_if_no_caller_is_given_the_result_of_another():
    app = Celery(backend="rpc://", set_as_current=False)
    app.conf.dlock_backend_url = "memory://"

    def body():
        pass

    deduped = {"base": SingletonTask, "dedupe_on_send": True, "shared": False}
    app.task(body, name="quiet", ignore_result=True, **deduped)
    app.task(body, name="raises", on_conflict="raise", **deduped)
    invoke(app, "check")
    app.task(body, name="shares", **deduped)
    assert "task shares: dedupe_on_send" in invoke(app, "check", status=1)


@pytest.mark.skipif(celery.VERSION[:2] < (5, 5), reason="Celery has no soft shutdown")
@pytest.mark.parametrize("pool", ["threads", "prefork"])
def test_a_worker_in_a_soft_shutdown_starts_no_waiter(tmp_path, name, pool):
    with ExitStack() as stack:
        lab = open_lab(stack, tmp_path, None, worker_soft_shutdown_timeout=2)
        worker = lab.start(pool=pool, slots=2)
        lab.hold(lab.t.queue, name)
        for label in range(3):
            lab.park(lab.t.queue, name, label)
        worker.process.send_signal(signal.SIGQUIT)
        until(lambda: "Initiating Soft Shutdown" in worker.logs(), what=worker.logs)
        lab.open(name)
        until(lambda: worker.status == "exited", what=worker.logs)
        assert lab.labels(name) == ["holder"]
        assert lab.waiting(lab.t.queue, name) >= 2  # The first was woken, for other workers.
