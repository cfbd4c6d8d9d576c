"""``lock_remember``: once, if it worked."""

import os
import signal
from datetime import timedelta

import pytest

from celery_dlock import DuplicateTask, TaskSkipped
from celery_dlock._core import memory
from tests.support.lab import outcome, value
from tests.support.waiting import until
from tests.unit.helpers import define

server = pytest.mark.server


def skipped_for(result):
    state, error = outcome(result)
    assert (state, type(error), error.holder.state) == ("REVOKED", TaskSkipped, "remembered")
    return error.holder.task_id


@server
@pytest.mark.parametrize("task", ["remember", "remember_late", "remember_ordered"])
def test_of_ten_deliveries_of_which_the_first_fails_one_succeeds(lab, name, task):
    task = getattr(lab.n, task)
    first = lab.hold(task, name, how="fail")
    second, *rest = (lab.park(task, name, number) for number in range(5))
    lab.open(name)
    assert (outcome(first)[0], value(second)) == ("FAILURE", 0)
    rest += [task.delay(name, "late") for _ in range(4)]
    assert [skipped_for(each) for each in rest] == [second.id] * 8
    assert lab.labels(name) == ["holder", 0]


@server
def test_a_run_that_dies_leaves_nothing(lab, name):
    first = lab.hold(lab.n.remember, name)
    os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    assert value(lab.n.remember.delay(name, "next")) == "next"
    assert outcome(first)[0] == "FAILURE"


@server
def test_a_retry_is_skipped_if_another_call_has_succeeded_meanwhile(lab, name):
    retried = lab.hold(lab.n.remember, name, how="retry")
    other = lab.park(lab.n.remember, name, "other")
    lab.open(name)
    assert skipped_for(retried) == other.id


@server
def test_under_raise_it_fails_and_under_join_it_gets_the_value(lab, name):
    for task in lab.n.remember_raise, lab.n.remember_join:
        assert value(task.delay(name, "first")) == "first"
    assert type(outcome(lab.n.remember_raise.delay(name))[1]) is DuplicateTask
    assert value(lab.n.remember_join.delay(name, "second")) == "first"
    assert lab.labels(name) == ["first", "first"]


@server
@pytest.mark.parametrize("task", ["remember", "remember_late"])
def test_a_copy_of_the_message_that_succeeded_leaves_its_result_alone(lab, name, task):
    result, deliver = lab.capture(getattr(lab.n, task), name, "once")
    deliver()
    lab.logged(result, "succeeded")
    deliver()
    lab.logged(result, "was dropped")


@server
def test_it_costs_no_request_and_the_record_goes_when_its_time_ends(lab, name):
    task, counts = lab.n.remember_briefly, []
    for number in range(5):
        before = len(lab.history("store"))
        value(task.delay(f"{name}{number}"))
        counts.append(len(lab.history("store")) - before)
    assert min(counts) == 2
    until(lambda: not any(name in key for (key, _), _ in lab.backend.scan([memory.FACET])))
    until(lambda: outcome(task.delay(f"{name}4", "again"))[0] == "SUCCESS")


def test_eager_and_direct_calls_under_the_fixture(app, dlock):
    task = define(app, lambda event, n: 1 / n, unique_on="event", lock_remember=timedelta(days=1))
    assert task.apply(("e", 0)).state == "FAILURE"
    first = task.apply(("e", 1))
    dlock.advance(timedelta(hours=23))
    assert (first.result, skipped_for(task.apply(("e", 2)))) == (1, first.id)
    with pytest.raises(TaskSkipped, match="is remembered"):
        task("e", 2)
    dlock.advance(timedelta(hours=2))
    assert task("e", 2) == 0.5


@pytest.mark.parametrize(
    ("options", "second"),
    [({"on_conflict": "join"}, 1), ({"on_conflict": "queue", "skip_result": "seen"}, "seen")],
)
def test_what_an_eager_duplicate_gets(app, dlock, options, second):
    task = define(app, unique_on=[], lock_remember="60", **options)
    assert [task.apply((n,)).get() for n in (1, 2)] == [1, second]
