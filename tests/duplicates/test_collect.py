"""``lock_collect``: one run for many calls."""

import json
import os
import signal
import time
from base64 import b64encode
from contextlib import contextmanager

import pytest
from celery import chord

from celery_dlock import ConfigurationError, Lock, TaskSkipped, exclusive
from tests.duplicates.conftest import INCLUDE
from tests.support.lab import outcome, value
from tests.support.lines import parked, stored
from tests.support.waiting import until
from tests.unit.helpers import define

server = pytest.mark.server


def runs(lab, name, event="start"):
    return [line["ids"] for line in lab.history(name, event)]


@contextmanager
def held_back(task, name):
    with Lock(key := task.keys_for(name)[0]):
        yield key


@server
def test_a_run_gets_every_list_in_order_and_the_latest_of_the_other_arguments(lab, name):
    task = lab.n.collect
    first = task.delay(name, [0], gate=name)
    lab.seen(name)
    calls = [task.delay(name, [1]), task.delay(name, ()), task.delay(name, ids=[2, 3], label="x")]
    lab.open(name)
    assert [value(each) for each in (first, *calls)] == [[0], *[[1, 2, 3]] * 3]
    assert (runs(lab, name), lab.labels(name)) == ([[0], [1, 2, 3]], [None, "x"])
    until(lambda: not any(name in waiter.home.key for waiter in stored(lab.backend)))


@server
def test_each_message_is_read_with_its_own_serializer(lab, name):
    ways = [{}, {"serializer": "pickle"}, {"compression": "gzip"}, {"serializer": "msgpack"}]
    with held_back(task := lab.n.collect, name):
        calls = [task.apply_async((name, [n]), **way) for n, way in enumerate(ways)]
    assert [value(each) for each in calls] == [[0, 1, 2, 3]] * 4


@server
def test_each_call_keeps_its_own_workflow(lab, name):
    task, echo = lab.n.collect, lab.t.echo
    with held_back(task, name):
        task.delay(name, [1])
        chained = (task.si(name, [2]) | echo.s()).delay()
        task.apply_async((name, [3]), link=lab.t.note.s(name=name))
        gathered = chord([task.si(name, [4]), task.si(name, [5])], echo.s()).delay()
    whole = [1, 2, 3, 4, 5]
    assert (value(chained), value(gathered), runs(lab, name)) == (whole, [whole] * 2, [whole])
    lab.seen(name, "note")


@server
def test_each_call_ends_with_the_runs_exception(lab, name):
    task, errback = lab.n.collect, lab.t.note.si(name=name)
    with held_back(task, name):
        calls = [task.apply_async((name, [n]), {"how": "fail"}, link_error=errback) for n in (1, 2)]
    assert [(state, type(x)) for state, x in map(outcome, calls)] == [("FAILURE", ValueError)] * 2
    lab.seen(name, "note", count=2)
    assert runs(lab, name) == [[1, 2]]


@server
def test_a_run_that_is_ignored_is_not_repeated(lab, name):
    with held_back(task := lab.n.collect, name):
        _, second = (task.delay(name, [n], how="ignore") for n in (1, 2))
    assert type(outcome(second)[1]) is TaskSkipped
    assert (value(task.delay(name, [3])), runs(lab, name)) == ([3], [[1, 2], [3]])


@server
@pytest.mark.parametrize(("how", "again"), [("retry", [1, 2, 3]), ("retry odd", [1, 3])])
def test_a_retry_loses_and_doubles_no_item(lab, name, how, again):
    with held_back(task := lab.n.collect, name):
        calls = [task.delay(name, [n], how=how) for n in (1, 2, 3)]
    assert [value(each) for each in calls] == [again] * 3
    assert runs(lab, name) == [[1, 2, 3], again]


@server
def test_a_run_has_at_most_so_many_items_and_splits_no_list(lab, name):
    lists = [[1, 2], [3, 4], [5, 6], list(range(7, 14)), [14]]
    with held_back(task := lab.n.collect_five, name):
        calls = [task.delay(name, each) for each in lists]
    value(calls[-1])
    assert runs(lab, name) == [[1, 2, 3, 4], *lists[2:]]


@server
def test_a_revoked_or_expired_call_adds_nothing(lab, name):
    with held_back(task := lab.n.collect, name):
        first, revoked = task.delay(name, [1]), task.delay(name, [2])
        expired = task.apply_async((name, [3]), expires=0.01)
        stamped = task.s(name, [4])
        stamped.stamp(batch=name)
        stamped, last = stamped.delay(), task.delay(name, [5])
        assert lab.app.control.revoke(revoked.id, reply=True, limit=1, timeout=30)
        lab.app.control.revoke_by_stamped_headers({"batch": name}, reply=True, limit=1, timeout=30)
    assert value(first) == value(last) == [1, 5]
    assert [outcome(each)[0] for each in (revoked, expired, stamped)] == ["REVOKED"] * 3
    assert (value(task.delay(name, [6])), runs(lab, name)) == ([6], [[1, 5], [6]])


