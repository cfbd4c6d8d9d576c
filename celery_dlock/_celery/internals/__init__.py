"""Every use of a part of Celery or kombu that they don't document.

``tests/unit/test_internals.py`` says what each function relies on.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Celery, Task, _state
from celery.app.task import Context
from celery.utils.dispatch import Signal
from celery.worker import state
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu import Connection, Message, Queue

from celery_dlock._core.events import logger

_in_soft_shutdown = threading.Event()


def active_apps() -> list[Celery]:
    return list(_state._get_active_apps())


def app_of_this_thread() -> Celery | None:
    """Celery's ``current_app`` would make one up if there is none."""
    return _state._tls.current_app


def default_app() -> Celery | None:
    """The app on which ``set_default`` was called, as a worker does."""
    app = _state.default_app
    return app if app and app.main != "default" else None


def is_loaded(app: Celery) -> bool:
    """Whether the app has read its settings. Reading one now could run the user's code too soon."""
    return app.configured


def has_settings(app: Celery) -> bool:
    """Whether the program has configured it. Settings from the environment don't count."""
    if not is_loaded(app):
        app.conf.get("broker_url")  # Until a setting is read, `changes` holds the defaults too.
    return bool(any(app.conf.changes.values()) or app._config_source)


def running_request() -> Context | None:
    """The request of the innermost task that a worker or ``apply()`` runs in this thread."""
    for task in reversed(_state._task_stack.stack):
        for request in reversed(task.request_stack.stack):
            if not request.called_directly:
                return request
    return None


def ignores_result(task: Task, request: Context) -> bool:
    """Before Celery 5.6 the class `Context` has a default that hides the task's own setting."""
    of_call = vars(request).get("ignore_result")
    return bool(task.ignore_result if of_call is None else of_call)


def stored_result(backend: Any, task_id: str) -> dict[str, Any]:
    """`get_task_meta` would warn under ``task_always_eager``."""
    return dict(backend._get_task_meta_for(task_id))


def running_requests() -> list[Request]:
    """Safe from any thread: only the weak set's inner set is copied atomically."""
    return [request for ref in state.active_requests.data.copy() if (request := ref())]


def is_running(request: Request) -> bool:
    return request in state.active_requests


def requests_waiting_for_a_slot() -> list[Request]:
    waiting = state.reserved_requests.data.copy() - state.active_requests.data.copy()
    return [request for ref in waiting if (request := ref())]


def is_reserved(request: Request) -> bool:
    """Whether it runs or waits for a slot."""
    return request in state.reserved_requests


def count_reserved() -> int:
    return len(state.reserved_requests)


def count_started() -> int:
    """Since the worker began."""
    return state.all_total_count[0]


def watch_soft_shutdown(worker: Any) -> None:
    """Celery 5.5 and later wait in the signal's handler, and record the signal only afterwards."""
    if wait := getattr(worker, "wait_for_soft_shutdown", None):

        def wait_for_soft_shutdown() -> None:
            _in_soft_shutdown.set()
            wait()

        worker.wait_for_soft_shutdown = wait_for_soft_shutdown
    _in_soft_shutdown.clear()


def once_stopped(worker: Any, callback: Callable[[], None]) -> None:
    """Call back when the worker has stopped all of its parts, the pool too."""
    theirs = worker.blueprint.on_stopped

    def on_stopped() -> None:
        theirs()
        callback()

    worker.blueprint.on_stopped = on_stopped


def is_stopping() -> bool:
    """True from the signal on. Celery keeps the exit code there, which may be 0."""
    return _in_soft_shutdown.is_set() or any(
        x is not None and x is not False for x in (state.should_stop, state.should_terminate)
    )


def intercept_requests(
    consumer: Any, intercept: Callable[[Request, Callable[[], object]], object]
) -> None:
    """A strategy gives a request to the consumer, or else straight to the pool."""
    handle, apply_async = consumer.on_task_request, consumer.pool.apply_async

    def to_the_pool(*args: Any, **options: Any) -> object:
        submit = partial(apply_async, *args, **options)
        request = getattr(options.get("accept_callback"), "__self__", None)
        return intercept(request, submit) if isinstance(request, Request) else submit()

    consumer.on_task_request = lambda request: intercept(request, partial(handle, request))
    consumer.pool.apply_async = to_the_pool


def intercept_unknown_tasks(consumer: Any, takes: Callable[[Message], bool]) -> None:
    """A message that is taken is acknowledged, and Celery does nothing else about it."""
    fail = consumer.on_unknown_task

    def on_unknown_task(body: object, message: Message, error: Exception) -> None:
        if takes(message):
            message.ack_log_error(logger, consumer.connection_errors)
        else:
            fail(body, message, error)

    consumer.on_unknown_task = on_unknown_task


def after_decode_error(consumer: Any, then: Callable[[Message], object]) -> None:
    """Call it before the consumer starts, which gives the method to kombu too."""
    discard = consumer.on_decode_error

    def on_decode_error(message: Message, error: Exception) -> None:
        discard(message, error)
        then(message)

    consumer.on_decode_error = on_decode_error


