"""The waking side, in whichever process or thread of the worker has woken a message."""

import json
from contextlib import suppress

from celery import Celery
from kombu.exceptions import KombuError
from kombu.serialization import loads, prepare_accept_content

from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._celery.worker.direct.copies import Copies, Copy
from celery_dlock._celery.worker.direct.inbox import Inbox
from celery_dlock._core.header import HEADER
from celery_dlock._core.ids import token
from celery_dlock._waitlist.dispatch import Wake
from celery_dlock.errors import BackendUnavailable


class Sender:
    def __init__(self, app: Celery, inbox: Inbox, copies: Copies) -> None:
        self._app, self._inbox, self._copies = app, inbox, copies

    def send(self, packed: bytes, wake: Wake) -> bool:
        """Returns false if the message has to go through the broker."""
        message = StoredMessage.unpack(packed).amended(**wake._asdict())
        if not (self._inbox.is_open_for(message.queue) and "id" in message.headers[HEADER]):
            return False
        task = self._app.tasks.get(self._task_name(message))
        if task is None or not is_locked(task):
            return False
        copy = Copy(token(), task.name, locking_of(task).options.ttl, message)
        with suppress(BackendUnavailable):
            self._copies.store(copy)
            if self._inbox.send(json.dumps(copy[:-1]).encode() + b"\n" + message.pack()):
                return True
            self._copies.remove(copy)
        return False

    def _task_name(self, message: StoredMessage) -> str:
        if "task" in message.headers:
            return str(message.headers["task"])
        accept = prepare_accept_content(self._app.conf.accept_content)
        with suppress(KombuError, LookupError, TypeError):  # Protocol 1 has it in the body.
            body = loads(message.body, message.content_type, message.content_encoding, accept)
            return str(body["task"])
        return ""


def read(data: bytes) -> Copy:
    fields, _, packed = data.partition(b"\n")
    id, task_name, ttl = json.loads(fields)
    return Copy(id, task_name, ttl, StoredMessage.unpack(packed))
