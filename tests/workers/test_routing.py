"""A waiting message returns to the queue that it came from, once, and to no other."""

import json
import time
from contextlib import ExitStack, contextmanager
from datetime import datetime
from decimal import Decimal
from functools import partial
from itertools import product
from types import SimpleNamespace
from urllib.parse import urlsplit

import celery
import kombu
import pytest
from kombu import Exchange, Queue

from celery_dlock import Lock
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._celery.broker import publisher as publisher
from celery_dlock._celery.broker import routing
from celery_dlock._celery.broker.messages import StoredMessage
from tests.support import routed
from tests.support.lab import outcome, value
from tests.support.lines import stored, waiting
from tests.support.proxy import Proxy
from tests.support.servers import free_port
from tests.support.sqs import SQS
from tests.support.waiting import until
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server
both_policies = pytest.mark.parametrize("policy", ["queue", "retry"])
BY_BROKER = {"LAB_WAKES_BY_BROKER": "1"}


def start(lab, driver, direct=False):
    lab.app.conf.update(routed.settings(lab.queue, driver))
    environment = {"LAB_QUEUES": driver, "CELERY_CONFIG_MODULE": "tests.support.routed"}
    lab.start(slots=2, environment=environment | ({} if direct else BY_BROKER))
    with lab.app.connection_for_write() as connection:
        for queue in lab.app.conf.task_queues:
            if not queue.auto_delete:
                queue(connection.default_channel).declare()
    return lab


@pytest.fixture(scope="module")
def labs(request, tmp_path_factory):
    """Gives the one lab of each broker. No queue is bound under its own name but the default."""
    opened = {}

    def lab_on(driver):
        if driver not in opened:
            broker, config = None, {}
            if driver == "sqs":
                broker = stack.enter_context(SQS())
                for variable, text in broker.client_environment.items():
                    patch.setenv(variable, text)
                if kombu.VERSION[:2] == (5, 5):  # It blocks for each queue's long poll in turn.
                    broker.options["wait_time_seconds"] = 0
                config = {"broker_transport_options": broker.options}
            elif driver != "redis":
                broker = request.getfixturevalue("rabbitmq")
            lab = open_lab(stack, tmp_path_factory.mktemp(driver), broker, **config)
            opened[driver] = start(lab, driver)
        opened[driver].app.set_current()
        return opened[driver]

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        yield lab_on


def on(*drivers):
    return pytest.mark.parametrize("lab", drivers, indirect=True)


@pytest.fixture
def lab(request, labs):
    return labs(request.param)


def by(lab, kind, routing_key="any"):
    """Options that send a call to the exchange of that kind."""
    exchange = f"{lab.queue}-{kind}"
    declare = [queue for queue in lab.app.conf.task_queues if not queue.auto_delete]
    options = {"exchange": exchange, "routing_key": routing_key, "exchange_type": kind}
    return {**options, "declare": declare}


def wait_once(lab, policy, name, *args, copies=1, kwargs=None, **options):
    """Send a call while its key is held, and release the key once it has had to wait."""
    with Lock(f"res:{name}"):
        result = getattr(lab.t, policy).apply_async((name, *args), kwargs, **options)
        if policy == "queue":
            until(lambda: lab.waiting(lab.t.queue, name) == copies, what=lab.logs)
        else:
            lab.logged(result, "received", count=copies + 1)
    return result


def runs(lab, name, count=1):
    """What the bodies saw, once that many have ended and a later call has come through."""
    lab.seen(name, "end", count)
    assert value(lab.t.retry.delay(name, "last")) == "last"
    return [line["seen"] for line in lab.history(name, "start") if line["label"] != "last"]


def waiter_of(lab, name):
    (waiter,) = waiting(lab.backend, f"res:{name}")
    return waiter


@both_policies
@pytest.mark.parametrize(("kind", "key"), [("topic", "media.video"), ("direct", "jobs.a")])
@on("redis", "amqp", "sqs")
def test_a_waiter_runs_once_and_sees_its_first_route(lab, name, policy, kind, key):
    wait_once(lab, policy, name, priority=6, **by(lab, kind, key))
    (seen,) = runs(lab, name)
    assert (seen["exchange"], seen["routing_key"]) == (f"{lab.queue}-{kind}", key)
    assert seen["priority"] == 6


