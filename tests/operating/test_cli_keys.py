"""``list``, ``show`` and ``break``, in this process, on each store."""

import os
import re
import socket

import click
import pytest

from celery_dlock import Lock
from celery_dlock._admin import lists
from celery_dlock._admission.state import ASIDE
from celery_dlock.backends import Claim, Name

HOSTILE = "a\x1b[2J\r\n\x9b\u202eb"
ESCAPED = r"a\x1b[2J\r\n\x9b\u202eb"


def keys(desk, *pattern):
    return [row["key"] for row in desk.json("list", *pattern)]


def test_an_idle_backend_lists_nothing(desk):
    assert desk.json("list") == []
    assert "No such key" in desk.run("list")


def test_the_list_says_who_holds_each_key(desk):
    desk.occupy("k")
    (row,) = desk.json("list")
    assert (row["key"], row["waiting"]) == ("k", 0)
    assert [holder["task_id"] for holder in row["holders"]] == ["holder-id"]
    titles, cells = map(str.split, desk.run("list").splitlines())
    row = dict(zip(titles, cells, strict=True))
    assert row.pop("HELD").endswith("s")
    assert row.pop("LEFT").startswith(("9m", "10m"))
    assert row == {
        "KEY": "k",
        "STATE": "running",
        "TASK": "their.task",
        "ID": "holder-id",
        "HOST": socket.gethostname(),
        "PID": str(os.getpid()),
        "WAITING": "0",
    }


def test_each_holder_of_a_key_has_a_row(desk):
    desk.occupy("k", "one", limit=2)
    desk.occupy("k", "two", limit=2)
    assert [line.split()[3] for line in desk.run("list").splitlines()] == ["ID", "one", "two"]


def test_the_list_leaves_out_what_is_no_lock(desk):
    desk.t.deduped.delay("reserved")
    desk.backend.acquire(Name("k", "mark.0"), Claim("finished", 600))
    assert keys(desk) == []


def test_a_pattern_is_a_glob_or_the_key_itself(desk):
    for key in ("a:1", "a:2", "A:3", "b[1]", "b\\"):
        desk.occupy(key)
    assert keys(desk, "a:*") == ["a:1", "a:2"]
    assert keys(desk, "?:[23]") == ["A:3", "a:2"]
    assert keys(desk, "b[1]") == ["b[1]"]
    assert keys(desk, "b\\") == ["b\\"]
    assert keys(desk, "a") == []


def test_the_list_asks_no_more_for_more_keys_and_reads_no_markers(parking_desk, monkeypatch):
    desk = parking_desk

    def add(numbers):
        for number in numbers:
            desk.occupy(f"res:{number}")
            desk.queue_up(number)
            for facet in "mark.0", "memory":
                desk.backend.acquire(Name(f"k{number}", facet), Claim("finished", 600))

    def steps():
        keys(desk)  # The first look also searches for old records.
        seen, apply = [], desk.backend.apply
        with monkeypatch.context() as patch:
            patch.setattr(desk.backend, "apply", lambda step: seen.append(step) or apply(step))
            keys(desk)
        assert not [name for step in seen for name in step.names() if name.key.startswith("k")]
        return len(seen)

    add([0])
    few = steps()
    add(range(1, 20))
    assert (steps(), len(keys(desk))) == (few, 20)


def test_a_key_with_only_waiters_is_listed_with_those_kept_aside(parking_desk):
    desk = parking_desk
    owner = desk.occupy("res:a")
    desk.queue_up("a", 2)
    desk.backend.release(Name("res:a"), owner)
    desk.plant(Name("res:a", ASIDE), "ab", "?")
    (row,) = desk.json("list")
    assert (row["key"], row["holders"], row["waiting"]) == ("res:a", [], 3)
    assert desk.run("list").split()[-9:] == ["res:a", "free", *"------", "3"]
    assert "Kept aside:\n    entry ab, which can't be read" in desk.run("show", "res:a")


@pytest.mark.parametrize("command", [("list",), ("show", HOSTILE), ("break", HOSTILE, "--yes")])
def test_a_users_text_is_escaped(desk, command):
    desk.occupy(HOSTILE, HOSTILE)
    output = desk.run(*command)
    assert output.count(ESCAPED) >= 2
    assert output.replace("\n", "").isprintable()


