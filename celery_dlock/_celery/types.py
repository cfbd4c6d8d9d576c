"""Celery's objects as they are when they reach us.

celery-types leaves some of their attributes out, and lets others be ``None``.
"""

from typing import Any

from celery import Celery
from celery.app.task import Context
from celery.concurrency.base import BasePool
from celery.worker import WorkController
from celery.worker.consumer import Consumer
from kombu import Connection
from kombu import Consumer as QueueConsumer
from kombu.asynchronous import Hub


class TaskRequest(Context):
    """``task.request``, while a worker or ``apply()`` runs the task."""

    id: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    properties: dict[str, Any]
    delivery_info: dict[str, Any]  # type: ignore[assignment]
    expires: str | None  # type: ignore[assignment]


class ConnectedConsumer(Consumer):
    app: Celery
    connection: Connection
    task_consumer: QueueConsumer
    controller: WorkController
    pool: BasePool
    hub: Hub | None
    event_dispatcher: object


class Worker(WorkController):
    app: Celery
    pool_cls: type
    beat: object
    time_limit: float | None
    soft_time_limit: float | None
