"""What a pool child sends to its main process must fit a pipe, or a warm shutdown can hang."""

import gc
import pickle
import sys
import weakref

import pytest
from celery import Task
from celery.app.trace import build_tracer

from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.calls import delivery
from tests.unit.helpers import define, held_elsewhere

PIPE = 64 * 1024


def deliver(task):
    headers = {"id": "id", "task": task.name}
    received = ("token", 0, headers, b"[]", "application/json", "utf-8")
    route = {"exchange": "", "routing_key": "nobody"}
    request = {**headers, "properties": {RECEIVED: received}, "delivery_info": route}
    return build_tracer(task.name, task, app=task.app)("id", [], {}, request).retval


def retry(self):
    raise self.retry(countdown=0)


def fail(self):
    raise ValueError("in the body")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="frames have no positions, and are small")
@pytest.mark.parametrize("body", [retry, fail])
def test_the_lock_adds_nothing_to_a_pickled_exception(app, body):
    plain, locked = define(app, body, bind=True, base=Task), define(app, body, bind=True)
    assert len(pickle.dumps(deliver(locked))) < len(pickle.dumps(deliver(plain))) + 2000 < PIPE


@pytest.mark.parametrize("policy", ["skip", "raise", "retry"])
def test_nor_does_a_conflict(app, policy):
    task = define(app, lock_key="k", on_conflict=policy)
    with held_elsewhere("k"):
        ended = deliver(task)
    assert len(pickle.dumps(ended)) < PIPE * 0.7


@pytest.mark.parametrize("policy", ["skip", "retry", "queue"])
def test_a_conflict_leaves_nothing_for_the_garbage_collector(app, policy):
    task = define(app, lock_key="k", on_conflict=policy)
    gc.disable()
    try:
        with held_elsewhere("k"):
            ended = weakref.ref(deliver(task))
        assert ended() is None
    finally:
        gc.enable()


def test_a_traceback_keeps_the_body_and_any_fault_of_ours(app, monkeypatch):
    task = define(app, fail, bind=True)
    assert 'raise ValueError("in the body")' in deliver(task).traceback
    monkeypatch.setattr(delivery.Delivery, "run_body", None)
    assert "in _run" in deliver(task).traceback
