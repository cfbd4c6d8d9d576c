"""``dedupe_on_send``."""

import json
import multiprocessing
import os
import signal
from datetime import datetime, timedelta, timezone

import pytest
from celery import group
from celery.app.task import Context
from celery.signals import before_task_publish
from kombu import Connection, Producer
from kombu.exceptions import OperationalError

from celery_dlock import DuplicateTask
from celery_dlock.backends import Claim, Name
from tests.support.lab import outcome, stores_revocations, value
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.server
fork = multiprocessing.get_context("fork")


def reservation(lab, task, name):
    return lab.backend.inspect(Name(task.keys_for(name)[0], "reservation"))


def test_twenty_calls_put_one_message_on_the_broker_and_all_get_its_result(new_lab, name):
    lab = new_lab()
    results = [lab.t.deduped.delay(name, n) for n in range(20)]
    message = until(lab.take_message)
    assert lab.take_message() is None
    lab.deliver(message)
    lab.start(slots=1)
    assert [value(result) for result in results] == [0] * 20
    assert list(lab.backend.scan()) == []


def test_processes_that_send_at_once_send_one_message(new_lab, name):
    lab = new_lab()
    barrier, ids = fork.Barrier(8), fork.SimpleQueue()

    def send():
        barrier.wait()
        ids.put(lab.t.deduped.delay(name).id)

    senders = [fork.Process(target=send) for _ in range(8)]
    for sender in senders:
        sender.start()
    for sender in senders:
        sender.join()
    assert {ids.get() for _ in senders} == {until(lab.take_message).headers["id"]}
    assert lab.take_message() is None


@pytest.mark.parametrize("task", ["deduped", "deduped_queue", "deduped_raise"])
def test_a_call_right_after_get_is_no_duplicate(lab, name, task):
    for n in range(20):
        assert getattr(lab.t, task).delay(name, n).get(timeout=60) == n


def test_under_skip_and_raise_a_call_is_pending_while_it_runs(lab, name):
    skipper, raiser = lab.hold(lab.t.deduped, name), lab.hold(lab.t.deduped_raise, name)
    assert lab.t.deduped.delay(name).id == skipper.id
    with pytest.raises(DuplicateTask) as raised:
        lab.t.deduped_raise.delay(name)
    assert raised.value.holder.task_id == raiser.id


def test_under_queue_an_update_during_the_run_gets_a_run_of_its_own(lab, name):
    lab.hold(lab.t.deduped_queue, name)
    first = lab.park(lab.t.deduped_queue, name, "update")
    assert lab.t.deduped_queue.delay(name, "again").id == first.id
    lab.open(name)
    assert value(first) == "update"
    assert lab.labels(name) == ["holder", "update"]


def test_calls_that_something_awaits_are_always_sent(lab, name):
    task = lab.t.deduped
    pending = task.apply_async((name, "later"), countdown=600)
    sent = [
        lambda: task.apply_async((name, 0), task_id=name),
        lambda: task.apply_async((name, 1), link=lab.t.echo.s()),
        lambda: task.apply_async((name, 2), on_conflict="retry", countdown=0),
        lambda: group(task.s(name, 3))().results[0],
    ]
    assert [value(send()) for send in sent] == [0, 1, 2, 3]
    assert [tenure.owner for tenure in reservation(lab, task, name)] == [pending.id]


def test_a_call_due_earlier_than_the_pending_one_is_sent(lab, name):
    task, now = lab.t.deduped, datetime.now(timezone.utc)
    late = task.apply_async((name,), countdown=900)
    assert 4400 < reservation(lab, task, name)[0].remaining < 4501
    assert task.apply_async((name,), eta=now + timedelta(seconds=1000)).id == late.id
    sooner = task.apply_async((name,), eta=now + timedelta(seconds=500))
    assert sooner.id != late.id
    assert task.apply_async((name,), countdown=700).id == sooner.id
    assert value(task.delay(name, "now")) == "now"


def test_a_reservation_ends_with_its_message_s_expiry(lab, name):
    lost = lab.t.deduped.apply_async((name,), expires=1, queue=f"{lab.queue}.unread")
    until(lambda: not reservation(lab, lab.t.deduped, name))
    assert lab.t.deduped.delay(name).id != lost.id