@on("redis", "amqp")
def test_a_retry_after_a_wait_takes_the_first_route(lab, name):
    route = by(lab, "direct", "jobs.a")
    wait_once(lab, "queue", name, kwargs={"how": "retry_thrice"}, **route)
    seen = runs(lab, name, 4)
    assert {(s["exchange"], s["routing_key"]) for s in seen} == {(route["exchange"], "jobs.a")}


@both_policies
@pytest.mark.parametrize(
    ("lab", "kind"),
    [("amqp", "direct"), ("amqp", "fanout"), ("redis", "direct"), ("sqs", "direct")],
    indirect=["lab"],
)
def test_a_message_copied_to_two_queues_is_two_calls(lab, name, policy, kind):
    wait_once(lab, policy, name, copies=2, kwargs={"seconds": 0.2}, **by(lab, kind, "both"))
    assert len(runs(lab, name, 2)) == 2
    assert lab.most_at_once(name) == 1


@on("amqp")
def test_a_copy_that_meets_the_other_at_work_runs_after_it(lab, name):
    result = lab.t.queue.apply_async((name,), {"gate": name}, **by(lab, "direct", "both"))
    lab.logged(result, "received", count=3)
    lab.open(name)
    assert len(runs(lab, name, 2)) == 2


@on("amqp")
def test_a_waiter_from_a_headers_exchange_runs_once(lab, name):
    wait_once(lab, "queue", name, headers={"kind": "pdf"}, **by(lab, "headers"))
    assert len(runs(lab, name)) == 1


@on("redis", "amqp")
def test_a_queue_added_to_a_running_worker_gets_its_waiter_back(lab, name):
    route = {"exchange": name, "exchange_type": "topic"}
    assert lab.app.control.add_consumer(
        name, **route, routing_key="a.*", reply=True, limit=1, timeout=30
    )
    with Lock(f"res:{name}"):  # So this process wakes it, which knows nothing of that queue.
        result = lab.park(
            lab.t.queue,
            name,
            "added",
            **by(lab, "topic", "a.b")
            | route
            | {"declare": [Queue(name, Exchange(name, "topic"), "a.*")]},
        )
        assert StoredMessage.unpack(lab.message_of(waiter_of(lab, name))).queue == name
    assert value(result) == "added"


@on("redis", "amqp", "sqs")
def test_a_message_that_the_first_release_parked_finds_its_queue(lab, name):
    with Lock(f"res:{name}"):
        result = lab.park(lab.t.queue, name, "old", **by(lab, "topic", "media.video"))
        old = json.loads(lab.message_of(waiter := waiter_of(lab, name)))
        del old["queue"], old["dead_letters"]
        old["exchange"], old["routing_key"], _ = old["headers"]["dlock"].pop("route")
        lab.replace_message(waiter, json.dumps(old))
    assert value(result) == "old"


@on("sqs")
def test_an_sqs_delay_passes_once(lab, name):
    with Lock(f"res:{name}"):
        result = lab.park(lab.t.queue, name, "late", DelaySeconds=1)
        assert b"DelaySeconds" not in lab.message_of(waiter_of(lab, name))
    assert value(result) == "late"


@on("sqs")
def test_an_ordered_call_waits_for_its_sqs_delay(lab, name):
    sent = time.monotonic()
    assert value(lab.t.ordered.apply_async((name, "late"), DelaySeconds=3)) == "late"
    assert lab.seen(name)["at"] - sent > 2.9


@on("sqs")
def test_ordered_calls_with_one_deduplication_id_run_once_and_in_order(lab, name):
    for label in 0, 1, 0, 2, 1, 3:
        options = {"MessageGroupId": name, "MessageDeduplicationId": f"{name}{label}"}
        last = lab.t.ordered.apply_async((name, label), queue=f"{lab.queue}-line.fifo", **options)
    assert value(last) == 3
    assert lab.labels(name) == [0, 1, 2, 3]


@both_policies
@on("sqs")
def test_a_fifo_queue_does_not_take_a_waiter_for_a_duplicate(lab, name, policy):
    options = {"MessageGroupId": name, "MessageDeduplicationId": name}
    wait_once(lab, policy, name, **options, **by(lab, "direct", "line"))
    assert len(runs(lab, name)) == 1


