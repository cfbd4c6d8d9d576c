"""Puts a stored message on its queue, by what each kind of broker offers."""

from typing import Any

from amqp.exceptions import AccessRefused, ChannelError, NotFound
from celery import Celery
from kombu import Connection, Exchange, Queue, compression
from kombu.transport import virtual

from celery_dlock._celery import internals
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.broker.source import exchanges_of

#: Seconds that a broker has for each answer.
TIMEOUT = 5.0
#: RabbitMQ expires only the message at the head of a queue, so each delay has its own queue.
_DELAYS_MS = (100, 500, 2500)


def publish(app: Celery, connection: Connection, message: StoredMessage) -> None:
    channel = connection.default_channel
    if isinstance(channel, virtual.Channel):
        if message.exchange:
            _bind_in_client(app, channel, message)
        _send(channel, message, message.exchange, message.routing_key)
        return
    try:
        _send(
            channel, _for_dead_letters(connection, message), message.exchange, message.routing_key
        )
    except AccessRefused:
        # A user who may not write to the default exchange has only the way that the call came by.
        exchange, routing_key, _ = message.route
        if exchange == message.exchange or not _leads_to_one_queue(app, message):
            raise
        with connection.channel() as other:
            _send(other, message, exchange, routing_key)


def publish_later(connection: Connection, message: StoredMessage, seconds: float) -> None:
    """RabbitMQ keeps it for about that long, and then dead-letters it to its queue.

    Celery's own delay queues lead to the first exchange, which may copy the message.
    """
    delay = max((ms for ms in _DELAYS_MS if ms <= seconds * 1000), default=_DELAYS_MS[0])
    name = f"celery_dlock_delayed_{delay}ms"
    arguments = {
        "x-queue-type": "quorum",
        "x-message-ttl": delay,
        "x-dead-letter-exchange": "",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",  # At-least-once requires it.
    }
    channel = connection.default_channel
    if name not in (declared := internals.declared_on(connection)):
        Queue(name, Exchange(name, "fanout"), queue_arguments=arguments).declare(channel=channel)
        declared.add(name)
    # A queue that another process is creating takes messages before it knows its TTL. One with no
    # TTL of its own would stay at the head for good, and hold up all later ones.
    message = message._replace(properties={**message.properties, "expiration": str(delay)})
    _send(channel, _for_dead_letters(connection, message), name, message.queue)


def _send(channel: Any, message: StoredMessage, exchange: str, routing_key: str) -> None:
    # Not through a `Producer`, which takes a property such as "retry" for one of its arguments.
    body, properties = message.body, dict(message.properties)
    if method := message.headers.get("compression"):
        body, _ = compression.compress(body, method)
    content = (message.content_type, message.content_encoding, dict(message.headers))
    message = channel.prepare_message(body, properties.pop("priority", 0), *content, properties)
    channel.basic_publish(
        message, exchange=exchange, routing_key=routing_key, mandatory=True, timeout=TIMEOUT
    )


def _queues_on(app: Celery, exchange: str) -> list[Queue]:
    queues = list(app.amqp.queues.values())
    return [queue for queue in queues if any(e.name == exchange for e in exchanges_of(queue))]


def _bind_in_client(app: Celery, channel: Any, message: StoredMessage) -> None:
    """For a message with no queue. kombu drops one for which it knows no binding, in silence."""
    for queue in _queues_on(app, message.exchange):
        queue(channel).declare()
    if message.exchange_type:
        channel.exchange_declare(message.exchange, message.exchange_type)
    if not internals.bound_queues(channel, message.exchange, message.routing_key):
        raise ValueError(f"exchange {message.exchange!r} has no queue for {message.routing_key!r}")


def _leads_to_one_queue(app: Celery, message: StoredMessage) -> bool:
    """Whether the app's settings show no other queue that the first route would reach."""
    exchange, routing_key, own = message.route
    for queue in _queues_on(app, exchange):
        kind = next(e.type for e in exchanges_of(queue) if e.name == exchange)
        keys = [queue.routing_key, *(binding.routing_key for binding in queue.bindings)]
        literal = kind == "direct" or (kind == "topic" and not {"*", "#"} & set("".join(keys)))
        if queue.name != own and (routing_key in keys or not literal):
            return False
    return True


def _for_dead_letters(connection: Connection, message: StoredMessage) -> StoredMessage:
    """RabbitMQ dead-letters a message under all of its routing keys, so add the first one.

    The default exchange would also give the message to a queue of that name, if there is one.
    """
    key = message.route.routing_key
    if not message.dead_letters or key in ("", message.queue):
        return message
    with connection.channel() as channel:
        try:
            Queue(key).queue_declare(passive=True, channel=channel)
        except ChannelError as error:
            if isinstance(error, NotFound):
                return message._replace(headers={**message.headers, "BCC": [key]})
    return message