def submit_later(
    consumer: Consumer, request: Request, submit: Callable[[], object], seconds: float
) -> None:
    """As Celery does for an ETA: until then, the request takes no slot and no prefetch slot."""

    def when_due() -> None:
        state.task_reserved(request)
        submit()
        consumer.qos.decrement_eventually()

    state.reserved_requests.discard(request)
    consumer.qos.increment_eventually()
    consumer.timer.call_after(seconds, when_due)


def acknowledge_at_once(request: Request, message: Message) -> None:
    """Celery would leave it to the consumer's loop, which may be busy or have ended."""
    request._on_ack, request._on_reject = message.ack_log_error, message.reject_log_error


def keep_error(request: Any, has_error: Callable[[], bool]) -> None:
    """Celery stores RETRY for a request that it cancels, even over an error that is just stored.

    ``has_error`` is asked once the pool has been told to stop the call. Only a body that goes on
    after that signal can still store an error between the question and RETRY.
    """
    announce = request._announce_cancelled

    def announce_cancelled(**options: bool) -> None:
        if options.get("emit_retry", True) and has_error():
            request._already_cancelled = True
            state.task_ready(request)
            request.send_event("task-cancelled")
        else:
            announce(**options)

    request._announce_cancelled = announce_cancelled


def rate_limit_allows(consumer: Consumer, task_name: str) -> bool:
    """Whether the task's next message would go straight to the pool."""
    bucket = None if consumer.disable_rate_limits else consumer.task_buckets[task_name]
    return bucket is None or not (bucket.contents or bucket.expected_time(1))


def has_rate_limit(consumer: Consumer, task_name: str) -> bool:
    return consumer.task_buckets[task_name] is not None


def refill_rate_limit(consumer: Consumer, task_name: str) -> None:
    """Let the task's next message start now."""
    bucket = consumer.task_buckets[task_name]
    bucket._tokens = bucket.capacity
    consumer._schedule_bucket_request(bucket)


def known_name(queue: Queue) -> str:
    """The name in the settings. A `Broadcast` gives each worker's queue another."""
    return queue.alias or queue.name


def replace_lock(signal: Signal, lock: object) -> None:
    signal.lock = lock


def watch_deliveries(channel: Any, watcher_for: Callable[[str], Callable[[Any], object]]) -> None:
    """Show each message to its queue's watcher first. A message doesn't name its queue.

    If the watcher returns true, the message goes no further.
    """
    consume = channel.basic_consume

    def basic_consume(queue: str, *args: Any, callback: Callable[[Any], Any], **rest: Any) -> Any:
        watch = watcher_for(queue)

        def receive(message: Any) -> Any:
            return None if watch(message) else callback(message)

        return consume(queue, *args, callback=receive, **rest)

    channel.basic_consume = basic_consume


def return_at_once(channel: Any, queue: str, message: Message) -> None:
    """Requeue it. On SQS, kombu would hide it for as long as one poll lasts."""
    if not (sqs := message.delivery_info.get("sqs_message")):
        channel.basic_reject(message.delivery_tag, requeue=True)
        return
    channel.qos.ack(message.delivery_tag)  # This only frees its prefetch slot.
    channel.sqs(queue=channel.canonical_queue_name(queue)).change_message_visibility(
        QueueUrl=message.delivery_info["sqs_queue"],
        ReceiptHandle=sqs["ReceiptHandle"],
        VisibilityTimeout=0,
    )


def is_at_eta_limit(consumer: Consumer) -> bool:
    """Whether `worker_eta_task_limit` (Celery 5.6) keeps the prefetch count from growing."""
    limit = getattr(consumer.qos, "max_prefetch", None)
    return limit is not None and bool(consumer.qos.value >= limit)


def configured_route(task: Task) -> dict[str, Any]:
    """What `task_routes` says. `Router.route` would also add a missing queue to the worker's."""
    return dict(task.app.amqp.router.lookup_route(task.name, (), {}, {}, task) or {})


def bound_queues(channel: Any, exchange: str, routing_key: str) -> list[str]:
    """Where a transport that routes in the client, such as Redis or SQS, would put a message."""
    return list(channel._lookup(exchange, routing_key))


def declared_on(connection: Connection) -> set[object]:
    """What has been declared since the connection was opened."""
    return connection.declared_entities  # type: ignore[return-value]


def limit_amqp_waits(connection: Connection, seconds: float) -> None:
    """py-amqp takes no timeout for opening a channel, for a declaration or for `confirm_select`."""
    if sock := getattr(connection.connection, "sock", None):
        sock.settimeout(seconds)


def sqs_error_code(error: Exception) -> str:
    """Neither botocore's errors nor kombu's can be imported where boto3 is not installed."""
    response = getattr(error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return str(code or type(error).__name__)