@pytest.mark.parametrize(
    ("lab", "queue"), [("redis", "all"), ("redis", "fan"), ("amqp", "all")], indirect=["lab"]
)
def test_a_broadcast_is_reported_and_waits_in_its_worker(lab, name, queue):
    assert f"task retry_impatient: queue '{lab.queue}-all' is a broadcast queue" in lab.logs()
    assert "task queue: queue" not in lab.logs()
    fanout = lab.app.amqp.queues[f"{lab.queue}-{queue}"]
    route = {"queue": fanout, "declare": [fanout.exchange]}
    with Lock(f"res:{name}"):
        result = lab.t.queue.apply_async((name,), **route)
        lab.logged(result, "must wait, but queue")
        assert not lab.waiting(lab.t.queue, name)
    assert len(runs(lab, name)) == 1
    assert value(lab.t.skip.apply_async((name, "free"), **route)) == "free"


@contextmanager
def declared(lab, queue):
    with lab.app.connection_for_write() as connection:
        bound = queue(connection.default_channel)
        bound.declare()
        yield bound


@on("amqp")
def test_a_waiter_that_is_rejected_is_dead_lettered_under_its_first_key(lab, name):
    with declared(lab, Queue(name, Exchange(f"{lab.queue}-dead"), "mortal")) as dead:
        with Lock(f"res:{name}"):
            result = lab.park(lab.t.queue, name, **by(lab, "direct", "mortal"))
            mortal = f"{lab.queue}-mortal"
            assert lab.app.control.cancel_consumer(mortal, reply=True, limit=1, timeout=30)
        with declared(lab, lab.app.amqp.queues[mortal]) as queue:
            until(queue.get).reject()
        assert until(dead.get).headers["id"] == result.id


@pytest.mark.parametrize("fault", ["full", "deleted"])
@on("amqp")
def test_a_waiter_that_its_queue_refuses_holds_up_no_other(lab, name, fault):
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    queue, control = Queue(name, Exchange(name), name, queue_arguments=arguments), lab.app.control
    answered = {"reply": True, "limit": 1, "timeout": 30}
    assert control.add_consumer(name, options={"queue_arguments": arguments}, **answered)
    with Lock(f"res:{name}"), declared(lab, queue) as bound:
        refused = lab.park(lab.t.queue, name, "refused", queue=queue)
        behind = lab.park(lab.t.queue, name, "behind")
        assert control.cancel_consumer(name, **answered)
        if fault == "full":
            lab.t.plain.apply_async(queue=queue)
            until(lambda: bound.queue_declare(passive=True).message_count)
        else:
            bound.delete()
    assert value(behind) == "behind"
    assert refused.id in [waiter.task_id for waiter in stored(lab.backend)]
    assert lab.labels(name) == ["behind"]


@pytest.mark.skipif(celery.VERSION < (5, 5), reason="Celery has no quorum queues")
class TestQuorumQueues:
    @on("quorum")
    def test_a_waiter_that_came_by_native_delayed_delivery_runs_once(self, lab, name):
        wait_once(lab, "queue", name, countdown=1)
        (seen,) = runs(lab, name)
        assert seen["routing_key"].endswith(".1.work")

    @pytest.mark.parametrize("direct", [False, True], ids=["by the broker", "direct"])
    def test_a_delivery_limit_counts_across_waits(self, tmp_path, rabbitmq, name, direct):
        with ExitStack() as stack:
            lab = start(open_lab(stack, tmp_path, rabbitmq), "quorum", direct)
            dead = Queue(name, Exchange(f"{lab.queue}-dead"), "limited")
            dead = stack.enter_context(declared(lab, dead))
            tasks = {"queued": lab.t.queue_brief, "ordered": lab.t.ordered_late}
            for (key, task), label in product(tasks.items(), "ab"):
                arguments = {"how": "requeue", "seconds": 0.05}
                task.apply_async((key, label), arguments, queue=f"{lab.queue}-limited")
            for _ in range(4):
                letter = until(lambda: dead.get(no_ack=True), what=lab.logs)
                assert letter.headers["x-death"][0]["reason"] == "delivery_limit"
            until(lambda: not stored(lab.backend), what=lab.logs)
            assert sorted(lab.labels("queued")) == lab.labels("ordered") == list("aaaabbbb")

    @on("quorum")
    def test_waiters_pause_in_the_broker_and_leave_the_prefetch_to_others(self, lab, name):
        with (
            Lock(f"res:{name}"),
            declared(lab, Queue("celery_dlock_delayed_2500ms", no_declare=True)) as delayed,
        ):
            results = [lab.t.retry.delay(name, n) for n in range(24)]  # Three times the prefetch.
            lab.logged(results[-1], "received", count=7)
            until(lambda: delayed.queue_declare(passive=True).message_count > 8)
            assert value(lab.t.echo.delay("free")) == "free"
        assert [value(result) for result in results] == sorted(lab.labels(name))

    @on("quorum")
    def test_a_pause_ends_in_a_queue_that_does_not_know_its_ttl_yet(self, lab, name, monkeypatch):
        """As a queue does for an instant, while another process is creating it."""
        early = "celery_dlock_delayed_101ms"
        monkeypatch.setattr(routing, "_DELAYS_MS", (101,))
        monkeypatch.setattr(routing.internals, "declared_on", lambda _: {early})
        arguments = {"x-queue-type": "quorum", "x-dead-letter-exchange": ""}
        message = StoredMessage(b"[]", "application/json", "utf-8", {}, {}, "", "", name, name)
        with (
            declared(lab, Queue(early, Exchange(early, "fanout"), queue_arguments=arguments)),
            declared(lab, Queue(name)) as own,
        ):
            publisher.Publisher(lab.app).publish_later(message, 0.1)
            assert "expiration" not in until(own.get).properties


