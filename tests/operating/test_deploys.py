"""The backlog, and calls whose queue or task a deploy has changed."""

import os
import signal
import subprocess
import sys

import click
import pytest
from celery.exceptions import WorkerShutdown

from celery_dlock import Lock
from celery_dlock._admin import backlog, facts
from celery_dlock._admission import changes, state
from celery_dlock._celery.app import runtime_of
from celery_dlock._cli import job
from celery_dlock.backends import Name
from celery_dlock.backends._step import Batch, Delete, Step, micros
from celery_dlock.web import create_app
from tests.operating.desk import invoke
from tests.support import lines
from tests.support.lab import value
from tests.support.servers import ROOT
from tests.support.waiting import until

KILLED_HALFWAY = """
import json, os, signal, sys
from celery_dlock._admission.link import Link
from celery_dlock._cli.moving import Moving
from tests.operating.desk import invoke
from tests.support.tasks import make_app

writes, ask = [], Link.ask

def dying(self, batches=(), reads=()):
    reply = ask(self, batches, reads)
    writes.extend(batches)
    if len(writes) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return reply

Link.ask, Moving.at_once = dying, 4
invoke(make_app(**json.loads(os.environ["LAB"])), *sys.argv[1:])
"""


@pytest.fixture
def desk(parking_desk):
    return parking_desk


def counts(desk):
    return [(row["queue"], row["task"], row["waiting"]) for row in desk.json("backlog")]


def ids(results):
    return [result.id for result in results]


def test_the_backlog_counts_each_call_from_its_wait_to_its_start(desk):
    assert desk.run("backlog") == "No call is waiting.\n"
    desk.occupy("res:a")
    desk.occupy("res:b")
    desk.t.queue_both.delay("a", other="b")
    desk.queue_up("a", 20)
    assert counts(desk) == [(desk.queue, "queue", 20), (desk.queue, "queue_both", 1)]
    titles, first, _ = map(str.split, desk.run("backlog").splitlines())
    assert (titles, first[:3]) == (
        ["QUEUE", "TASK", "WAITING", "OLDEST"],
        [desk.queue, "queue", "20"],
    )
    newer, older = (row["oldest"] for row in desk.json("backlog"))
    assert 0 < newer < older < 60
    for key in "res:b", "res:a":
        desk.run("break", key, "--yes")
    desk.work(most=6)
    assert counts(desk) == [(desk.queue, "queue", 15)]
    desk.work()
    assert counts(desk) == []


def test_the_backlog_reads_no_key_and_no_waiter(desk, monkeypatch):
    for number in range(40):
        desk.t.ordered_long.delay(number % 20)
    seen, apply = [], desk.backend.apply
    monkeypatch.setattr(desk.backend, "apply", lambda step: seen.append(step) or apply(step))
    assert counts(desk) == [(desk.queue, "ordered_long", 40)]
    (step,) = seen
    assert {(x.name.facet, x.count) for x in step.reads} == {("@backlog", 1), ("@due", 1)}


@pytest.mark.parametrize("after", range(1, 5))
def test_a_call_that_runs_between_two_requests_of_the_backlog_counts_once(desk, monkeypatch, after):
    desk.t.ordered_long.delay("a")
    (waiter,) = lines.stored(desk.backend)
    desk.backend.apply(Step([Batch((), [changes.due(waiter, -10)])]))  # The sweep is behind.
    reads, read_all = [], backlog.read_all

    def overtaken(*args):
        reads.append(read_all(*args))
        if len(reads) == after:
            desk.work()
        return reads[-1]

    monkeypatch.setattr(backlog, "read_all", overtaken)
    assert counts(desk) in ([], [(desk.queue, "ordered_long", 1)])
    assert len(desk.labels("a")) == 1


def test_a_call_that_died_with_the_last_worker_is_in_the_backlog(desk):
    desk.t.ordered_long.delay("a")
    (waiter,) = lines.stored(desk.backend)
    begun = [Delete(state.backlog_of(waiter), waiter.id), changes.due(waiter, -10)]
    desk.backend.apply(Step([Batch((), begun)]))
    assert counts(desk) == []
    desk.backend.release(Name("res:a"), waiter.turn)
    assert counts(desk) == [(desk.queue, "ordered_long", 1)]


def test_a_call_that_has_only_just_fallen_due_is_left_to_the_sweep(desk, monkeypatch):
    """Its worker may be storing its result, while the sweep is busy with an earlier call."""
    monkeypatch.setattr(backlog, "_UNSWEPT", micros(600))
    for key in "ab":
        desk.t.ordered_long.delay(key)
    for waiter, due in zip(lines.stored(desk.backend), (-1000, -1), strict=True):
        begun = [Delete(state.backlog_of(waiter), waiter.id), changes.due(waiter, due)]
        desk.backend.apply(Step([Batch((), begun)]))
        desk.backend.release(waiter.home, waiter.turn)
    assert counts(desk) == [(desk.queue, "ordered_long", 1)]