@server
def test_a_message_that_celery_would_refuse_adds_nothing(lab, name):
    with held_back(task := lab.n.collect, name) as key:
        first, _, last = (task.delay(name, [n]) for n in (1, 2, 3))
        message = json.loads(lab.message_of(waiter := parked(lab.backend, key)[1]))
        other = {"content_type": "application/x-other", "body": b64encode(b"[]").decode()}
        lab.replace_message(waiter, json.dumps(message | other))
    assert (value(first), value(last), runs(lab, name)) == ([1], [3], [[1], [3]])


@server
def test_a_copy_of_a_collected_message_does_not_run(lab, name):
    task = lab.n.collect
    with held_back(task, name) as key:
        task.delay(name, [1])
        sent = lab.app.send_task(task.name, (name, [2]))
        until(lambda: len(parked(lab.backend, key)) == 2)
        copy = lab.copier_of(parked(lab.backend, key)[1])
    assert value(sent) == [1, 2]
    copy()
    lab.logged(sent, "was dropped")
    assert runs(lab, name) == [[1, 2]]


@server
def test_a_step_of_an_exclusive_workflow_runs_alone(lab, name):
    with held_back(task := lab.n.collect, name) as key:
        task.delay(name, [1])
        workflow = exclusive(task.si(name, [2]) | lab.t.echo.s(), f"flow:{name}").delay()
        until(lambda: len(parked(lab.backend, key)) == 2)
        last = task.delay(name, [3])
    assert (value(workflow), value(last), runs(lab, name)) == ([2], [3], [[1], [2], [3]])


@server
def test_a_debounce_waits_for_the_last_call(lab, name):
    with held_back(task := lab.n.collect_quietly, name):
        calls = [task.delay(name, [n]) for n in range(20)]
        sent = time.monotonic()
        calls.append(task.delay(name, [20]))
    assert value(calls[0]) == value(calls[-1]) == list(range(21))
    assert lab.seen(name)["at"] - sent >= 1


@server
def test_a_debounce_ends_with_enough_items_or_with_its_maximum(lab, name):
    calls = [lab.n.collect_until_full.delay(name, [n, n]) for n in range(3)]
    assert value(calls[0]) == [0, 0, 1, 1]
    assert lab.waiting(lab.n.collect_until_full, name) == 1
    until(lambda: lab.n.collect_at_most.delay(name, [9]) and len(runs(lab, name)) > 1)


@server
def test_a_collected_call_costs_little_more_than_one_request(lab, name):
    before = len(lab.history("store"))
    with held_back(task := lab.n.collect, name):
        calls = [task.delay(name, [n]) for n in range(250)]
    assert value(calls[0]) == value(calls[-1]) == list(range(250))
    assert len(lab.history("store")) - before < 1.2 * 250


@server
def test_under_acks_late_a_killed_worker_loses_nothing(own_lab, name):
    lab, task = own_lab, own_lab.n.collect_late
    first = lab.start(INCLUDE, slots=1)
    with held_back(task, name):
        calls = [task.delay(name, [n], gate=name) for n in range(3)]
    os.kill(lab.seen(name)["pid"], signal.SIGKILL)
    lab.seen(name, count=2)
    first.kill()
    calls.append(task.delay(name, [3]))
    lab.start(INCLUDE, slots=1)
    assert [value(each) for each in calls] == [[0, 1, 2, 3]] * 4
    assert runs(lab, name, "end") == [[0, 1, 2, 3]]


@pytest.mark.parametrize("given", ["abc", 7, None, {1}, {"a": 1}])
def test_an_argument_that_is_no_list_is_refused_and_nothing_is_sent(app, dlock, given):
    task = define(app, unique_on="a", on_conflict="coalesce", lock_collect="b")
    for call in task.delay, task:
        with pytest.raises(ConfigurationError, match="lock_collect='b': that argument must be a"):
            call(1, given)
    with pytest.raises(ConfigurationError, match='lock_collect needs "coalesce"'):
        task.apply_async((1, []), on_conflict="queue")
    assert not list(dlock._store.backend.names())


def test_an_eager_call_runs_at_once_with_its_own_list(app, dlock):
    app.conf.task_always_eager = True
    options = {"unique_on": "a", "on_conflict": "coalesce", "lock_debounce": 600}
    task = define(app, lambda a, ids: ids, lock_collect="ids", **options)
    assert [task.delay(1, [2]).get(), task(1, [3])] == [[2], [3]]
