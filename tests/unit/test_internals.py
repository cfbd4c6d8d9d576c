"""What we rely on in the parts of Celery and kombu that they don't document."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from celery import Celery, Task
from celery.app.task import Context
from celery.app.trace import build_tracer
from celery.bootsteps import RUN
from celery.concurrency import thread
from celery.exceptions import Ignore
from celery.result import allow_join_result
from celery.utils.dispatch import Signal
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer
from kombu import Connection, Exchange, Queue
from kombu.asynchronous import Hub, set_event_loop
from kombu.asynchronous.semaphore import LaxBoundedSemaphore
from kombu.common import Broadcast, QoS

from celery_dlock._celery import internals
from celery_dlock._celery.internals import events, pools, subscriptions, tracer
from celery_dlock._celery.internals.revocations import Revocations
from celery_dlock._celery.results import Expected, SentAway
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


def test_a_consumer_reports_decode_errors_through_a_method_of_its_own():
    consumer, message, seen = Consumer.__new__(Consumer), Mock(body=b"", headers={}), []
    internals.after_decode_error(consumer, seen.append)
    consumer.on_decode_error(message, ValueError())
    assert (seen, message.ack.call_count) == ([message], 1)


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


def test_a_worker_counts_its_requests():
    started = internals.count_started()
    state.task_reserved(request := Mock(id="id"))
    state.task_accepted(request)
    assert internals.is_reserved(request)
    assert (internals.count_reserved(), internals.count_started()) == (1, started + 1)
    state.task_ready(request)
    assert (internals.is_reserved(request), internals.count_reserved()) == (False, 0)


def test_a_worker_that_will_exit_with_code_0_is_stopping(monkeypatch):
    assert not internals.is_stopping()
    monkeypatch.setattr(state, "should_stop", 0)
    assert internals.is_stopping()
    with pytest.raises(SystemExit):
        state.maybe_shutdown()


def test_a_rate_limit_can_be_read_without_using_it_up(app):
    task = define(app, rate_limit="1/h")
    consumer = Consumer(Mock(), app=app, timer=Mock(), pool=Mock(), controller=Mock())
    assert all(internals.rate_limit_allows(consumer, task.name) for _ in range(2))
    consumer._limit_task(Mock(), consumer.task_buckets[task.name], 1)
    assert not internals.rate_limit_allows(consumer, task.name)
    state.reset_state()


def test_a_pool_is_known_by_the_module_of_its_base():
    pool = type("Theirs", (thread.TaskPool,), {})(3)
    assert (pools.kind_of(pool), pools.slots_of(pool)) == ("thread", 3)


@pytest.mark.parametrize(("name", "guarded"), [("prefork", True), ("solo", False)])
def test_only_prefork_s_requests_wait_in_the_semaphore(app, name, guarded):
    with allow_join_result():  # It restores the flag that a worker sets for the whole process.
        worker = WorkController(app=app, pool_cls=name, concurrency=1, use_eventloop=True)
    assert bool(pools.semaphore_of(worker)) is guarded
    worker.hub.close()
    set_event_loop(None)


@pytest.mark.parametrize("used", [True, False])
def test_a_child_s_slot_is_offered_before_the_semaphore_s_waiters_get_it(used):
    semaphore, started, soon = LaxBoundedSemaphore(1), [], []

    def offer():
        return used and semaphore.acquire(started.append, "offered")

    pools.offer_child_slots(semaphore, SimpleNamespace(call_soon=soon.append), lambda: True, offer)
    for label in "first", "second":
        semaphore.acquire(started.append, label)
    semaphore.release()
    soon.pop()()
    assert (started, semaphore.value) == (["first", "offered" if used else "second"], 0)


def test_the_event_loop_calls_back_between_events():
    hub, calls = Hub(), []
    pools.after_each_event(hub, lambda: calls.append(1))
    next(hub.create_loop())
    hub.close()
    assert calls == [1]


def test_the_event_loop_polls_no_more_after_a_signal_during_the_callback(monkeypatch):
    hub = Hub()
    pools.after_each_event(hub, lambda: monkeypatch.setattr("celery.worker.state.should_stop", 0))
    with pytest.raises(SystemExit):
        next(hub.create_loop())
    hub.close()


@pytest.mark.parametrize("name", ["threads", "gevent", "eventlet"])
def test_a_pool_runs_an_offered_job_before_those_that_wait(name):
    script = f"""
import celery
celery.maybe_patch_concurrency(["-P", "{name}"])
import time
from celery.concurrency import get_implementation
from celery_dlock._celery.internals import pools
from celery_dlock._celery.internals.revocations import Revocations

