"""Every use of a part of Celery or kombu that they don't document."""

from collections.abc import Callable
from typing import Any

from celery._state import _get_active_apps


def active_apps() -> list[Any]:
    return list(_get_active_apps())


def watch_deliveries(channel: Any, watcher_for: Callable[[str], Callable[[Any], None]]) -> None:
    """Show each message to its queue's watcher first. A message doesn't name its queue."""
    consume = channel.basic_consume

    def basic_consume(queue: str, *args: Any, callback: Callable[[Any], Any], **rest: Any) -> Any:
        watch = watcher_for(queue)

        def receive(message: Any) -> Any:
            watch(message)
            return callback(message)

        return consume(queue, *args, callback=receive, **rest)

    channel.basic_consume = basic_consume


def is_at_eta_limit(consumer: Any) -> bool:
    """Whether `worker_eta_task_limit` (Celery 5.6) keeps the prefetch count from growing."""
    limit = getattr(consumer.qos, "max_prefetch", None)
    return limit is not None and bool(consumer.qos.value >= limit)


def configured_route(task: Any) -> dict[str, Any]:
    """What `task_routes` says. `Router.route` would also add a missing queue to the worker's."""
    return dict(task.app.amqp.router.lookup_route(task.name, (), {}, {}, task) or {})


def bound_queues(channel: Any, exchange: str, routing_key: str) -> list[str]:
    """Where a transport that routes in the client, such as Redis or SQS, would put a message."""
    return list(channel._lookup(exchange, routing_key))


def limit_amqp_waits(connection: Any, seconds: float) -> None:
    """py-amqp takes no timeout for opening a channel, for a declaration or for `confirm_select`."""
    if sock := getattr(connection.connection, "sock", None):
        sock.settimeout(seconds)


def sqs_error_code(error: Exception) -> str:
    """Neither botocore's errors nor kombu's can be imported where boto3 is not installed."""
    response = getattr(error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return str(code or type(error).__name__)
