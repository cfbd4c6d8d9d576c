"""The command on readers, slots, rates, pauses, blocking waiters and ordered calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock import Lock
from celery_dlock.backends import Name
from tests.support.waiting import until


@pytest.fixture
def desk(parking_desk):
    return parking_desk


def rows(desk):
    lines = map(str.split, desk.run("list").splitlines()[1:])
    return [(cells[0], cells[1], int(cells[-1])) for cells in lines]


def waiters(desk, key):
    return [(x["task_id"], x["state"]) for x in desk.json("show", key)[0]["waiters"]]


def test_readers_are_shown_as_holders_and_as_waiters(desk):
    with Lock("res:a", shared=True, backend=desk.backend):
        desk.queue_up("a")
        reader = desk.t.reader.delay("a")
        desk.work()
        assert rows(desk) == [("res:a", "shared", 2)]
        assert desk.run("show", "res:a").endswith("as a reader\n")
        assert "Needs key res:a as a reader: place 2 of 2" in desk.run("show", reader.id)


def test_a_rate_is_listed_shown_and_flushed(desk):
    desk.t.tenant.delay("a", other="x")
    late = desk.t.tenant.delay("a", other="x")
    desk.work()
    assert rows(desk) == [("api:a", "rate", 1)]
    output = desk.run("show", "tenant", "-k", '{"name": "a", "other": "x"}')
    assert "1/h, next start due in 59m" in output
    assert "also needs key db:x" in output
    assert "Key db:x" in output
    assert "Needs rate api:a (1/h): place 1 of 1" in desk.run("show", late.id)
    assert "Revoked 1 of 1" in desk.run("flush", "api:*", "--revoke", "--yes")
    assert (late.state, rows(desk)) == ("REVOKED", [("api:a", "rate", 0)])


def test_a_pause_holds_calls_back_until_resume_and_outlasts_a_break(desk):
    desk.occupy("res:a")
    assert "is paused for " in desk.run("pause", "res:a", "600")
    assert "stays paused" in desk.run("break", "res:a", "--yes")
    results = [desk.t.queue.delay("a"), desk.t.skip_shared.delay("a")]
    desk.work()
    assert rows(desk) == [("res:a", "pause", 2)]
    assert "waits for the end of the pause of res:a" in desk.run("show", "res:a")
    assert "is resumed" in desk.run("resume", "res:a")
    desk.work()
    assert [result.state for result in results] == ["SUCCESS"] * 2
    assert "was not paused" in desk.run("resume", "res:a")


def test_a_pause_needs_a_number(desk):
    assert "seconds='soon': give seconds" in desk.run("pause", "k", "soon", status=1)


def test_a_waiter_in_two_lines_is_flushed_once(desk):
    first = desk.occupy("res:a")
    desk.occupy("res:b")
    result = desk.t.queue_both.delay("a", other="b")
    desk.work()
    desk.backend.release(Name("res:a"), first)
    desk.run("resume", "res:a")  # It wakes the line.
    assert rows(desk) == [("res:a", "free", 1), ("res:b", "running", 1)]
    assert "Sent 1 of 1" in desk.run("flush", "*", "--yes")
    assert rows(desk) == [("res:b", "running", 0)]
    assert desk.work() == [result.id]


def test_a_waiting_lock_is_shown_and_is_not_flushed(desk):
    def wait():
        with Lock("k", backend=desk.backend, wait=60):
            pass

    desk.occupy("k")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(wait)
        until(lambda: waiters(desk, "k") == [(None, "blocking")])
        shown, flushed = desk.run("show", "k"), desk.run("flush", "k", "--revoke", "--yes")
        desk.run("break", "k", "--yes")
        waiting.result()
    assert "1. a Lock, for " in shown
    assert "1 left alone" in flushed


def test_revoking_ordered_calls_removes_the_woken_one_too(desk):
    first, second = (desk.t.ordered_long.delay("a", n) for n in range(2))
    assert waiters(desk, "res:a") == [(first.id, "woken"), (second.id, "parked")]
    assert rows(desk) == [("res:a", "turn", 1)]
    assert "2 left alone" in desk.run("flush", "*", "--yes")
    assert "Revoked 2 of 2" in desk.run("flush", "*", "--revoke", "--yes")
    assert desk.json("list") == []
    assert desk.work() == [first.id]
    desk.t.ordered_long.delay("a", "later")
    desk.work()
    assert (first.state, second.state, desk.labels("a")) == ("REVOKED", "REVOKED", ["later"])


def test_an_ordered_call_that_runs_is_not_revoked(desk):
    first = desk.t.ordered_long.delay("a", 0, gate="a")
    second = desk.t.ordered_long.delay("a", 1)
    with ThreadPoolExecutor() as threads:
        working = threads.submit(desk.work)
        desk.seen("a")
        try:
            assert waiters(desk, "res:a") == [(first.id, "running"), (second.id, "parked")]
            assert "Revoked 1 of 1" in desk.run("flush", "*", "--revoke", "--yes")
        finally:
            desk.open("a")
        working.result()
    assert (first.state, second.state, desk.json("list")) == ("SUCCESS", "REVOKED", [])


def test_an_ordered_retry_counts_once_and_shows_its_countdown(desk):
    result = desk.t.ordered_long.delay("a", how="retry_later", seconds=600)
    desk.work()
    assert rows(desk) == [("res:a", "free", 1)]
    assert "Needs the countdown of its retry: 9m" in desk.run("show", result.id)
    assert "Revoked 1 of 1" in desk.run("flush", "*", "--revoke", "--yes")
    assert desk.json("list") == []


def test_the_calls_of_a_task_that_is_no_longer_ordered_leave_the_line(desk):
    desk.occupy("res:a")
    result = desk.t.ordered_long.delay("a")
    desk.app.tasks["ordered_long"] = desk.t.echo
    assert "Sent 1 of 1" in desk.run("flush", "*", "--yes")
    assert (waiters(desk, "res:a"), desk.take_message().headers["id"]) == ([], result.id)
