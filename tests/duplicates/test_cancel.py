"""``on_conflict="cancel"``: the newest call wins."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock import ConfigurationError, Lock, TaskSkipped
from tests.duplicates.conftest import INCLUDE
from tests.support.lab import Worker, outcome, value
from tests.support.waiting import until
from tests.unit.helpers import define

server = pytest.mark.server


def successor_of(result):
    state, error = outcome(result)
    assert (state, type(error)) == ("REVOKED", TaskSkipped)
    assert error.holder.task_id in str(error)
    return error.holder.task_id


@server
def test_the_new_call_starts_once_the_old_body_has_stopped(lab, name):
    task = lab.n.cancel
    old = lab.hold(task, name, stop_gate=f"{name}-stop")
    replaced = lab.park(task, name, "replaced")
    lab.seen(name, "stopping")
    last = task.delay(name, "last")
    assert outcome(replaced)[0] == "REVOKED"
    assert lab.labels(name) == ["holder"]
    lab.open(f"{name}-stop")
    assert (value(last), successor_of(old)) == ("last", replaced.id)
    assert (lab.labels(name), lab.most_at_once(name)) == (["holder", "last"], 1)
    lab.logged(old, "cancelled: a later call")


@server
def test_of_a_stream_the_last_call_runs_to_its_end(lab, name):
    results = []
    for number in range(3):
        results += [lab.n.cancel.delay(name, (number, n), gate=name) for n in range(10)]
        until(lambda: [number, 9] in lab.labels(name))  # noqa: B023
    lab.open(name)
    assert value(results.pop()) == [2, 9]
    assert {(state, type(x)) for state, x in map(outcome, results)} == {("REVOKED", TaskSkipped)}
    assert lab.most_at_once(name) == 1


@server
def test_an_older_call_that_arrives_late_cancels_nothing(lab, name):
    late, deliver = lab.capture(lab.n.cancel, name, "late")
    running = lab.hold(lab.n.cancel, name)
    deliver()
    assert outcome(late)[0] == "REVOKED"
    lab.open(name)
    assert value(running) == "holder"


@server
def test_a_retry_does_not_outlive_a_later_call(lab, name):
    retried = lab.n.cancel.delay(name, "old", how="retry")
    lab.seen(name, "end")
    newer = lab.n.cancel.delay(name, "new")
    assert (value(newer), successor_of(retried)) == ("new", newer.id)
    assert lab.labels(name) == ["old", "new"]
    assert value(lab.n.cancel.delay(name, "alone", how="retry")) == "alone"


@server
def test_neither_a_lock_nor_a_call_with_another_policy_is_cancelled(lab, name):
    task = lab.n.cancel
    with Lock(task.keys_for(name)[0]) as lease:
        queued = lab.park(task, name, "queued", name, on_conflict="queue")
        last = lab.park(task, name, "last")
        lease.check()
    lab.seen(name)
    lab.open(name)
    assert (value(queued), value(last)) == ("queued", "last")


@server
@pytest.mark.parametrize("pool", ["solo", "gevent"])
def test_a_worker_with_one_slot_is_told_by_the_sender(own_lab, name, pool):
    own_lab.start(INCLUDE, pool=pool, slots=1)
    old = own_lab.hold(own_lab.n.cancel, name)
    new = own_lab.n.cancel.delay(name, "new")
    assert (successor_of(old), value(new)) == (new.id, "new")


@server
def test_a_call_whose_worker_is_killed_while_it_stops_does_not_run_again(own_lab, name):
    lab, task = own_lab, own_lab.n.cancel_late
    first = lab.start(INCLUDE, slots=1)
    old = lab.hold(task, name, stop_gate="never")
    new = task.delay(name, "new")
    lab.seen(name, "stopping")
    first.kill()
    lab.start(INCLUDE, slots=1)
    assert (value(new), outcome(old)[0]) == ("new", "REVOKED")
    assert lab.labels(name) == ["holder", "new"]


@server
def test_a_pool_that_cannot_interrupt_refuses_it(own_lab):
    own_lab.workers.append(worker := Worker(own_lab, INCLUDE, pool="threads"))
    until(lambda: worker.status == "exited")
    assert "on_conflict='cancel': the pool celery.concurrency.thread can't" in worker.logs()


@pytest.mark.parametrize(("own", "given"), [("coalesce", "cancel"), ("cancel", "coalesce")])
def test_it_is_a_policy_of_the_task(app, own, given):
    with pytest.raises(ConfigurationError, match="for all of its calls"):
        define(app, on_conflict=own).apply_async(on_conflict=given)


@pytest.mark.parametrize("catches", [False, True])
def test_an_eager_call_cancels_an_eager_run(app, catches):
    started, ended = threading.Event(), []

    def body(label):
        try:
            started.set()
            while label == "old":
                time.sleep(0.01)
        except BaseException:
            if not catches:
                raise
        finally:
            ended.append(label)
        return label

    task = define(app, body, unique_on=[], on_conflict="cancel")
    with ThreadPoolExecutor(1) as other:
        new = other.submit(lambda: started.wait() and task.apply(("new",)))
        assert successor_of(task.apply(("old",))) == new.result().id
    assert (new.result().get(), ended) == ("new", ["old", "new"])


def test_a_call_from_the_body_is_a_part_of_its_run(app, dlock):
    def body(depth):
        inner = task(depth - 1) if depth else 0
        dlock.advance(1)
        return inner + 1

    task = define(app, body, unique_on=[], on_conflict="cancel")
    assert [task.apply((2,)).get(), task(0)] == [3, 1]
