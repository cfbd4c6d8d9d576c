"""Notes the way of each message, through the broker and through the line. It changes nothing.

That is the evidence on which a lost or repeated message is put down to a fault. The checker
knows these notes, and nothing of the requests behind them.
"""

import secrets
import time
from contextlib import contextmanager
from unittest.mock import patch

import amqp
from celery import current_task, signals
from kombu.transport import redis

from celery_dlock._admission.gate import Gate
from celery_dlock._admission.lines import Lines
from celery_dlock._admission.sequential import SequentialGate
from celery_dlock._admission.terms import Granted
from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.worker.direct.message import DirectMessage

_DELIVERY = "fault_run_delivery"


def around(owner, method):
    """Replace a method for good with a function that is given the original first."""

    def replace(wrapper):
        original = getattr(owner, method)
        patch.object(owner, method, lambda *a, **k: wrapper(original, *a, **k)).start()

    return replace


def delivery_of(request):
    return request.properties[_DELIVERY]


class _Notes:
    """A message's ``tag`` is new each time that it is published, and the same in a redelivery."""

    def __init__(self, journal):
        self.write = journal.write

    def message(self, event, headers, tag, **facts):
        if "task" in headers:
            self.write(event, id=headers["id"], attempt=headers["retries"], tag=tag, **facts)

    @contextmanager
    def putting(self, headers, tag):
        try:
            yield
        except Exception:
            self.message("put_failed", headers, tag)
            raise
        self.message("put", headers, tag, misses=headers.get("dlock", {}).get("misses", 0))

    def fetch(self, headers, tag, properties, **facts):
        properties[_DELIVERY] = delivery = secrets.token_hex(6)
        ours = headers.get("dlock", {})
        facts |= {"copied": bool(ours.get("copied")), "misses": ours.get("misses", 0)}
        self.message("fetch", headers, tag, delivery=delivery, **facts)


def install(journal):
    brokers = _tap_redis, _tap_rabbitmq, _tap_direct_starts
    for tap in *brokers, _tap_the_line, _tap_the_keys, _tap_the_pool:
        tap(_Notes(journal))


def _tap_redis(notes):
    @around(redis.Channel, "_put")
    def put(original, channel, queue, message, **options):
        with notes.putting(message["headers"], message["properties"]["delivery_tag"]):
            original(channel, queue, message, **options)

    @around(redis.Channel, "_do_restore_message")
    def restore(original, channel, message, *rest):
        notes.message("restore", message["headers"], message["properties"]["delivery_tag"])
        original(channel, message, *rest)

    @around(redis.QoS, "append")
    def fetch(original, qos, message, tag):
        original(qos, message, tag)
        notes.fetch(message.headers, tag, message.properties)

    @around(redis.QoS, "ack")
    def ack(original, qos, tag):
        original(qos, tag)
        notes.write("ack", tag=tag)


def _tap_rabbitmq(notes):
    """Its own delivery tags count within a channel, so the tag travels as the message's id."""
    unacknowledged = {}

    @around(amqp.Channel, "basic_publish_confirm")
    def put(original, channel, message, *rest, **options):
        tag = message.properties["message_id"] = secrets.token_hex(6)
        with notes.putting(message.headers or {}, tag):
            return original(channel, message, *rest, **options)

    @around(amqp.Channel, "_on_basic_deliver")
    def fetch(original, channel, consumer, number, *rest):
        message = rest[-1]
        tag = unacknowledged[channel, number] = message.properties.get("message_id")
        notes.fetch(message.headers or {}, tag, message.properties)
        original(channel, consumer, number, *rest)

    @around(amqp.Channel, "basic_ack")
    def ack(original, channel, number, *rest, **options):
        original(channel, number, *rest, **options)
        notes.write("ack", tag=unacknowledged.pop((channel, number), None))


def _tap_direct_starts(notes):
    @around(DirectMessage, "belongs_to")
    def fetch(original, message, request):
        notes.fetch(message.headers, message.delivery_tag, message.properties, direct=True)
        original(message, request)

    @around(DirectMessage, "ack")
    def ack(original, message, *rest, **options):
        original(message, *rest, **options)
        notes.write("ack", tag=message.delivery_tag)


def _tap_the_line(notes):
    """A call is surely in line from a "park" to the next "wake" that is not called off."""

    @around(Gate, "park")
    def park(original, gate, request, *rest, **options):
        began, id = time.monotonic(), request.waiter.task_id
        if id:
            notes.write("parking", id=id, entry=request.waiter.id)
        is_parked = original(gate, request, *rest, **options)
        if is_parked and id and not request.place.waiter.turn:
            notes.write("park", id=id, began=began)
        return is_parked

    @around(Lines, "carry_out")
    def wake(original, lines, plan, before=(), reads=()):
        """Noted first, since the store may act on a request whose sender then dies."""
        wakes = {i: secrets.token_hex(6) for i, move in enumerate(plan.moves) if move.sends}
        for i, wake in wakes.items():
            notes.write("wake", id=plan.moves[i].after.task_id, wake=wake)
        stamps, view = original(lines, plan, before, reads)
        for i, wake in wakes.items():
            if not stamps[len(before) + i]:
                notes.write("wake_called_off", id=plan.moves[i].after.task_id, wake=wake)
        return stamps, view

    @around(Gate, "begin")
    def report_start(original, gate, beginnings):
        waiters = [x.place.waiter for x in beginnings if x.place.waiter]
        original(gate, beginnings)
        for waiter in (x for x in waiters if x.task_id):  # An entry's id starts with its retries.
            notes.write("start_reported", id=waiter.task_id, attempt=int(waiter.id[:4], 16))


def _tap_the_keys(notes):
    """A delivery may have its keys from an "ask" on, unless the store says that they are busy."""

    def ask(original, gate, request):
        if not current_task:
            return original(gate, request)
        delivery = delivery_of(current_task.request)
        notes.write("ask", delivery=delivery)
        answer = original(gate, request)
        if not isinstance(answer, Granted) and answer.is_undone:
            notes.write("busy", delivery=delivery)
        return answer

    for gate in Gate, SequentialGate:
        around(gate, "acquire")(ask)


def _tap_the_pool(notes):
    def note(event, request):
        if RECEIVED in request.properties:  # Celery signals for a collected call too.
            notes.write(event, delivery=delivery_of(request))

    @signals.task_prerun.connect(weak=False)
    def begin(task, **_):
        note("begin", task.request)

    @signals.task_postrun.connect(weak=False)  # After the library's, which leaves the marker.
    def done(task, **_):
        note("done", task.request)