@pytest.mark.skipif(celery.VERSION < (5, 6), reason="Celery has no worker_eta_task_limit")
def test_waiters_over_the_eta_limit_leave_room_for_others(redis_lab, name):
    lab = redis_lab(worker_eta_task_limit=4, worker_prefetch_multiplier=1)
    lab.start(slots=2, environment=BY_BROKER)
    with Lock(f"res:{name}"):
        for n in range(12):
            header = {"v": 1, "id": f"{name}{n}", "delay": 60}
            lab.app.send_task("retry", (name, n), task_id=header["id"], headers={"dlock": header})
        assert value(lab.t.echo.delay("free")) == "free"
        assert f"[{name}0] retrying" not in lab.logs()  # No pause has had to end.


def test_waiters_are_woken_through_the_last_address_of_a_failover_list(rabbitmq, tmp_path, name):
    urls = [*(f"amqp://127.0.0.1:{free_port()}//" for _ in range(2)), rabbitmq.url]
    with ExitStack() as stack:
        lab = open_lab(stack, tmp_path, rabbitmq)
        lab.settings = lab.settings.replace(rabbitmq.url, ";".join(urls))
        lab.start(pool="threads", slots=2, environment=BY_BROKER)
        lab.hold(lab.t.queue, name)
        waiter = lab.park(lab.t.queue, name, "woken")
        assert waiter_of(lab, name).broker == urls[0].removesuffix("/")
        lab.open(name)
        assert value(waiter) == "woken"


def publish(lab, name, headers, body=None, **options):
    """A call as another client might send it."""
    with lab.app.producer_or_acquire() as producer:
        producer.publish(
            body or [[name, "odd"], {}, {}],
            routing_key=lab.queue,
            headers=headers if body else {"task": "queue", "id": name, **headers},
            **options,
        )
    return lab.app.AsyncResult(name)


ODD = {
    "binary": {"headers": {"a": b"\xff\x00", "b": Decimal("-1.5"), "c": datetime(2030, 1, 2)}},
    "compressed": {"headers": {}, "compression": "bzip2"},
    "pickled": {"headers": {}, "serializer": "pickle", "priority": None},
    "route": {"headers": {"dlock": {"v": 1, "route": [1, None]}}},
    "carbon copy": {"headers": {"CC": ["elsewhere"], "redelivered_by": "me"}},
}


@pytest.mark.parametrize("odd", ODD)
@on("redis", "amqp")
def test_an_unusual_message_waits_and_keeps_its_headers(lab, name, odd):
    with Lock(f"res:{name}"):
        result = publish(lab, name, **ODD[odd])
        until(lambda: lab.waiting(lab.t.queue, name), what=lab.logs)
    assert value(result) == "odd"
    assert set(ODD[odd]["headers"]) - {"CC"} <= set(lab.seen(name)["seen"]["headers"])


