"""Notes the way of each message, through the broker and through the line. It changes nothing.

That is the evidence on which a lost or repeated message is put down to a fault.
"""

import secrets
import time
from contextlib import contextmanager
from unittest.mock import patch

import amqp
from celery import signals
from kombu.transport import redis

from celery_dlock._celery.worker.direct.message import DirectMessage
from celery_dlock._waitlist.dispatch import Dispatcher
from celery_dlock._waitlist.line import Line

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
    for tap in _tap_redis, _tap_rabbitmq, _tap_direct_starts, _tap_the_line, _tap_the_pool:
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
    """A call is surely in line from a "park" to the next "wake"."""

    @around(Line, "park")
    def park(original, line, info, *rest, **options):
        began = time.monotonic()
        if parked := original(line, info, *rest, **options):
            notes.write("park", id=info.task_id, began=began)
        return parked

    @around(Dispatcher, "send")
    def wake(original, dispatcher, name, waiter, *rest):
        notes.write("wake", id=waiter.info.task_id)
        return original(dispatcher, name, waiter, *rest)


def _tap_the_pool(notes):
    @signals.task_prerun.connect(weak=False)
    def begin(task, **_):
        notes.write("begin", delivery=delivery_of(task.request))

    @signals.task_postrun.connect(weak=False)  # After the library's, which leaves the marker.
    def done(task, **_):
        notes.write("done", delivery=delivery_of(task.request))
