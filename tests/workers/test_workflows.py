"""`exclusive` on real workers."""

import os
import signal
import time
from contextlib import ExitStack
from datetime import date
from functools import partial

import celery
import pytest
from celery import chain, chord, group

from celery_dlock import ConfigurationError, DuplicateTask, Lock, LockLost, TaskSkipped, exclusive
from celery_dlock.backends import Name
from tests.support import workflow_tasks
from tests.support.lab import Lab, outcome, value
from tests.support.lines import waiting
from tests.support.redis_sets import Redlock
from tests.support.waiting import until
from tests.support.workflow_tasks import INCLUDE
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server


class Flow:
    """One test's key, and the steps that write its history."""

    def __init__(self, lab, name):
        self.lab, self.name, self.key = lab, name, f"res:{name}"
        if "step" not in lab.app.tasks:
            workflow_tasks.add_to(lab.app, lab.folder)
        self.exclusive = partial(exclusive, key=self.key)

    def s(self, label, task="step", **how):
        return self.lab.app.tasks[task].s(name=self.name, label=label, **how)

    def si(self, label, **how):
        return self.s(label, **how).set(immutable=True)

    def gated(self, label, **how):
        return self.s(label, gate=self.name, **how)

    def unread(self, label):
        """A step that waits in a queue until `read_queue` is called."""
        return self.s(label).set(queue=f"{self.lab.queue}.{self.name}")

    def read_queue(self):
        self.lab.deliver(until(lambda: self.lab.take_message(f"{self.lab.queue}.{self.name}")))

    def seen(self, event="start", count=1):
        return self.lab.seen(self.name, event, count)

    def open(self):
        self.lab.open(self.name)

    @property
    def labels(self):
        return self.lab.labels(self.name)

    @property
    def is_held(self):
        return bool(self.lab.backend.inspect(Name(self.key)))

    def stays_held(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert self.is_held
            time.sleep(0.02)

    def comes_free(self):
        until(lambda: not self.is_held, timeout=30, what=self.lab.logs)


@pytest.fixture(scope="module")
def workers(tmp_path_factory, broker):
    with ExitStack() as stack:
        lab = open_lab(stack, tmp_path_factory.mktemp("lab"), broker, dlock_ttl=300)
        lab.start(INCLUDE, slots=4)
        yield lab


@pytest.fixture
def flow(workers, name):
    workers.app.set_current()
    yield Flow(workers, name)
    workers.open(name)


on_redis = pytest.mark.parametrize("broker", ["redis"], indirect=True)

SHAPES = {
    "task": (lambda s: s("a"), [0, "a"]),
    "chain": (lambda s: s("a") | s("b"), [[0, "a"], "b"]),
    "group": (lambda s: group(s(x) for x in "ab"), [[0, "a"], [0, "b"]]),
    "chord": (lambda s: chord([s("a"), s("b")], s("c")), [[[0, "a"], [0, "b"]], "c"]),
    "ends in a group": (
        lambda s: s("a") | group(s("b"), s("c")),
        [[[0, "a"], "b"], [[0, "a"], "c"]],
    ),
    "nested": (
        lambda s: s("a") | group(s("b") | s("c"), s("d")) | s("e") | s("f"),
        [[[[[[0, "a"], "b"], "c"], [[0, "a"], "d"]], "e"], "f"],
    ),
    "retry": (lambda s: s("a", how="retry") | s("b", how="retry"), [[0, "a"], "b"]),
    "requeue": (lambda s: s("a", task="late_step", how="requeue") | s("b"), [[0, "a"], "b"]),
    "replace": (lambda s: s("a", how="replace") | s("b"), [["a0", "a1"], "b"]),
    "replace the last": (lambda s: s("a") | s("b", how="replace"), ["b0", "b1"]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_result_is_the_workflows_and_the_key_is_free_by_then(flow, shape):
    build, expected = SHAPES[shape]
    assert value(flow.exclusive(build(flow.s)).delay(0)) == expected
    assert not flow.is_held
    assert not [
        n for n, _ in flow.lab.backend.scan() if n.key == flow.key and "workflow" in n.facet
    ]


def test_workflows_tasks_and_locks_take_turns_in_one_line(flow):
    lab, name = flow.lab, flow.name

    def send(label):
        steps = flow.si(label, gate=name) | group(flow.si(label), flow.si(label)) | flow.si(label)
        return flow.exclusive(steps, on_conflict="queue").delay()

    def in_line(count):
        until(lambda: len(waiting(lab.backend, flow.key)) == count, what=lab.logs)

    results = [send("first")]
    flow.seen()
    for n in range(5):  # More than there are slots.
        results.append(lab.t.queue.delay(name, "task") if n == 2 else send(n))
        in_line(n + 1)
    assert value(lab.t.echo.delay("a free slot")) == "a free slot"
    assert not Lock(flow.key).acquire(blocking=False)
    flow.open()
    with Lock(flow.key, wait=60):
        assert flow.labels == [*["first"] * 4, *[0] * 4, *[1] * 4, "task", *[3] * 4, *[4] * 4]
    assert [value(result) for result in results] == ["first", 0, 1, "task", 3, 4]


@on_redis
def test_a_second_workflow_is_skipped_or_raises_and_so_is_a_task(flow):
    first = flow.exclusive(flow.gated("first")).delay()
    flow.seen()
    state, skipped = outcome((flow.exclusive(flow.s("no")) | flow.s("nor this")).delay())
    assert (state, type(skipped)) == ("REVOKED", TaskSkipped)
    _, raised = outcome(flow.exclusive(flow.s("no"), on_conflict="raise").delay())
    assert (type(raised), raised.holder.task_id) == (DuplicateTask, first.id)
    assert outcome(flow.lab.t.skip_shared.delay(flow.name))[0] == "REVOKED"
    flow.open()
    assert (value(first), flow.labels) == ("first", ["first"])


@on_redis
def test_what_follows_the_workflow_is_outside_it(flow):
    twice = flow.s("a") | flow.exclusive(flow.s("b") | flow.s("c")) | flow.exclusive(flow.s("d"))
    result = chord([twice, flow.exclusive(flow.s("e"), key="other")], flow.gated("f")).delay()
    flow.seen(count=6)
    assert not flow.is_held
    flow.open()
    assert value(result) == [[[[["a", "b"], "c"], "d"], "e"], "f"]


@on_redis
def test_a_workflow_that_follows_another_is_still_skipped(flow):
    with Lock(flow.key):
        both = flow.exclusive(flow.s("a") | flow.s("b"), key="other") | flow.exclusive(flow.s("c"))
        assert outcome(both.delay())[0] == "REVOKED"


@on_redis
def test_a_link_is_part_of_the_workflow_and_a_task_that_a_body_sends_is_not(flow):
    assert value(flow.exclusive(flow.s("a", how="send")).delay()) == "a"
    flow.lab.seen(f"{flow.name}-sent")
    assert not flow.is_held
    assert value(flow.exclusive(flow.s("b").set(link=flow.gated("link"))).delay()) == "b"
    assert flow.is_held
    flow.open()
    flow.comes_free()


@on_redis
def test_workflows_nest_on_the_same_key_and_on_another(flow):
    inner = flow.exclusive(flow.exclusive(flow.gated("a")), key=f"{flow.key}:inner")
    result = flow.exclusive(inner | flow.unread("b")).delay()
    flow.seen()
    assert flow.is_held
    assert not Lock(f"{flow.key}:inner").acquire(blocking=False)
    flow.open()
    with Lock(f"{flow.key}:inner", wait=30):
        assert flow.is_held
    flow.read_queue()
    assert value(result) == ["a", "b"]
    assert not flow.is_held


def test_a_task_or_a_lock_of_the_workflow_enters_with_its_fence(flow):
    t, name = flow.lab.t, flow.name
    steps = t.skip_shared.si(name, "skip") | t.queue.si(name, "queue") | flow.si("l", how="lock")
    with Lock(flow.key) as before:
        pass
    assert value(flow.exclusive(steps).delay()) == "l"
    fences = [line["fences"][flow.key] for line in flow.lab.history(name, "start")[:2]]
    with Lock(flow.key, wait=0) as after:
        assert before.fence < flow.seen("locked")["fence"] == fences[0] == fences[1] < after.fence


@on_redis
def test_a_step_that_waits_for_another_key_stays_in_its_workflow(flow):
    lab, other = flow.lab, f"{flow.name}x"
    both = lab.t.queue_both.si(flow.name, "both", other=other)
    with Lock(f"res:{other}"):
        result = flow.exclusive(both | flow.s("b", how="lock")).delay()
        until(lambda: waiting(lab.backend, f"res:{other}"), what=lab.logs)
        flow.stays_held(0.3)
    assert value(result) == ["both", "b"]
    assert not flow.is_held


@on_redis
def test_pickle_carries_what_json_cannot(flow):
    echo = flow.lab.t.echo.s(date(2020, 1, 2).isocalendar).set(serializer="pickle")
    later = flow.si("a").set(serializer="pickle")
    steps = echo.set(ignore_result=True) | group(later.clone() for _ in range(2))
    assert value(flow.exclusive(steps).delay()) == ["a", "a"]


@on_redis
def test_chunks_and_a_group_after_a_chord_give_their_results(flow):
    chunks = flow.lab.t.echo.chunks([(n,) for n in range(3)], 2)
    assert value(flow.exclusive(chunks).delay()) == [[0, 1], [2]]
    fans = chord([flow.s("a"), flow.s("b")], group(flow.si("c"), flow.si("d")))
    assert value(flow.exclusive(fans).delay()) == ["c", "d"]
    assert not flow.is_held


@on_redis
def test_a_large_group_has_few_leases_on_the_key(flow):
    result = flow.exclusive(group(flow.gated(n) for n in range(150))).delay()
    until(lambda: sum(len(t) for n, t in flow.lab.backend.scan() if n.key == flow.key) > 150)
    assert len(Lock(flow.key).holders()) < 40
    flow.open()
    assert value(result) == list(range(150))
    flow.comes_free()


def test_a_failure_frees_the_key_only_after_running_and_queued_siblings(flow):
    header = [flow.s("fails", how="fail"), flow.gated("runs"), flow.unread("queued")]
    result = flow.exclusive(chord(header, flow.s("never"))).delay()
    flow.seen("end")
    flow.seen(count=2)
    flow.stays_held(0.3)
    flow.open()
    flow.seen("end", 2)
    flow.stays_held(0.3)
    flow.read_queue()
    assert outcome(result)[0] == "FAILURE"
    flow.comes_free()
    assert sorted(flow.labels) == ["fails", "queued", "runs"]


@on_redis
def test_a_failure_in_a_chain_is_the_result_and_calls_the_error_callback(flow):
    locked = flow.exclusive(flow.s("a", how="fail") | flow.s("b"))
    state, error = outcome(locked.on_error(flow.lab.t.note.s(name=flow.name)).delay())
    assert (state, repr(error)) == ("FAILURE", "ValueError('a')")
    flow.seen("note")
    flow.comes_free()


@pytest.mark.parametrize("how", ["revoked", "expired", "unknown"])
def test_a_step_that_never_starts_frees_the_key(flow, how):
    second = {
        "revoked": flow.s("b"),
        "expired": flow.s("b").set(expires=0.5, countdown=1),
        "unknown": flow.lab.app.signature("no.such.task"),
    }[how]
    if how == "expired" and "amqp" in flow.lab.config["broker_url"]:
        second.set(
            expires=3, countdown=3.1
        )  # RabbitMQ would drop it unless a worker has it by then.
    result = flow.exclusive(flow.gated("a") | second).delay()
    flow.seen()
    if how == "revoked":
        flow.lab.app.control.revoke(result.id, reply=True, limit=1, timeout=30)
    flow.open()
    assert outcome(result)[0] == ("FAILURE" if how == "unknown" else "REVOKED")
    flow.comes_free()
    assert flow.labels == ["a"]


@on_redis
@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL", "child killed", "time limit"])
def test_a_step_that_is_stopped_frees_the_key(flow, how):
    first = flow.gated("a", task="late_step" if how.startswith("SIG") else "step")
    flow.exclusive(first.set(time_limit=1 if how == "time limit" else None) | flow.s("b")).delay()
    started = flow.seen()
    if how == "child killed":
        os.kill(started["pid"], signal.SIGKILL)
    elif how != "time limit":
        flow.lab.app.control.revoke(started["id"], terminate=True, signal=how)
    flow.comes_free()
    assert flow.labels == ["a"]


@on_redis
@pytest.mark.parametrize("task", ["late_step", "retried_step"])
def test_a_step_that_runs_again_after_its_child_died_still_has_the_key(flow, task):
    if task == "retried_step" and celery.VERSION < (5, 7):
        pytest.skip("retry_on_worker_lost came with Celery 5.7")
    result = flow.exclusive(flow.gated("a", task=task) | flow.s("b", how="lock")).delay()
    os.kill(flow.seen()["pid"], signal.SIGKILL)
    until(lambda: not flow.is_held or len(flow.labels) == 2)
    assert flow.is_held
    flow.open()
    assert value(result) == ["a", "b"]
    assert not flow.is_held


@on_redis
def test_a_step_may_run_for_longer_than_max_idle_and_keep_the_gil(flow):
    steps = group(flow.s("long", how="keep_the_gil"), flow.unread("queued"))
    result = flow.exclusive(steps, max_idle=2).delay()
    flow.seen("end")
    flow.read_queue()
    assert value(result) == ["long", "queued"]


@on_redis
def test_a_countdown_is_not_idle_time(flow):
    later = flow.s("later").set(countdown=4)
    result = flow.exclusive(group(later, flow.s("a") | flow.s("b")), max_idle=1.5).delay()
    assert value(result) == ["later", ["a", "b"]]
    assert not flow.is_held


@on_redis
def test_max_idle_begins_when_a_lost_step_is_due(flow):
    flow.exclusive(flow.s("a") | flow.unread("b").set(countdown=2), max_idle=1).delay()
    ended = flow.seen("end")["at"]
    with Lock(flow.key, wait=30):
        assert time.monotonic() - ended > 2.9


def test_after_max_idle_the_key_is_free_and_the_rest_fails(flow):
    result = flow.exclusive(flow.s("a") | flow.unread("b") | flow.s("c"), max_idle=2).delay()
    ended = flow.seen("end")["at"]
    with Lock(flow.key, wait=30):
        assert time.monotonic() - ended > 1.9
        flow.read_queue()
        state, error = outcome(result)
        assert (state, type(error), flow.labels) == ("FAILURE", LockLost, ["a"])


@on_redis
def test_a_step_that_comes_too_late_leaves_its_ordered_line(flow):
    lab, other = flow.lab, f"{flow.name}x"
    with Lock(f"res:{other}"):
        result = flow.exclusive(lab.t.ordered.si(other, "late"), max_idle=1).delay()
        until(lambda: lab.waiting(lab.t.ordered, other), what=lab.logs)
        behind = lab.t.ordered.delay(other, "behind")
        flow.comes_free()
    assert type(outcome(result)[1]) is LockLost
    assert (value(behind), lab.labels(other)) == ("behind", ["behind"])


def test_the_log_has_one_acquisition_and_one_release(redis_lab, name):
    flow = Flow(redis_lab(), name)
    flow.lab.start(INCLUDE, "--loglevel=DEBUG")
    result = flow.exclusive(group(flow.s("a"), flow.s("b")) | flow.gated("c")).delay()
    flow.seen(count=3)
    assert f"released: key {flow.key!r}" not in flow.lab.logs()
    flow.open()
    value(result)
    for what in "acquired", "released":
        assert flow.lab.logs().count(f"[{result.id}] {what}: key {flow.key!r}") == 1


@on_redis
def test_a_worker_without_this_feature_does_not_know_a_step(flow):
    flow.exclusive(flow.unread("a")).delay()
    message = until(lambda: flow.lab.take_message(f"{flow.lab.queue}.{flow.name}"))
    assert message.headers["task"] not in flow.lab.app.tasks


def test_a_killed_worker_frees_the_key_in_one_ttl_with_only_plain_tasks(redis_lab, name):
    flow = Flow(redis_lab(dlock_ttl=2), name)
    worker = flow.lab.start(INCLUDE, environment={"LAB_ONLY_PLAIN_TASKS": "1"})
    first = flow.exclusive(flow.s("a") | flow.unread("b"), on_conflict="queue").delay()
    flow.seen("end")
    flow.exclusive(group(flow.gated("c"), flow.gated("d")), on_conflict="queue").delay()
    flow.stays_held(2.5)  # A queued step keeps it for longer than a TTL.
    flow.read_queue()
    assert value(first) == ["a", "b"]
    flow.seen(count=4)
    worker.kill()
    flow.comes_free()


@pytest.mark.parametrize("pool", ["threads", "gevent", "solo"])
def test_other_pools_with_a_sql_store_and_polled_chords(redis_server, name, tmp_path, pool):
    (results := tmp_path / "results").mkdir()
    config = {"dlock_backend_url": f"sqlite:///{tmp_path}/db", "result_chord_retry_interval": 0.2}
    with Lab(tmp_path, redis_server.url, f"file://{results}", **config) as lab:
        lab.app.set_current()
        lab.start(INCLUDE, pool=pool)
        flow = Flow(lab, name)
        steps = chord([flow.s("a"), flow.s("b")], flow.s("c", how="lock"))
        results = [flow.exclusive(steps, on_conflict="queue").delay() for _ in range(2)]
        assert [value(result) for result in results] == [[["a", "b"], "c"]] * 2
        assert flow.labels[2::3] == ["c", "c"]
        if pool == "threads":  # Celery's polling is no work, or the key would be held for ever.
            stuck = flow.exclusive(chord([flow.unread("d")], flow.s("e")), max_idle=2).delay()
            until(lambda: flow.is_held)
            flow.comes_free()
            flow.read_queue()
            assert outcome(stuck)[0] == "FAILURE"


def test_on_a_store_with_no_waitlist_and_with_no_result_backend(redis_server, name, tmp_path):
    with Redlock() as store:
        config = {"parking": False, "dlock_backend_url": store.url, "dlock_ttl": 2}
        with Lab(tmp_path, redis_server.url, None, **config) as lab:
            lab.app.set_current()
            lab.start(INCLUDE)
            store.await_voting(2)
            flow = Flow(lab, name)
            with pytest.raises(ConfigurationError, match="has no waitlist"):
                flow.exclusive(flow.s("a"), on_conflict="queue").delay()
            lab.logged(flow.exclusive(flow.s("no"), limit=2).delay(), "raised unexpected")
            assert "exclusive: limit=2: " in lab.logs()
            flow.exclusive(chain(flow.s("a"), group(flow.gated("b"), flow.s("c")))).delay()
            flow.seen("end", 2)
            lab.logged(flow.exclusive(flow.s("no")).delay(), "skipped")
            flow.open()
            flow.comes_free()
            assert sorted(flow.labels) == ["a", "b", "c"]


@on_redis
def test_a_limit_counts_workflows_however_many_tasks_they_have(flow):
    def send(label, **options):
        steps = group(flow.s(label), flow.unread("unread"), flow.unread("unread"))
        return flow.exclusive(steps, limit="2", **options).delay()

    first, second = send("a"), send("b")
    flow.seen("end", 2)
    assert type(outcome(send("skipped"))[1]) is TaskSkipped
    third = send("c", on_conflict="queue")
    until(lambda: waiting(flow.lab.backend, flow.key))
    assert sorted(flow.labels) == ["a", "b"]
    for _ in range(6):
        flow.read_queue()
    assert [value(each)[0] for each in (first, second, third)] == ["a", "b", "c"]
    flow.comes_free()


@on_redis
def test_a_task_of_one_of_several_workflows_cannot_have_the_key_to_itself(flow):
    state, error = outcome(flow.exclusive(flow.s("a", how="lock"), limit=2).delay())
    assert (state, type(error)) == ("FAILURE", ConfigurationError)
    assert "with a limit of 2" in str(error)