@on("amqp")
def test_a_call_that_has_to_wait_fails_if_a_header_can_not_be_stored(lab, name):
    with Lock(f"res:{name}"):
        state, error = outcome(publish(lab, name, {"a": {"__type__": "unknown", "__value__": 1}}))
    assert state == "FAILURE"
    assert "can't be stored" in str(error)


@pytest.mark.parametrize("hybrid", [False, True])
@on("redis", "amqp")
def test_a_body_of_protocol_1_waits_unchanged(lab, name, hybrid):
    call = {"task": "queue", "id": name}
    arguments = {"args": [name, "odd"]} if hybrid else {"kwargs": {"name": name, "label": "odd"}}
    with Lock(f"res:{name}"):
        result = publish(lab, name, call if hybrid else {}, call | arguments, serializer="pickle")
        until(lambda: lab.waiting(lab.t.queue, name), what=lab.logs)
    assert value(result) == "odd"


@pytest.mark.parametrize(
    "header",
    [
        {"id": ["a"]},
        {"id": None},
        {"timelimit": 5},
        {"timelimit": ["1", 2]},
        {"expires": ""},
        {"stamped_headers": 5},
    ],
    ids=str,
)
@on("amqp")
def test_a_malformed_header_of_celery_s_is_refused_and_the_worker_lives(lab, name, header):
    before = lab.logs().count("Received invalid task message")
    publish(lab, name, header)
    until(lambda: lab.logs().count("Received invalid task message") > before, what=lab.logs)
    assert outcome(lab.t.queue.delay(name, "next")) == ("SUCCESS", "next")
    assert lab.labels(name) == ["next"]


def unavailable(url, monkeypatch, after_one=None, **options):
    """A publisher must give up. One that does not is ended by the test's timeout."""
    monkeypatch.setattr(publisher, "TIMEOUT", 0.5)
    monkeypatch.setattr(routing, "TIMEOUT", 0.5)
    app = celery.Celery(broker=url, set_as_current=False)
    app.conf.update(broker_transport_options=options, broker_connection_timeout=None)
    sender = publisher.Publisher(app)
    message = StoredMessage(b"[]", "application/json", "utf-8", {"dlock": {}}, {}, "", "", "unread")
    if after_one:
        with app.connection_for_write() as connection:
            Queue("unread")(connection.default_channel).declare()
        sender.publish(message)
        after_one()
    with pytest.raises(BrokerUnavailable):
        sender.publish(message)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("connected", [False, True])
@on("redis", "amqp", "sqs")
def test_a_broker_that_never_answers_is_given_up(lab, monkeypatch, connected):
    url, options = lab.config["broker_url"], lab.app.conf.broker_transport_options
    port = urlsplit(url).port
    with Proxy(port) as proxy:
        silence = partial(setattr, proxy, "silent", True)
        if not connected:
            silence()
        url = url.replace(str(port), str(proxy.port))
        unavailable(url, monkeypatch, connected and silence, **options)


@pytest.mark.timeout(120)
def test_a_rabbitmq_that_blocks_publishers_is_given_up(rabbitmq, monkeypatch):
    alarm, settle = "{resource_limit, memory, node()}", "rabbit_alarm:get_alarms()."
    rabbitmq.control("eval", f"rabbit_alarm:set_alarm({{{alarm}, []}}), {settle}")
    try:
        unavailable(rabbitmq.url, monkeypatch)
    finally:
        rabbitmq.control("eval", f"rabbit_alarm:clear_alarm({alarm}), {settle}")


def test_a_user_who_may_not_write_to_the_default_exchange_waits_too(rabbitmq, tmp_path, name):
    rules = {"configure": ".*", "read": ".*", "write": "^(?!amq.default)"}
    definitions = {
        "vhosts": [{"name": name}],
        "permissions": [{"user": "guest", "vhost": name, **rules}],
    }
    (tmp_path / "definitions.json").write_text(json.dumps(definitions))
    rabbitmq.control("import_definitions", tmp_path / "definitions.json")
    limited = SimpleNamespace(url=rabbitmq.url.removesuffix("/") + name)
    with ExitStack() as stack:
        lab = open_lab(stack, tmp_path, limited, task_default_exchange_type="topic")
        lab.start(pool="threads", slots=1, environment=BY_BROKER)
        wait_once(lab, "queue", name)
        assert len(runs(lab, name)) == 1
