"""`exclusive` without a worker: its definition, eager mode, and the leases of a workflow."""

import pickle
import time
from datetime import timedelta
from functools import partial

import pytest
from celery import chain, chord, group, signature
from kombu.utils import json

from celery_dlock import (
    ConfigurationError,
    DuplicateTask,
    Lock,
    LockLost,
    LockTimeout,
    SingletonTask,
    TaskSkipped,
    exclusive,
)
from celery_dlock._celery.internals import workflows as internals
from celery_dlock._celery.workflow.header import HEADER, StepHeader, Workflow
from celery_dlock._celery.workflow.joint import JointLeases
from celery_dlock._celery.workflow.leases import message_name
from celery_dlock._celery.workflow.separate import SeparateLeases
from celery_dlock._celery.workflow.step import Step, leases_of
from celery_dlock._core.holders import Caller
from celery_dlock.backends import Claim, Name
from celery_dlock.testing import dlock  # noqa: F401 (a fixture)

CALLER = Caller("task", "id")
WORKFLOW = Workflow("k", "entry", "id", fence=1, max_idle=100, ttl=10, since=0)


@pytest.fixture
def locks(dlock):  # noqa: F811
    return dlock


@pytest.fixture
def add(app, locks):
    app.conf.task_always_eager = True

    @app.task(shared=False)
    def add(a, b):
        assert Lock("k").holders()
        return (sum(a) if isinstance(a, list) else a) + b

    return add


@pytest.mark.parametrize(
    "travel",
    [lambda x: x, lambda x: json.loads(json.dumps(x)), lambda x: pickle.loads(pickle.dumps(x))],
    ids=["as it is", "json", "pickle"],
)
def test_eagerly_the_result_is_the_workflows(app, add, travel):
    locked = exclusive(add.s(1) | group(add.s(n) for n in range(3)) | add.s(10), "k")
    assert signature(travel(locked), app=app).delay(1).get() == 19
    assert not Lock("k").holders()


def test_eagerly_each_kind_of_signature_works_and_can_be_sent_twice(add):
    pairs = [(1, 1), (2, 2), (3, 3)]
    for workflow, expected in [
        (add.si(1, 2), 3),
        (group(add.s(1, 2), group(add.s(3, 4))), [3, 7]),
        (chord([add.s(1, 2)], add.s(1)), 4),
        (add.starmap(pairs), [2, 4, 6]),
        (add.chunks(pairs, 2), [[2, 4], [6]]),
        (exclusive(add.s(1, 2), "k") | add.s(1), 4),
    ]:
        locked = exclusive(workflow, "k", max_idle=timedelta(hours=1))
        assert [locked.delay().get(), locked.apply().get()] == [expected] * 2


def test_eagerly_each_policy_applies(add, locks):
    locks.hold("k")
    for policy, error in ("skip", TaskSkipped), (" Raise", DuplicateTask), ("queue", LockTimeout):
        with pytest.raises(error):
            exclusive(add.s(1, 2), "k", on_conflict=policy, max_idle="60").delay().get()


def test_eagerly_the_rest_fails_once_the_key_is_lost(app, add, locks):
    @app.task(shared=False)
    def lose():
        locks.lose()

    with pytest.raises(LockLost):
        exclusive(lose.s() | add.si(1, 2), "k").delay().get()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda add: {"workflow": add}, "give a signature"),
        (lambda add: {"workflow": [add.s()]}, "give a signature"),
        (lambda add: {"workflow": chain()}, "has no task"),
        (lambda add: {"workflow": group([])}, "has no task"),
        (lambda add: {"workflow": chord([add.s()])}, "has no body"),
        (lambda add: {"key": ""}, "a key must be a string"),
        (lambda add: {"key": ["a", "b"]}, "a key must be a string"),
        (lambda add: {"on_conflict": "coalesce"}, 'use "skip", "raise" or "queue"'),
        (lambda add: {"max_idle": 0}, "max_idle=0"),
        (lambda add: {"max_idle": None}, "max_idle=None"),
    ],
)
def test_bad_input_is_refused_at_definition(add, wrong, message):
    with pytest.raises(ConfigurationError, match=f"^exclusive: .*{message}"):
        exclusive(**{"workflow": add.s(), "key": "k", **wrong(add)})


def test_an_ordered_task_on_the_workflows_key_and_protocol_1_are_refused(app, add):
    @app.task(base=SingletonTask, shared=False, lock_key="k", on_conflict="queue", lock_ordered=1)
    def ordered(): ...

    with pytest.raises(ConfigurationError, match="would wait for the workflow to end"):
        exclusive(add.s() | ordered.si(), "k")
    app.conf.task_protocol = 1
    with pytest.raises(ConfigurationError, match="task_protocol=1"):
        exclusive(add.s(), "k")


def test_a_header_is_read_only_if_it_is_whole_and_of_this_call():
    header = StepHeader("task", "id", "token", (WORKFLOW,))
    stored = header.as_stored()
    assert StepHeader.read({"id": "id", HEADER: stored}) == header
    assert StepHeader.read({"id": "another", HEADER: stored}) is None
    for damaged in 7, "[]", stored[:-1], stored.replace("100", "-1"), stored.replace("1,", "2,", 1):
        assert StepHeader.read({"id": "id", HEADER: damaged}) is None


