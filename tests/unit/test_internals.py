"""What we rely on in the parts of Celery and kombu that they don't document."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from celery import Celery, Task
from celery.app.task import Context
from celery.utils.dispatch import Signal
from celery.worker import state
from celery.worker.consumer import Consumer
from kombu import Connection, Exchange, Queue
from kombu.common import Broadcast, QoS

from celery_dlock._celery import internals
from tests.unit.helpers import define


@pytest.fixture
def connection():
    with Connection("memory://") as connection:
        yield connection


def test_the_current_app_is_per_thread_and_all_apps_are_listed(app):
    assert internals.app_of_this_thread() is app
    assert ThreadPoolExecutor().submit(internals.app_of_this_thread).result() is None
    assert app in internals.active_apps()


def test_the_app_that_celery_makes_up_is_no_default():
    script = """
import celery
from celery_dlock._celery.internals import default_app
celery.current_app.main
assert default_app() is None
(app := celery.Celery("ours")).set_default()
assert default_app() is app
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_an_app_shows_whether_it_has_settings():
    with Celery(set_as_current=False) as app:
        assert (internals.is_loaded(app), internals.has_settings(app)) == (False, False)
        app.conf.dlock_prefix = "set"
        assert (internals.is_loaded(app), internals.has_settings(app)) == (True, True)


def test_a_direct_call_does_not_hide_the_running_request(app):
    inner = define(app, lambda: internals.running_request(), base=Task)
    outer = define(app, lambda: inner().id, base=Task)
    assert (inner(), outer.apply(task_id="outer").get()) == (None, "outer")


def test_a_call_s_ignore_result_beats_its_task_s(app):
    task = define(app, ignore_result=True)
    assert internals.ignores_result(task, Context())
    assert not internals.ignores_result(task, Context(ignore_result=False))


def test_a_worker_lists_its_reserved_and_running_requests():
    state.task_reserved(request := Mock(id="id"))
    assert request in internals.requests_waiting_for_a_slot()
    state.task_accepted(request)
    assert request not in internals.requests_waiting_for_a_slot()
    assert request in internals.running_requests()
    state.task_ready(request)
    assert not internals.is_running(request)


def test_a_refilled_rate_limit_lets_the_next_request_through(app):
    task, started = define(app, rate_limit="1/h"), []
    consumer = Consumer(started.append, app=app, timer=Mock(), pool=Mock(), controller=Mock())
    first, second = Mock(), Mock()
    for request in first, second:
        consumer._limit_task(request, consumer.task_buckets[task.name], 1)
    assert internals.has_rate_limit(consumer, task.name)
    assert started == [first]
    internals.refill_rate_limit(consumer, task.name)
    assert started == [first, second]
    state.reset_state()


def test_a_signal_uses_the_lock_that_it_is_given():
    internals.replace_lock(signal := Signal(), lock := MagicMock())
    signal.connect(lambda **_: None)
    lock.__enter__.assert_called()


def test_a_broadcast_queue_keeps_its_name_as_an_alias():
    assert [internals.known_name(queue) for queue in (Broadcast("a"), Queue("b"))] == ["a", "b"]


def test_a_consumer_s_messages_pass_through_basic_consume(connection):
    seen = []
    internals.watch_deliveries(connection.default_channel, lambda q: lambda _: seen.append(q))
    with connection.SimpleQueue("watched") as queue:
        queue.put("body")
        queue.get(timeout=10).ack()
    assert seen == ["watched"]


def test_the_client_routes_and_remembers_declarations(connection):
    connection.Producer().maybe_declare(Queue("bound", Exchange("topics", "topic"), "a.*"))
    assert internals.bound_queues(connection.default_channel, "topics", "a.b") == ["bound"]
    assert internals.declared_on(connection)


def test_the_router_gives_the_configured_route(app):
    task = define(app)
    app.conf.task_routes = {task.name: {"queue": "routed"}}
    assert internals.configured_route(task)["queue"] == "routed"


def test_the_prefetch_count_shows_the_eta_limit():
    consumer = SimpleNamespace(qos=QoS(Mock(), 4))
    assert not internals.is_at_eta_limit(consumer)
    consumer.qos.max_prefetch = 4
    assert internals.is_at_eta_limit(consumer)
