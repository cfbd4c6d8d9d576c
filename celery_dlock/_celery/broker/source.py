"""Notes on each message which queue it came from, so that it can go back to that one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from celery import Celery
from kombu import Consumer, Exchange, Message, Queue
from kombu.common import Broadcast

from celery_dlock._celery import internals
from celery_dlock._celery.types import ConnectedConsumer
from celery_dlock._core.header import HEADER

#: The item of a message's ``delivery_info`` that holds its `Source`, as a plain tuple.
SOURCE = "dlock_source"
#: Fields of our header, for one trip: what happened to a message that no broker held at the time.
REDELIVERED, REJECTED = "redelivered", "rejected"
#: Our header's field for how often the broker had got the call back before it waited.
RETURNS = "returns"
_MOST_RETURNS = 1000
_SQS_COUNT = "ApproximateReceiveCount"
#: These do more with a rejected message than drop it: a dead-letter exchange, or a backoff.
ACT_ON_REJECTIONS = ("amqp", "sqs")
#: These give a fanout exchange's messages to whoever listens, and keep them in no queue.
_PUB_SUB = ("redis", "mongodb")


class Source(NamedTuple):
    queue: str = ""
    #: The queue is this worker's alone and ends with it, so a message can't be sent back.
    broadcast: bool = False
    #: The queue passes a rejected message to a dead-letter exchange, under its own routing key.
    dead_letters: bool = False
    #: The worker's prefetch count can't grow, as with quorum queues.
    fixed_prefetch: bool = False
    #: The worker holds as many messages with an ETA as it may.
    at_eta_limit: bool = False
    #: It counts how often a message comes back to it, as a quorum queue and SQS do.
    counts_returns: bool = False
    #: That count, for this message.
    returns: int = 0


def exchanges_of(queue: Queue) -> list[Exchange]:
    candidates = (queue.exchange, *(binding.exchange for binding in queue.bindings))
    return [exchange for exchange in candidates if exchange and exchange.name]


def broadcast_problem(queue: str) -> str:
    return (
        f"queue {queue!r} is a broadcast queue, to which a waiting call can't return. Such a call "
        "keeps its worker slot, and is lost if the worker stops. Route the task to an ordinary "
        'queue, or use on_conflict="skip" or "raise"'
    )


def watch(
    consumer: ConnectedConsumer,
    on_broadcast: Callable[[Celery, Queue], None],
    on_returned: Callable[[dict[str, Any]], None],
) -> None:
    """Call it before the consumer starts to consume."""
    watcher_for = partial(_watcher, consumer, on_broadcast, on_returned)
    internals.watch_deliveries(consumer.task_consumer.channel, watcher_for)


def _watcher(
    consumer: ConnectedConsumer,
    on_broadcast: Callable[[Celery, Queue], None],
    on_returned: Callable[[dict[str, Any]], None],
    name: str,
) -> Callable[[Message], bool]:
    reader = consumer.task_consumer
    channel: Any = reader.channel
    source = describe(consumer.app, reader, name, consumer.connection.transport.driver_type)
    if source.broadcast:
        on_broadcast(consumer.app, _queue(reader, name))
    usual = tuple(source)

    def note(message: Message) -> bool:
        if _awaits_rejection(message):
            channel.basic_reject(message.delivery_tag, requeue=False)
            return True
        returns = _returns_of(message) if source.counts_returns else 0
        if source.counts_returns and _count_is_behind(message, returns):
            internals.return_at_once(channel, name, message)
            if returns <= 1:
                on_returned(message.headers)
            return True
        full = internals.is_at_eta_limit(consumer)
        its_own = (full or returns) and tuple(source._replace(at_eta_limit=full, returns=returns))
        message.delivery_info[SOURCE] = its_own or usual
        return False

    return note


def earlier_returns(headers: Mapping[str, Any]) -> int:
    match headers.get(HEADER):
        case {"returns": int(count)}:
            return min(max(count, 0), _MOST_RETURNS)
    return 0


def _returns_of(message: Message) -> int:
    if sqs := message.delivery_info.get("sqs_message"):
        return int(sqs.get("Attributes", {}).get(_SQS_COUNT, 1)) - 1
    # On a first delivery, the header is one that Celery has copied into a retry.
    count = (message.headers or {}).get("x-delivery-count")
    return count if isinstance(count, int) and message.delivery_info.get("redelivered") else 0


def _count_is_behind(message: Message, returns: int) -> bool:
    """A call that waits becomes a new message, for which the queue counts from 0.

    When that is requeued, the worker returns it until the count is the call's. So the broker
    applies its own ``x-delivery-limit`` or ``maxReceiveCount``, which a worker may not know.
    """
    if not isinstance(header := (message.headers or {}).get(HEADER), dict):
        return False
    if returns or message.delivery_info.get("redelivered"):
        return 0 < returns <= earlier_returns(message.headers)
    sqs = message.delivery_info.get("sqs_message")  # Before 5.5, kombu asks SQS for no count.
    return bool(header.get(REDELIVERED)) and (not sqs or _SQS_COUNT in sqs.get("Attributes", ()))


def _awaits_rejection(message: Message) -> bool:
    """Not if the broker has brought it back after that rejection."""
    header = message.headers.get(HEADER) if isinstance(message.headers, dict) else None
    if not (isinstance(header, dict) and header.get(REJECTED)) or "x-death" in message.headers:
        return False
    sqs = message.delivery_info.get("sqs_message")
    return not sqs or str(sqs.get("Attributes", {}).get(_SQS_COUNT)) == "1"


def end_trip(headers: dict[str, Any]) -> bool:
    """Remove the fields that were for one trip. Returns whether it counts as a redelivery."""
    header = headers.get(HEADER)
    if not (isinstance(header, dict) and (REDELIVERED in header or REJECTED in header)):
        return False
    headers[HEADER] = {k: v for k, v in header.items() if k not in (REDELIVERED, REJECTED)}
    return bool(header.get(REDELIVERED))


def _queue(reader: Consumer, name: str) -> Queue:
    return next((queue for queue in reader.queues if queue.name == name), None) or Queue(name)


def describe(app: Celery, reader: Consumer, name: str, driver: str) -> Source:
    queue = _queue(reader, name)
    fanout = any(exchange.type == "fanout" for exchange in exchanges_of(queue))
    broadcast = isinstance(queue, Broadcast) or (fanout and driver in _PUB_SUB)
    if driver != "amqp":
        return Source(queue.name, broadcast, counts_returns=driver == "sqs")
    arguments = queue.queue_arguments or {}
    kinds = {(q.queue_arguments or {}).get("x-queue-type") for q in app.amqp.queues.values()}
    return Source(
        queue.name,
        broadcast,
        dead_letters="x-dead-letter-exchange" in arguments
        and "x-dead-letter-routing-key" not in arguments,
        fixed_prefetch="quorum" in kinds,  # One is enough for Celery to fix it for all.
        counts_returns=arguments.get("x-queue-type") == "quorum",
    )