def test_a_call_that_runs_while_its_worker_shuts_down_leaves_the_store(desk):
    """A solo worker that is told to stop still runs the messages that RabbitMQ has sent it."""
    results = [desk.t.ordered_long.delay("a", n) for n in range(2)]
    try:
        raise WorkerShutdown(0)
    except WorkerShutdown:
        assert desk.work() == ids(results)
    assert not lines.stored(desk.backend)


def test_a_queue_that_no_worker_reads_is_named_and_its_calls_are_moved_in_order(desk, monkeypatch):
    old = f"{desk.queue}.old"
    results = [desk.t.ordered_long.apply_async(["a", n], queue=old) for n in range(3)]
    assert f"queue {old}" in desk.run("show", "res:a")
    assert "picking up" not in desk.run("check")
    monkeypatch.setattr(facts, "_PICK_UP", 0)
    for command in ("show", "res:a"), ("show", results[0].id), ("check",):
        assert f"no worker is picking up the message from queue {old}" in desk.run(*command)
    move = "move", "--queue", old, "--to-queue", desk.queue
    assert "3 waiting of ordered_long" in desk.run(*move, input="n\n", status=1)
    assert counts(desk) == [(old, "ordered_long", 3)]
    assert "Moved 3 of 3" in desk.run(*move, "--yes")
    assert counts(desk) == [(desk.queue, "ordered_long", 3)]
    assert desk.work() == ids(results)
    assert desk.work(queue=old) == ids(results[:1])
    assert (desk.labels("a"), counts(desk)) == ([0, 1, 2], [])


def test_a_renamed_call_runs_once_though_its_old_message_arrives(desk):
    results = [desk.t.ordered_long.delay("a", n) for n in range(3)]
    for old, new in ("ordered_long", "other"), ("other", "ordered_long"):
        assert "Moved 3 of 3" in desk.run("move", "--task", old, "--to-task", new, "--yes")
    desk.define("other", lock_key="res:a", lock_ordered=True, on_conflict="queue")
    desk.work()
    assert (desk.labels("a"), counts(desk)) == ([0, 1, 2], [])
    assert [result.result for result in results] == [0, 1, 2]


def test_a_moved_call_keeps_its_place_among_those_that_stay(desk):
    desk.occupy("res:a")
    results = [task.delay("a") for task in (desk.t.queue, desk.t.queue_brief) * 2]
    desk.work()
    desk.define("new", lock_key="res:a", on_conflict="queue")
    desk.run("move", "--task", "queue_brief", "--to-task", "new", "--yes")
    desk.run("break", "res:a", "--yes")
    assert desk.work() == ids(results)
    assert [list(results[n].result) for n in (1, 3)] == [["a"], ["a"]]


def test_calls_whose_key_comes_from_the_tasks_name_are_renamed_in_order(desk):
    old, new = (desk.define(x, on_conflict="queue", lock_ordered=True) for x in ("old", "new"))
    desk.occupy(key := old.keys_for("a")[0])
    results = [old.delay("a") for _ in range(3)]
    desk.run("move", "--task", "old", "--to-task", "new", "--yes")
    desk.occupy(new_key := new.keys_for("a")[0])
    desk.run("break", key, "--yes")
    desk.work()
    assert [(row["key"], row["waiting"]) for row in desk.json("list")] == [(new_key, 3)]
    desk.run("break", new_key, "--yes")
    assert desk.work() == ids(results)
    assert ([x.state for x in results], counts(desk)) == (["SUCCESS"] * 3, [])


def test_a_call_that_is_woken_while_it_is_being_moved_is_moved_and_runs_once(desk, monkeypatch):
    def woken_meanwhile(*arguments, read=job.read_again):
        call = read(*arguments)
        desk.run("break", "res:a", "--yes")
        monkeypatch.undo()
        return call

    desk.occupy("res:a")
    desk.queue_up("a")
    monkeypatch.setattr(job, "read_again", woken_meanwhile)
    assert "Moved 1 of 1" in desk.run("move", "--to-queue", new := f"{desk.queue}.new", "--yes")
    assert len(desk.work(queue=new)) == len(desk.work()) == 1
    assert desk.labels("a") == [0]


