"""Reads what Celery and the broker say about a message that has reached the pool."""

import pickle
from contextlib import suppress

from celery import Celery, Task
from celery.exceptions import Reject

from celery_dlock._admission.arrival import Place
from celery_dlock._admission.waiter import load
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import ReceivedMessage
from celery_dlock._celery.types import TaskRequest
from celery_dlock._core import duplicates
from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._core.ids import digest, token
from celery_dlock._process.store import Store
from celery_dlock.errors import BackendUnavailable


def as_delivered(call: Call, request: TaskRequest, received: ReceivedMessage) -> Call:
    header, eta = call.header, received.headers.get("eta")
    redelivered = bool(request.delivery_info.get("redelivered"))
    if not header.sending:  # It was sent with `send_task`.
        # On Redis a delivery tag is made when sending, and is the same in a redelivery.
        sending = (
            digest(str(eta)) if eta else str(request.properties.get("delivery_tag") or token())
        )
        header = header._replace(sending=sending)
    if not header.sent:
        header = header._replace(sent=received.received)
    if redelivered or _was_rejected(request):  # It may have run since it waited.
        header = header._replace(since=0, copied=header.copied or redelivered)
    # Under "skip" and "raise", a copy that meets another is a duplicate like any other.
    if call.options.policy.waits and request.delivery_info.get("exchange"):
        source = received.source
        queue = f"{source.queue} {request.hostname}" if source.broadcast else source.queue
        header = duplicates.from_queue(header, queue)
    return call._replace(
        header=header, redelivered=redelivered, scheduled=bool(eta), received=received.received
    )


def place_of(header: Header, received: ReceivedMessage | None = None) -> Place:
    """What the header says that the store has. Anyone may have written it, so the store checks."""
    waiter = load(header.waiter) if header.waiter else None
    if not (waiter and (waiter.id, waiter.task_id) == (header.entry, header.id)):
        return Place()
    # Only the true message has the version, and that guards whatever is done for it.
    if not waiter.version or waiter.turn not in ("", waiter.version) or waiter.listener:
        return Place()
    handover = pickle.loads(received.handover) if received and received.handover else None
    return Place(waiter, header.turn, handover)


def note_broker(app: Celery, store: Store, place: Place) -> None:
    """The call has come through this app's broker, whatever its sender has called that."""
    if place.waiter and place.waiter.broker not in (publisher := runtime_of(app).publisher).names:
        with suppress(BackendUnavailable):
            store.gate.lines.note_alias(place.waiter.broker, publisher.broker)


def time_limit(task: Task, request: TaskRequest) -> float | None:
    """The first limit that Celery would enforce."""
    hard, soft = request.timelimit or (None, None)
    of_worker = runtime_of(task.app).time_limit
    limits = (hard or task.time_limit, soft or task.soft_time_limit, of_worker)
    return min((x for x in limits if x and isinstance(x, int | float)), default=None)


def is_requeued(task: Task, error: object) -> bool:
    """A message that was acknowledged early can't be."""
    return bool(task.acks_late and isinstance(error, Reject) and getattr(error, "requeue", False))


def leaves_failures_to_the_broker(task: Task) -> bool:
    """Then the broker may deliver a failed call again, and it is meant to run again."""
    acknowledges = getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout)
    return bool(task.acks_late and not acknowledges)


def _was_rejected(request: TaskRequest) -> bool:
    """Whether RabbitMQ's dead-letter exchange or SQS has brought the message back."""
    match request.get("x-death"), request.properties.get("delivery_info"):
        case list(deaths), _:
            return any(isinstance(x, dict) and x.get("reason") == "rejected" for x in deaths)
        case _, {"sqs_message": {"Attributes": {"ApproximateReceiveCount": count}}}:
            return str(count) != "1"
    return False
