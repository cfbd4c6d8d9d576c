"""Notes on each message which queue it came from, so that it can go back to that one."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from celery import bootsteps, signals
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_dlock._celery import internals
from celery_dlock._core.events import logger

#: The item of a message's ``delivery_info`` that holds its `Source`, as a plain tuple.
SOURCE = "dlock_source"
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


def exchanges_of(queue: Queue) -> list[Exchange]:
    candidates = (queue.exchange, *(binding.exchange for binding in queue.bindings))
    return [exchange for exchange in candidates if exchange and exchange.name]


def broadcast_problem(queue: str) -> str:
    return (
        f"queue {queue!r} is a broadcast queue, to which a waiting call can't return. Such a call "
        "keeps its worker slot, and is lost if the worker stops. Route the task to an ordinary "
        'queue, or use on_conflict="skip" or "raise"'
    )


class SourceStep(bootsteps.StartStopStep):
    name = "celery_dlock.source"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, consumer: Any) -> None:
        channel = consumer.task_consumer.channel
        internals.watch_deliveries(channel, partial(_watcher, consumer))


@signals.worker_init.connect
def _add_step(sender: Any, **_: Any) -> None:
    sender.app.steps["consumer"].add(SourceStep)


def _watcher(consumer: Any, name: str) -> Callable[[Any], None]:
    queue = next((q for q in consumer.task_consumer.queues if q.name == name), Queue(name))
    source = _describe(consumer.app, queue, consumer.connection.transport.driver_type)
    if source.broadcast:
        _report_waiting_tasks(consumer.app, queue)
    usual, at_limit = tuple(source), tuple(source._replace(at_eta_limit=True))

    def note(message: Any) -> None:
        full = internals.is_at_eta_limit(consumer)
        message.delivery_info[SOURCE] = at_limit if full else usual

    return note


def _describe(app: Any, queue: Queue, driver: str) -> Source:
    fanout = any(exchange.type == "fanout" for exchange in exchanges_of(queue))
    broadcast = isinstance(queue, Broadcast) or (fanout and driver in _PUB_SUB)
    if driver != "amqp":
        return Source(queue.name, broadcast)
    arguments = queue.queue_arguments or {}
    kinds = {(q.queue_arguments or {}).get("x-queue-type") for q in app.amqp.queues.values()}
    return Source(
        queue.name,
        broadcast,
        dead_letters="x-dead-letter-exchange" in arguments
        and "x-dead-letter-routing-key" not in arguments,
        fixed_prefetch="quorum" in kinds,  # One is enough for Celery to fix it for all.
    )


def _report_waiting_tasks(app: Any, queue: Queue) -> None:
    for task in list(app.tasks.values()):
        waits = hasattr(type(task), "_dlock_options") and task._dlock_options.waits
        if waits and _is_routed_to(task, queue):
            logger.error("task %s: %s", task.name, broadcast_problem(queue.alias or queue.name))


def _is_routed_to(task: Any, queue: Queue) -> bool:
    route = {}
    with suppress(Exception):  # A router function may need a call's arguments.
        route = internals.configured_route(task)
    target = (
        getattr(task, "queue", None)
        or getattr(task, "exchange", None)
        or route.get("queue")
        or route.get("exchange")
        or task.app.conf.task_default_queue
    )
    names = (queue.name, queue.alias, *(exchange.name for exchange in exchanges_of(queue)))
    return getattr(target, "name", target) in names
