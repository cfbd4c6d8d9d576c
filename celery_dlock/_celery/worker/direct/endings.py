"""Tells the broker what it needs to know of a message that it has not delivered."""

import threading
from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.broker.publisher import Publisher
from celery_dlock._core.events import logger
from celery_dlock._core.header import HEADER


class Woken(NamedTuple):
    """A message that a worker has woken for itself."""

    task_name: str
    message: StoredMessage
    #: The pickled `Handover`, which only the pool needs to open. Empty if there is none.
    handover: bytes


class Ending(Enum):
    ACKNOWLEDGED = auto()
    #: Its body has not started.
    PASSED_ON = auto()
    REQUEUED = auto()
    #: The broker has to learn of the rejection.
    REJECTED = auto()


class Endings:
    """`add` does no I/O, so the event loop may call it. `publish` does that for it."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._ended: deque[tuple[Woken, Ending]] = deque()
        self._publishing = threading.Lock()

    def add(self, woken: Woken, ending: Ending) -> None:
        self._ended.append((woken, ending))

    def publish(self) -> None:
        """Also waits for one that another thread is publishing, since the process may exit next."""
        with self._publishing:
            while self._ended:
                self._publish(*self._ended.popleft())

    def _publish(self, woken: Woken, ending: Ending) -> None:
        task_name, message, _ = woken
        if ending is not Ending.PASSED_ON:
            message = message.as_rejected() if ending is Ending.REJECTED else message.as_requeued()
        try:
            self._publisher.publish(message)
        except (BrokerUnavailable, ValueError) as error:
            task_id = message.headers[HEADER]["id"]
            logger.warning("%s[%s] is left to the sweep: %s", task_name, task_id, error)
