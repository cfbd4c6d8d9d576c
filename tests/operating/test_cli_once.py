"""The command on beats, joiners, debounces and workflows."""

from functools import partial

import click
import pytest

from celery_dlock import LockLost, SingletonTask, exclusive
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.beat import record
from celery_dlock._core.holders import Caller
from celery_dlock.web import create_app
from tests.operating.desk import Desk, invoke
from tests.support.lab import outcome
from tests.support.waiting import until


@pytest.fixture
def desk(tmp_path, sqlite_settings):
    with Desk(tmp_path, **sqlite_settings) as desk:
        yield desk


def test_a_beat_entry_is_listed_and_found_by_its_task(desk):
    key, tick = record.key_of("lab", "nightly"), record.Tick("nightly", lifetime=600.0)
    store = runtime_of(desk.app).store()
    record.write(store, key, tick, Caller("skip", "tick-id"), version="1", replacing="")
    assert desk.run("list").split()[9:11] == ["beat:lab:nightly", "beat"]
    for name in key, "skip":
        assert "entry 'nightly', skip[tick-id], was sent by the beat on" in desk.run("show", name)


def test_a_debounced_call_says_when_it_is_due(desk):
    def reindex():
        pass

    times = {"lock_debounce": 600, "lock_debounce_max": 7230}
    options = {"base": SingletonTask, "on_conflict": "coalesce", "shared": False, **times}
    result = desk.app.task(reindex, name="reindex", **options).delay()
    desk.work()
    assert "waits for the end of its debounce" in desk.run("show", "reindex")
    output = desk.run("show", result.id)
    assert "Needs the end of its debounce: 9m" in output
    assert "unless another call comes, and in 2h00m at the latest" in output


@pytest.mark.server
def test_a_joiner_says_whom_it_joins(lab):
    lab.start(slots=2)
    holder, joiner = lab.hold(lab.t.join, "a"), lab.park(lab.t.join, "a")
    assert "joins the running call" in invoke(lab.app, "show", "join")
    output = invoke(lab.app, "show", joiner.id)
    assert f"Held by join[{holder.id}]" in output
    assert "It joins the running call" in output
    assert "retry" not in output
    lab.open("a")
    outcome(joiner)
    shown = invoke(lab.app, "show", "join", "--args", '["a"]')
    assert f"The last run, join[{holder.id}], succeeded at" in shown


@pytest.mark.server
def test_a_workflow_is_one_holder_and_is_broken_though_it_has_moved_on(lab, monkeypatch):
    lab.start(slots=2)
    t = lab.t
    steps = t.plain.si("one").set(task_id="step-1") | t.plain.si("two").set(task_id="step-2")
    result = exclusive(steps | t.echo.si(1), "etl:7").delay()

    def is_at(step):
        output = invoke(lab.app, "show", "etl:7")
        return "1 running, 0 queued" in output and f"Running: plain[{step}]" in output

    def next_step(*_, **__):
        lab.open("one")
        until(lambda: is_at("step-2"))

    until(lambda: is_at("step-1"), what=lambda: invoke(lab.app, "show", "etl:7"))
    assert "Call plain[step-1] is running" in invoke(lab.app, "show", "step-1")
    monkeypatch.setattr(click, "confirm", next_step)
    assert f"Broken: celery_dlock.exclusive[{result.id}]" in invoke(lab.app, "break", "etl:7")
    lab.open("two")
    assert isinstance(outcome(result)[1], LockLost)


@pytest.mark.server
def test_several_workflows_on_a_key_each_name_their_step(lab):
    lab.start(slots=2)
    steps = (lab.t.plain.si(x).set(task_id=x) | lab.t.echo.si(1) for x in ("one", "two"))
    one, two = (exclusive(each, "etl", limit=2).delay() for each in steps)
    show = partial(invoke, lab.app, "show", "etl")
    # At first, the two running tasks are the workflows' entries.
    until(lambda: f"Running in {one.id}: plain[one]" in show(), what=show)
    until(lambda: f"Running in {two.id}: plain[two]" in show(), what=show)
    expected = "2 exclusive workflows hold the key. Their tasks: 2 running, 0 queued"
    until(lambda: expected in show(), what=show)


def test_a_remembered_success_is_shown_by_its_key_and_forgotten_by_break(desk):
    task = desk.define("once", lock_remember=3600)
    (key,) = task.keys_for()
    first = task.delay()
    desk.work()
    assert desk.json("list") == []
    assert f"Remembered:\n    once[{first.id}] succeeded at" in desk.run("show", key)
    assert "Forget the success" in create_app(desk.app).test_client().get(f"/?q={key}").text
    desk.run("break", key, input="n\n", status=1)
    skipped = task.delay()
    desk.work()
    assert "Forgotten" in desk.run("break", key, "--yes")
    again = task.delay()
    desk.work()
    assert (skipped.state, again.state) == ("REVOKED", "SUCCESS")


def test_a_call_that_a_run_may_have_collected_is_neither_moved_nor_flushed(desk):
    def reindex(ids):
        pass

    options = {"on_conflict": "coalesce", "lock_collect": "ids", "lock_debounce": 600}
    task = desk.app.task(
        reindex, name="their.task", base=SingletonTask, lock_key="k", shared=False, **options
    )
    result = task.delay([1, 2])
    desk.work()
    assert "Needs the end of its debounce: 9m" in desk.run("show", result.id)
    assert "items 2" in desk.run("show", "k")
    desk.occupy("k")
    for command in ("move", "--to-queue", "new"), ("flush", "k", "--revoke"):
        assert "a run may have collected it" in desk.run(*command, "--yes", status=1)
    desk.run("break", "k", "--yes")
    assert "Moved 1 of 1" in desk.run("move", "--to-queue", "new", "--yes")