def test_json_keeps_a_key_as_it_is(desk):
    desk.occupy(HOSTILE)
    assert desk.run("list", "--json").strip().isprintable()
    assert keys(desk) == [HOSTILE]


def test_show_gives_the_waiters_in_order(parking_desk, monkeypatch):
    desk = parking_desk
    monkeypatch.setattr(lists, "_PAGE", 2)
    desk.occupy("res:a")
    ids = [result.id for result in desk.queue_up("a", 7)]
    (shown,) = desk.json("show", "res:a")
    assert [waiter["task_id"] for waiter in shown["waiters"]] == ids
    output = desk.run("show", "res:a")
    assert "their.task[holder-id]" in output
    assert re.search(
        rf"1\. queue\[{ids[0]}\], for [\d.]+s, queue \w+\n    2\. queue\[{ids[1]}\]", output
    )


def test_show_finds_the_keys_of_a_call(desk):
    pending = desk.t.deduped.delay("a")
    for call in (("--args", '["a"]'), ("--kwargs", '{"name": "a"}')):
        (shown,) = desk.json("show", "deduped", *call)
        assert shown["key"] == desk.t.deduped.keys_for("a")[0]
        assert shown["reservation"]["task_id"] == pending.id
    both = desk.json("show", "transfer", "-a", '["a"]', "-k", '{"other": "b"}')
    assert [shown["key"] for shown in both] == ["res:a", "res:b"]


def test_show_warns_of_a_call_that_lacks_an_argument(desk):
    assert "missing a required argument: 'name'" in desk.run("show", "skip")


def test_show_says_why_a_call_has_no_key(desk):
    assert "Error: this call has no key" in desk.run("show", "retry", "-a", "[]", status=1)


def test_show_prefers_a_live_key_to_a_task_of_that_name(desk):
    desk.occupy("skip")
    assert desk.json("show", "skip")[0]["key"] == "skip"


def test_show_refuses_arguments_for_what_is_no_exclusive_task(desk):
    assert "no exclusive task named 'echo'" in desk.run("show", "echo", "-a", "[1]", status=1)


def test_break_shows_the_holder_and_takes_no_for_an_answer(desk):
    desk.occupy("k")
    assert "their.task[holder-id]" in desk.run("break", "k", input="n\n", status=1)
    assert keys(desk) == ["k"]
    assert "Broken" in desk.run("break", "k", input="y\n")
    assert keys(desk) == []
    assert "is not held" in desk.run("break", "k")


def test_break_ends_a_minimum_hold(desk):
    desk.backend.release(Name("resting"), desk.occupy("resting", hold=600))
    desk.occupy("running", hold=600)
    assert "Broken" in desk.run("break", "resting", "--yes")
    desk.run("break", "running", "--yes")
    assert keys(desk) == []


def test_break_spares_a_holder_that_came_while_it_asked(desk, monkeypatch):
    first = desk.occupy("k")

    def change_hands(*_, **__):
        desk.backend.release(Name("k"), first)
        desk.occupy("k", "newcomer")

    monkeypatch.setattr(click, "confirm", change_hands)
    assert "Already ended" in desk.run("break", "k")
    assert [holder.task_id for holder in Lock("k", backend=desk.backend).holders()] == ["newcomer"]


def test_break_wakes_the_next_waiter_and_drops_none(parking_desk):
    desk = parking_desk
    desk.occupy("res:a")
    results = desk.queue_up("a", 3)
    desk.run("break", "res:a", "--yes")
    assert desk.work() == [result.id for result in results]
    assert desk.labels("a") == [0, 1, 2]


def test_break_ends_a_reservation_only_when_asked_to(desk):
    lost = desk.t.deduped.delay("a")
    (key,) = desk.t.deduped.keys_for("a")
    desk.run("break", key, "--yes")
    assert desk.t.deduped.delay("a").id == lost.id
    assert lost.id in desk.run("break", key, "--reservation", "--yes")
    assert desk.t.deduped.delay("a").id != lost.id
