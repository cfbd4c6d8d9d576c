"""The waking side, in whichever process or thread of the worker has woken a message."""

import pickle
from collections.abc import Container

from celery import Celery

from celery_dlock._admission.couriers import Handover
from celery_dlock._admission.waiter import Waiter
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.locking import is_locked
from celery_dlock._celery.worker.direct.endings import Woken
from celery_dlock._celery.worker.inbox import Inbox
from celery_dlock._core.header import HEADER


class Sender:
    def __init__(self, app: Celery, inbox: Inbox, closed_keys: Container[str] = ()) -> None:
        self._app, self._inbox, self._closed_keys = app, inbox, closed_keys

    def takes(self, waiter: Waiter) -> bool:
        task = self._app.tasks.get(waiter.task_name)
        is_open = self._inbox.is_open_for(waiter.queue) and waiter.home.key not in self._closed_keys
        return is_open and task is not None and is_locked(task)

    def send(self, waiter: Waiter, message: StoredMessage, handover: Handover | None) -> bool:
        """Returns false if the message has to go through the broker."""
        if not (self.takes(waiter) and "id" in message.headers[HEADER]):
            return False
        woken = Woken(waiter.task_name, message, pickle.dumps(handover) if handover else b"")
        return self._inbox.send(pickle.dumps(woken))


def read(data: bytes) -> Woken:
    woken: Woken = pickle.loads(data)
    return woken