pool, ran, offered = get_implementation("{name}")(1), [], ["offered"]
pool.start()

def submit(label):
    pool.apply_async(lambda: time.sleep(0.05) or label, callback=ran.append)

def offer():
    return bool(offered) and not submit(offered.pop())

(pools.offer_green_slots if pool.is_green else pools.offer_thread_slots)(pool, offer)
submit("first"), submit("second")
while len(ran) < 3:
    time.sleep(0.01)
assert (ran, pools.slots_of(pool)) == (["first", "offered", "second"], 1), ran
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_a_stored_result_is_read_without_a_warning_in_eager_mode(app, recwarn):
    app.conf.task_always_eager = True
    app.backend.store_result("stored", KeyError("k"), "FAILURE")
    assert isinstance(internals.stored_result(app.backend, "stored")["result"], KeyError)
    assert internals.stored_result(app.backend, "other")["status"] == "PENDING"
    assert not recwarn


def test_a_worker_keeps_revoked_ids_and_stamps(monkeypatch):
    monkeypatch.setattr(state, "revoked", type(state.revoked)(data=["a"]))
    monkeypatch.setitem(state.revoked_stamps, "batch", ["old"])
    known = Revocations.known()
    assert known.include({"id": "a"})
    assert known.include({"id": "b", "stamps": {"batch": "old"}})
    assert not known.include({"id": "b", "stamps": {"batch": ["new"]}})


def test_an_event_that_is_sent_during_a_flush_is_published_by_the_next():
    app, published = Celery(broker="memory://", set_as_current=False), []
    dispatcher = app.events.Dispatcher(app.connection_for_write(), buffer_group=["task"])
    events.keep_late_events(dispatcher)

    def publish(some, **_):
        published.extend(event["type"] for event in some)
        dispatcher.send("task-started")

    dispatcher.producer.publish = publish
    dispatcher.send("task-received")
    dispatcher.flush()
    dispatcher.flush()
    assert published == ["task-received", "task-started"]


@pytest.mark.parametrize(("error", "has_traceback"), [(SentAway("busy"), False), (Ignore(), True)])
def test_the_tracer_describes_an_ignored_call_through_a_name_of_its_module(
    app, error, has_traceback
):
    def body():
        raise error

    tracer.omit_traceback_of(Expected)
    task = define(app, body, base=Task)
    described = build_tracer(task.name, task, app=app)("id", (), {}).retval
    assert bool(pickle.loads(pickle.dumps(described)).traceback) == has_traceback


def test_a_result_can_be_collected_while_another_is_subscribed_to():
    """As under redis-py 5.3, whose mutex is not re-entrant."""
    app = Celery(backend="redis://", set_as_current=False)
    consumer, got_the_mutex = app.backend.result_consumer, []
    consumer._pubsub = pubsub = SimpleNamespace(_lock=threading.Lock(), subscribe=lambda _: None)
    pubsub.unsubscribe = lambda _: got_the_mutex.append(pubsub._lock.acquire(blocking=False))
    consumer.consume_from("old")
    subscriptions.allow_nested_unsubscribing(SimpleNamespace(backend=app.backend))
    with pubsub._lock:
        consumer.cancel_for("old")
    assert got_the_mutex == [True]


def test_a_worker_calls_back_once_its_parts_have_stopped(app, monkeypatch):
    with allow_join_result():
        worker, calls = WorkController(app, pool_cls="solo", use_eventloop=False), []
    monkeypatch.setattr(worker.blueprint, "restart", lambda *_, **__: calls.append("its parts"))
    monkeypatch.setattr(worker.blueprint, "close", lambda *_: None)
    worker.blueprint.state, worker.blueprint.started = RUN, len(worker.steps)
    internals.once_stopped(worker, lambda: calls.append("ours"))
    worker.blueprint.stop(worker)
    assert calls == ["its parts", "ours"]


RECONNECTING = """
import celery
celery.maybe_patch_concurrency(["worker", "-P", "gevent"])
import gevent
from kombu.utils.functional import retry_over_time
from celery_dlock._celery.internals import pools

def connect():
    if not body.ready():
        raise ConnectionError

pools.keep_greenlets_running()
body = gevent.spawn(lambda: None)
retry_over_time(connect, ConnectionError, max_retries=1, interval_start=0.1)
"""


@pytest.mark.slow
def test_greenlets_run_while_kombu_waits_to_reconnect():
    subprocess.run([sys.executable, "-c", RECONNECTING], check=True, timeout=60)
