"""Keeps a direct start from overtaking an older waiter that is in the worker's backlog.

That one came through the broker, and so late that its key went to the next in line.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from celery import Celery, Task
from celery.worker.request import Request

from celery_dlock._celery import internals
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._celery.worker.direct.message import DirectMessage
from celery_dlock._core.header import HEADER, Header


class Seniority:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._keys: WeakKeyDictionary[Request | DirectMessage, set[str]] = WeakKeyDictionary()

    def would_overtake(self, message: DirectMessage) -> bool:
        older = _woken_before(message.copy.message.headers[HEADER]["rank"])
        return any(self._keys_of(request) & self._keys_of(message) for request in older)

    def _keys_of(self, call: Request | DirectMessage) -> set[str]:
        if call not in self._keys:
            try:
                task, *given = self._read(call)
                self._keys[call] = set(locking_of(task).options.keys(*given))
            except Exception:  # Then it fails in the pool too, and acquires nothing.
                self._keys[call] = set()
        return self._keys[call]

    def _read(self, call: Request | DirectMessage) -> tuple[Task, Any, Any, Any]:
        if isinstance(call, Request):
            return call.task, call.args, call.kwargs, call.message.headers
        body = call.payload
        args, kwargs = (body["args"], body["kwargs"]) if isinstance(body, dict) else body[:2]
        return self._app.tasks[call.copy.task_name], args, kwargs, call.copy.message.headers


def _woken_before(rank: int) -> Iterator[Request]:
    for request in internals.requests_waiting_for_a_slot():
        if is_locked(request.task):
            header = Header.read(request.message.headers, request.id)
            if header.turn and header.rank < rank:
                yield request
