"""Calls that end with the result of the run that they met."""

import os
import signal

import pytest
from celery import chord

from celery_dlock.backends import Name
from tests.support.lab import outcome, stores_revocations, value
from tests.support.lines import waiting
from tests.support.waiting import until

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def broker():
    return None


def parked(lab, *results):
    for result in results:
        lab.logged(result, "parked")


def test_ten_calls_run_once_and_each_has_a_result_of_its_own(lab, name):
    holder = lab.hold(lab.t.join, name)
    joiners = [lab.t.join.delay(name, "joiner") for _ in range(10)]
    parked(lab, *joiners)
    assert value(lab.t.echo.delay("a slot is free")) == "a slot is free"
    lab.open(name)
    assert value(holder) == "holder"
    holder.forget()
    for joiner in joiners:
        assert value(joiner) == "holder"
        joiner.forget()
    assert lab.labels(name) == ["holder"]
    assert value(lab.t.join.delay(name, "later")) == "later"
    lab.logged(joiners[0], f"joined: it has the result of call {holder.id}")
    lab.logged(joiners[0], "is waiting: key")
    assert f"[{joiners[0].id}] ignored" not in lab.logs()


def test_chains_chords_and_links_go_on(lab, name):
    t = lab.t
    lab.hold(t.join, name)
    chained = (t.join.s(name) | t.echo.s()).delay()
    gathered = chord([t.join.s(name) for _ in range(3)], t.echo.s()).delay()
    t.join.apply_async((name,), link=t.note.s(name=name))
    until(lambda: lab.waiting(t.join, name) == 5)
    lab.open(name)
    assert (value(chained), value(gathered)) == ("holder", ["holder"] * 3)
    lab.seen(name, "note")
    assert lab.labels(name) == ["holder"]


def test_an_exception_is_shared_and_each_errback_runs(lab, name):
    lab.hold(lab.t.join, name, how="fail")
    errback = lab.t.note.s(name=name)
    joiners = [lab.park(lab.t.join, name, link_error=errback) for _ in range(3)]
    lab.open(name)
    for joiner in joiners:
        state, error = outcome(joiner)
        assert (state, type(error), error.args) == ("FAILURE", ValueError, (name,))
    lab.seen(name, "note", count=3)
    assert lab.labels(name) == ["holder"]


def test_a_chain_gets_the_value_under_ignore_result(lab, name):
    lab.hold(lab.t.join_quietly, name)
    chained = (lab.t.join_quietly.s(name) | lab.t.echo.s()).delay()
    until(lambda: lab.waiting(lab.t.join_quietly, name))
    lab.open(name)
    assert value(chained) == "holder"


@pytest.mark.parametrize("task", ["join", "join_held"])
def test_joiners_wait_through_a_retry_s_countdown(lab, name, task):
    task = getattr(lab.t, task)
    holder = task.delay(name, "holder", how="retry_later", seconds=3)
    lab.seen(name, "end")
    joiners = [task.delay(name, "joiner") for _ in range(3)]
    assert [value(result) for result in (holder, *joiners)] == ["holder"] * 4
    assert lab.labels(name) == ["holder"] * 2


def test_a_retry_that_waits_for_a_rate_stays_ahead_of_its_joiners(lab, name):
    holder = lab.t.join_slowly.delay(name, "holder", how="retry_later", seconds=1)
    lab.seen(name, "end")
    joiner = lab.t.join_slowly.delay(name, "joiner")
    assert (value(holder), value(joiner)) == ("holder", "holder")


@pytest.mark.parametrize("task", ["join", "join_held"])
def test_joiners_wait_through_retries_that_overlap(lab, name, task):
    task = getattr(lab.t, task)
    lab.hold(task, name, how="retry_thrice", seconds=0.2)
    joiners = [task.delay(name, "joiner") for _ in range(3)]
    parked(lab, *joiners)
    lab.open(name)
    assert [value(joiner) for joiner in joiners] == ["holder"] * 3
    assert lab.labels(name) == ["holder"] * 4


@stores_revocations
def test_a_joiner_runs_if_the_retry_is_revoked(lab, name):
    holder = lab.t.join.delay(name, "holder", how="retry_later", seconds=3)
    lab.seen(name, "end")
    joiner = lab.t.join.delay(name, "joiner")
    holder.revoke()
    assert value(joiner) == "joiner"


def test_a_minimum_hold_delays_no_joiner_and_serves_later_calls(lab, name):
    lab.hold(lab.t.join_held, name)
    joiners = [lab.park(lab.t.join_held, name) for _ in range(3)]
    lab.open(name)
    assert [value(joiner) for joiner in joiners] == ["holder"] * 3
    assert value(lab.t.join_held.delay(name, "later")) == "holder"


def test_a_failure_reaches_its_joiners_and_no_call_during_the_hold(lab, name):
    lab.hold(lab.t.join_held, name, how="fail")
    joiner = lab.park(lab.t.join_held, name)
    lab.open(name)
    assert outcome(joiner)[0] == "FAILURE"
    until(lambda: lab.t.join_held.holders(name)[0].state == "hold")
    assert not lab.park(lab.t.join_held, name).ready()


def test_joiners_do_not_wait_for_a_rate(lab, name):
    lab.hold(lab.t.join_at_a_rate, name)
    joiners = [lab.park(lab.t.join_at_a_rate, name) for _ in range(3)]
    lab.open(name)
    assert [value(joiner) for joiner in joiners] == ["holder"] * 3


def test_what_the_holder_sends_runs(lab, name):
    lab.hold(lab.t.join, name, how="send_again")
    until(lambda: lab.waiting(lab.t.join, name) == 2)
    lab.open(name)
    lab.seen(name, "end", count=3)


def test_a_joiner_that_is_delivered_twice_goes_on_once(lab, name):
    lab.hold(lab.t.join, name)
    joiner = lab.park(lab.t.join, name, link=lab.t.note.s(name=name))
    (waiter,) = waiting(lab.backend, lab.t.join.keys_for(name)[0])
    deliver_again = lab.copier_of(waiter)
    lab.open(name)
    lab.seen(name, "end")
    deliver_again()
    lab.logged(joiner, "dropped")
    lab.seen(name, "note")
    assert lab.logs().count(f"[{joiner.id}] joined") == 1


def test_the_first_joiner_runs_if_the_result_has_gone(lab, name):
    assert value(lab.t.join_held.delay(name, "first")) == "first"
    for key in lab.redis.client.keys("celery-task-meta-dlock-*"):
        lab.redis.client.delete(key)
    later = lab.park(lab.t.join_held, name, "later")
    line = Name(lab.t.join_held.keys_for(name)[0])
    lab.backend.release(line, lab.backend.inspect(line)[0].owner, keep_hold=False)
    assert value(later) == "later"


@pytest.mark.parametrize("whole_worker", [False, True])
def test_the_first_joiner_runs_for_all_if_the_holder_is_killed(redis_lab, name, whole_worker):
    lab = redis_lab()
    first = lab.start(slots=2)
    lab.hold(lab.t.join_brief, name)
    joiners = [lab.park(lab.t.join_brief, name, label) for label in "abc"]
    lab.logged(joiners[-1], "is waiting")
    if whole_worker:
        first.kill()
        lab.start(slots=2)
    else:
        os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    assert [value(joiner) for joiner in joiners] == ["a"] * 3
    assert lab.labels(name) == ["holder", "a"]