@pytest.fixture
def leases(locks):
    """A workflow in which the run "first" has its lease."""
    store = locks._store
    store.backend.acquire(Name("k"), Claim("entry", 10))
    store.backend.renew([(Name("k"), "entry", 10)], 1)
    leases = SeparateLeases(store, WORKFLOW)
    assert leases.enter("first", CALLER, "worker")
    store.backend.release(Name("k"), "entry")
    return leases


def test_a_workflow_that_has_lost_its_key_never_gets_it_back(leases, locks):
    leases.list_messages(["second"])
    leases.end_run("first")
    locks.advance(99)
    assert Lock("k").holders()
    locks.advance(2)
    # Another late step has come as far as its tentative lease.
    leases.store.backend.acquire(Name("k"), Claim(leases.owner_of("third"), 10))
    assert not leases.enter("second", CALLER, "worker")
    assert len(Lock("k").holders()) == 1


def test_a_message_that_is_listed_as_its_record_empties_keeps_the_key(leases, monkeypatch):
    place, backend = leases._place_of("old"), leases.store.backend
    new = next(m for m in map(str, range(1000)) if leases._place_of(m) == place)
    leases.list_messages(["old"])
    release = backend.release

    def list_then_release(name, owner, **options):
        if owner == place[1]:
            leases.list_messages([new])
        return release(name, owner, **options)

    monkeypatch.setattr(backend, "release", list_then_release)
    leases.leave("first", None, ["old"])
    leases.end_run("first")
    assert [holder.expires_in for holder in Lock("k").holders()] == [pytest.approx(100, abs=1)]


def test_a_limit_lets_so_many_workflows_in(add, locks):
    with pytest.raises(ConfigurationError, match="exclusive: limit=0: give a whole number"):
        exclusive(add.s(1, 2), "k", limit=0)
    with locks.hold("k"):
        assert exclusive(add.s(1, 2), "k", limit=2).delay().get() == 3


@pytest.fixture
def joint(locks):
    """As `leases`, in a store that takes steps."""
    store, entry = locks._store, Claim("entry", 10)
    store.backend.acquire(Name("k"), entry)
    joint = JointLeases(store, WORKFLOW)
    assert joint.take_over(entry)
    assert joint.enter("first", CALLER, "worker")
    store.backend.release(Name("k"), "entry")
    return joint


def time_left():
    return round(max((holder.expires_in for holder in Lock("k").holders()), default=0))


def test_the_joint_lease_lasts_as_long_as_what_is_left_of_the_workflow(joint):
    later = message_name(time.time() + 1000)
    assert time_left() == 10
    joint.list_messages(["next"])
    assert time_left() == 100
    joint.list_messages([later])
    assert time_left() >= 1100
    joint.give_up_message(later)
    assert time_left() == 100
    assert joint.enter("second", CALLER, "worker", "next")
    joint.end_run("second")
    assert time_left() == 10
    joint.end_run("first")
    assert not list(joint.store.backend.names())


def test_a_joint_lease_that_has_ended_is_never_renewed(joint, locks):
    joint.list_messages(["second"])
    joint.store.locker.drop(Name("k"), "joint.entry")
    assert not joint.confirm("first")
    assert not joint.enter("second", CALLER, "worker")
    locks.advance(11)
    assert not Lock("k").holders()


def test_a_header_of_an_earlier_release_is_for_separate_leases(locks):
    old = {"key": "k", "id": "e", "task_id": "id", "fence": 1, "max_idle": 9, "ttl": 9, "since": 0}
    stored = {"v": 1, "task": "t", "id": "id", "token": "m", "workflows": [old]}
    (workflow,) = StepHeader.read({"id": "id", HEADER: json.dumps(stored)}).workflows
    assert type(leases_of(locks._store, workflow)) is SeparateLeases


def test_a_member_of_a_large_group_costs_two_requests(add, joint, monkeypatch):
    task, backend, sent, requests = (
        add,
        joint.store.backend,
        [],
        [],
    )
    monkeypatch.setattr(backend, "_apply", partial(_noting, requests, backend._apply))
    with (sender := Step(task, "sender", "run", "worker")).running():
        sender.enter(WORKFLOW._replace(is_joint=True))
        sender.around_body(lambda: None)
        for n in range(500):
            sender.on_publish(headers := {"id": str(n), "task": "t"})
            sender.on_published(header := StepHeader.read(headers))
            sent.append(header)
    joint.end_run("first")
    assert len(requests) < 25
    assert len(backend.inspect(joint._queued)) == 500  # What it has listed ahead is gone.

    requests.clear()
    for header in sent:
        with (member := Step(task, header.task_id, header.token, "worker")).running():
            member.begin(header, may_come_again=int(header.task_id) % 2)
    assert len(requests) == 2 * 500
    assert not list(backend.names())


def test_a_body_that_goes_on_lists_only_what_it_sends(add, joint, monkeypatch):
    monkeypatch.setattr(internals, "is_extending_the_canvas", lambda: True)  # As `add_to_chord`.
    with (step := Step(add, "body", "run", "worker")).running():
        step.enter(WORKFLOW._replace(is_joint=True))
        for n in range(20):
            step.on_publish({"id": str(n), "task": "t"})
            assert len(joint.store.backend.inspect(joint._queued)) == n + 1


def _noting(requests, apply, step):
    requests.append(step)
    return apply(step)