@stores_revocations
def test_a_revoked_call_is_not_pending(lab, name):
    task = lab.t.deduped
    queued = task.apply_async((name,), queue=f"{lab.queue}.unread")
    queued.revoke()
    assert outcome(queued)[0] == "REVOKED"
    assert value(task.delay(name, "sent")) == "sent"


def test_a_worker_ends_the_reservation_of_a_revoked_call(lab, name):
    lab.t.deduped.apply_async((name,), countdown=2).revoke()
    until(lambda: not reservation(lab, lab.t.deduped, name))
    assert lab.history(name) == []


def test_a_failed_publish_leaves_no_reservation(lab, name):
    nowhere = Connection(f"redis://127.0.0.1:{free_port()}", transport_options={"max_retries": 0})
    with pytest.raises(OperationalError):
        lab.t.deduped.apply_async((name,), producer=Producer(nowhere), retry=False)
    with pytest.raises(TypeError):
        lab.t.deduped.delay(name, no_such_argument=1)
    assert reservation(lab, lab.t.deduped, name) == []


def test_a_sender_that_dies_before_publishing_swallows_no_call(lab, name):
    def die():
        before_task_publish.connect(lambda **_: os.kill(os.getpid(), signal.SIGKILL), weak=False)
        lab.t.deduped_brief.delay(name)

    sender = fork.Process(target=die)
    sender.start()
    sender.join()
    assert sender.exitcode == -signal.SIGKILL
    assert all(left.remaining <= 2 for left in reservation(lab, lab.t.deduped_brief, name))
    assert value(lab.t.deduped_brief.delay(name, "sent")) == "sent"


def test_a_call_due_long_after_the_pending_one_is_sent(lab, name):
    task = lab.t.deduped
    near = task.apply_async((name,), queue=f"{lab.queue}.unread")
    assert task.apply_async((name,), countdown=3500).id == near.id
    assert task.apply_async((name,), countdown=86400, queue=f"{lab.queue}.unread").id != near.id
    assert task.delay(name).id == near.id


def test_a_call_due_long_after_a_running_one_is_sent(lab, name):
    task = lab.t.deduped
    running = lab.hold(task, name)
    far = task.apply_async((name,), countdown=86400, queue=f"{lab.queue}.unread")
    assert far.id != running.id
    assert task.delay(name).id == running.id
    assert task.apply_async((name,), countdown=86401).id == far.id


def test_a_parked_call_is_reserved_until_it_next_visits_a_worker(lab, name):
    task = lab.t.deduped_queue
    lab.hold(task, name)
    lab.park(task, name, "parked")
    assert reservation(lab, task, name)[0].remaining > 3500 + task.reservation_ttl


def test_a_waiting_call_whose_reservation_lapsed_reserves_anew(lab, name):
    task = lab.t.deduped_queue
    lab.hold(task, name)
    waiting, deliver = lab.capture(task, name, "waiting")
    lab.backend.release(Name(task.keys_for(name)[0], "reservation"), waiting.id)
    deliver()
    until(lambda: lab.waiting(task, name))
    assert task.delay(name).id == waiting.id
    lab.open(name)
    assert value(waiting) == "waiting"
    assert reservation(lab, task, name) == []


def test_under_skip_a_call_is_pending_between_its_retries(lab, name):
    task = lab.t.deduped
    request = Context(id=name, args=(name,), kwargs={})
    retry = task.signature_from_request(request, queue=f"{lab.queue}.unread", retries=1)
    retry.apply_async(countdown=600)
    assert task.delay(name).id == name


def test_retries_leave_no_reservation(lab, name):
    task = lab.t.deduped
    task.delay(name, how="retry_thrice")
    lab.seen(name, "end", count=4)
    assert reservation(lab, task, name) == []


@pytest.mark.parametrize(
    "info", ["{", "[]", "7", {"id": ["x"]}, {"id": "x", "due": "soon"}, {"id": "x", "due": None}]
)
def test_a_damaged_reservation_is_replaced(lab, name, info):
    task = lab.t.deduped
    text = info if isinstance(info, str) else json.dumps({"task": task.name, **info})
    damaged = Name(task.keys_for(name)[0], "reservation")
    lab.backend.acquire(damaged, Claim("x", 600, text))
    lab.backend.renew([(damaged, "x", 600)], 2)
    assert value(task.delay(name, "sent")) == "sent"
