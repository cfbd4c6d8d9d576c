"""Finding a call by its id or its task, and naming an operator's mistakes."""

import getpass
import json
import socket
import sqlite3
import time
import uuid
from contextlib import closing

import pytest

from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import CALLS
from celery_dlock.backends import Claim, Name
from tests.operating.desk import Desk
from tests.stores.tables import OLD_WAITERS, digest


@pytest.fixture
def desk(parking_desk):
    return parking_desk


def state_of(desk, result):
    return desk.json("show", result.id)[0]["state"]


def test_a_waiting_call_says_where_behind_whom_and_since_when(desk):
    desk.occupy("res:a")
    before = time.time()
    first, second, _ = desk.queue_up("a", 3)
    output = desk.run("show", second.id)
    assert f"Call queue[{second.id}] is waiting in line." in output
    assert f"Needs key res:a: place 2 of 3\n    Behind queue[{first.id}]\n" in output
    assert "Held by their.task[holder-id]" in output
    assert before <= desk.json("show", second.id)[0]["since"] <= time.time()


def test_a_call_is_followed_from_the_line_to_its_result(desk):
    desk.occupy("res:a")
    (result,) = desk.queue_up("a")
    assert "is running.\n" in desk.run("show", "holder-id")
    desk.run("break", "res:a", "--yes")
    assert state_of(desk, result) == "woken"
    desk.work()
    assert "The result backend says SUCCESS" in desk.run("show", result.id)


def test_a_skipped_call_says_why(desk):
    desk.occupy("res:a")
    result = desk.t.skip_shared.delay("a")
    desk.work()
    assert "REVOKED" in (output := desk.run("show", result.id))
    assert "their.task[holder-id]" in output


def test_a_call_that_is_pending_or_has_no_key(desk):
    assert state_of(desk, desk.t.deduped.delay("a")) == "pending"
    desk.backend.acquire(Name("reader", CALLS), Claim("o", 60, Caller("reader", "r-id").info()))
    assert "Call reader[r-id] is running" in desk.run("show", "r-id")
    assert "r-id" in desk.run("show", "reader")
    assert desk.json("list") == []


def test_an_unknown_id_may_also_be_an_idle_key(desk):
    id = str(uuid.uuid4())
    assert "may be in the broker's queue" in desk.run("show", id)
    assert desk.json("show", id)[0]["holders"] == []


@pytest.mark.parametrize("command", [("show", "k"), ("backlog",)])
def test_an_entry_of_the_first_release_has_waited_since_its_rank(
    tmp_path, sqlite_settings, command
):
    with Desk(tmp_path, **sqlite_settings) as desk:
        info = {"v": 1, "broker": "memory://", "task_name": "queue", "task_id": "old-id"}
        info |= {"limit": 1, "turn": 30, "lane": "", "sent": 0}
        data = json.dumps(info).encode() + b'\n{"routing_key": "old-queue"}'
        names = digest(desk.queue, "k", "lock"), "ab", digest(desk.queue), '["k", "lock"]'
        row = (*names, int((time.time() - 7230) * 1e6), 0, data)
        with closing(sqlite3.connect(tmp_path / "locks.db")) as database, database:
            database.execute(OLD_WAITERS.format("BLOB"))
            database.execute("INSERT INTO dlock_waiters VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        output = desk.run(*command)
    assert "2h00m" in output
    assert "old-queue" in output


def test_a_call_that_waits_by_retry_is_shown_until_it_has_run(desk):
    owner = desk.occupy("res:b")
    result = desk.t.transfer.delay("a", other="b")
    desk.work(most=2)
    assert [row["retrying"] for row in desk.json("list")] == [1, 1]
    assert f"transfer[{result.id}], for " in desk.run("show", "res:b")
    assert "Needs key res:b: not in its line\n    Held by their.task" in desk.run("show", result.id)
    desk.backend.release(Name("res:b"), owner)
    desk.work()
    assert (result.state, desk.json("list")) == ("SUCCESS", [])


def test_a_tasks_name_finds_the_derived_keys_of_its_calls(desk):
    task = desk.t.deduped_queue
    desk.occupy(waited_for := task.keys_for("a")[0])
    desk.occupy("unrelated")
    task.apply_async(["a"], on_conflict="queue")
    desk.work()
    task.delay("b")
    assert {x["key"] for x in desk.json("show", task.name)} == {waited_for, *task.keys_for("b")}
    assert "no call of retry holds a key" in desk.run("show", "retry")


@pytest.mark.parametrize("command", [("show",), ("break",), ("resume",)])
def test_a_mistyped_task_is_an_error_that_names_the_right_one(desk, command):
    assert "Did you mean coalesce?" in desk.run(*command, "coalese", status=1)


def test_a_mistyped_task_with_arguments_or_one_without_a_lock(desk):
    assert "Did you mean coalesce?" in desk.run("show", "Coalesce", "-a", "[1]", status=1)
    assert "task echo has no lock" in desk.run("show", "echo", status=1)


def test_an_idle_key_is_no_mistake_but_similar_ones_are_named(desk):
    desk.occupy("Customer:42")
    assert "similar keys are in use: Customer:42" in desk.run("show", "customer:42")
    assert "similar keys are in use: Customer:42" in desk.run("show", "42")
    assert "Note" not in desk.run("show", "res:7")


@pytest.mark.parametrize(
    ("sent", "typed", "meant"), [(42, '["42"]', "[42]"), ("7", "[7]", '["7"]')]
)
def test_a_number_is_told_from_its_text(desk, sent, typed, meant):
    desk.run("show", "skip", "--args", typed)
    desk.occupy(desk.t.skip.keys_for(sent)[0])
    assert f"Did you mean --args '{meant}'?" in desk.run("show", "skip", "-a", typed, status=1)


def test_break_and_pause_name_the_keys_when_given_a_task_or_an_id(desk):
    desk.occupy("res:a")
    (result,) = desk.queue_up("a")
    for command in ("break", "queue", "--yes"), ("pause", "queue", "5"):
        assert "is a task, and not a key. Its calls use res:a" in desk.run(*command, status=1)
    assert "That call uses res:a" in desk.run("break", result.id, status=1)


def test_a_broken_lock_says_who_broke_it(desk, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    desk.occupy("k")
    desk.run("break", "k", "--yes")
    who = f"by {getpass.getuser()} on {socket.gethostname()} at 20"
    assert who in desk.run("show", "k")
    assert f"Key k was broken {who}" in desk.run("show", "holder-id")
    assert desk.json("list") == []