def test_move_names_what_is_wrong_with_its_arguments(desk):
    assert "Give --to-queue or --to-task" in desk.run("move", "--queue", "a", status=2)
    assert "--to-task needs --task" in desk.run("move", "--to-task", "a", status=2)
    output = desk.run("move", "--task", "queue", "--to-task", "typo")
    assert "no task named typo" in output
    assert "No such call is waiting" in output


def test_a_move_that_is_killed_halfway_loses_and_doubles_nothing(desk):
    old, move = f"{desk.queue}.old", ("move", "--to-queue", desk.queue, "--yes")
    desk.occupy("res:a")
    results = [desk.t.ordered_long.apply_async(["a", n], queue=old) for n in range(10)]
    command = [sys.executable, "-c", KILLED_HALFWAY, *move]
    killed = subprocess.run(command, cwd=ROOT, env={**os.environ, "LAB": desk.settings})
    assert killed.returncode == -signal.SIGKILL
    assert sorted(counts(desk)) == [(desk.queue, "ordered_long", 5), (old, "ordered_long", 5)]
    assert "Moved 5 of 5" in desk.run(*move, "--queue", old)
    desk.run("break", "res:a", "--yes")
    assert desk.work() == ids(results)
    desk.work(queue=old)
    assert (desk.labels("a"), lines.stored(desk.backend)) == (list(range(10)), [])


@pytest.mark.server
def test_the_calls_of_an_unknown_task_hold_up_no_one_and_are_kept_for_a_move(lab, monkeypatch):
    with Lock("res:a", backend=lab.backend):
        with monkeypatch.context() as patch:
            patch.setattr(lab.t.ordered, "name", "gone")
            stranded = [lab.t.ordered.delay("a", n) for n in range(3)]
        behind = lab.t.ordered.delay("a", "behind")
        assert "3 waiting of gone" in invoke(lab.app, "check")
        lab.start(slots=1)
    assert value(behind) == "behind"
    for command in ("show", "res:a"), ("show", stranded[0].id), ("check",):
        assert f"no worker of queue {lab.queue} knows the task gone" in invoke(lab.app, *command)
    assert [result.state for result in stranded] == ["PENDING"] * 3
    invoke(lab.app, "move", "--task", "gone", "--to-task", "ordered", "--yes")
    assert [value(result) for result in stranded] == [0, 1, 2]
    assert lab.labels("a") == ["behind", 0, 1, 2]


@pytest.mark.server
def test_a_fleet_scales_from_no_workers_and_back(lab, redis_server):
    """By /backlog.json and the length of the broker's queue alone."""
    client, fleet = create_app(lab.app).test_client(), []

    def scale():
        rows = client.get("/backlog.json").json
        has_work = any(x["queue"] == lab.queue for x in rows) or redis_server.client.llen(lab.queue)
        if has_work and not fleet:
            fleet.append(lab.start(pool="solo"))
        elif fleet and not has_work:
            (worker := fleet.pop()).process.terminate()
            worker.process.wait()
        return not fleet

    assert scale()
    invoke(lab.app, "pause", "res:a", "600")
    results = [lab.t.ordered.delay("a", n) for n in range(20)]
    assert redis_server.client.llen(lab.queue) <= 1
    until(lambda: not scale() and not redis_server.client.llen(lab.queue))
    assert not scale()
    invoke(lab.app, "resume", "res:a")
    until(scale, what=lab.logs)
    assert lab.labels("a") == list(range(20))
    assert [result.state for result in results] == ["SUCCESS"] * 20
    assert (len(lab.workers), backlog.read(runtime_of(lab.app).store())) == (1, [])


@pytest.mark.parametrize(
    ("command", "most"),
    [(("move", "--to-queue", "new"), 15), (("flush", "*"), 35), (("flush", "*", "--revoke"), 35)],
)
def test_many_calls_are_changed_in_few_requests(desk, monkeypatch, command, most):
    def begin_counting(*_, **__):
        monkeypatch.setattr(desk.backend, "apply", lambda step: seen.append(step) or apply(step))

    desk.occupy("res:a")
    desk.queue_up("a", 100)
    seen, apply = [], desk.backend.apply
    monkeypatch.setattr(click, "confirm", begin_counting)
    assert "100 of 100" in desk.run(*command)
    assert 0 < len(seen) <= most


def test_large_messages_are_moved_one_in_each_request(desk, monkeypatch):
    desk.occupy("res:a")
    for label in "small", *["x" * 200_000] * 3:
        desk.t.queue.delay("a", label)
    desk.work()
    seen, apply = [], desk.backend.apply
    monkeypatch.setattr(desk.backend, "apply", lambda step: seen.append(step) or apply(step))
    assert "Moved 4 of 4" in desk.run("move", "--to-queue", "new", "--yes")
    assert max(len(step.batches) for step in seen) == 1
