"""The least that a hand-over can take: one commit, and Celery's start of a message that it gets.

Each call gives the next to its worker's main process, as a direct start does. No key is held.
"""

import json
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import psycopg
from celery import Celery

from benchmarks import runs
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.worker.direct.endings import Woken

CALLS, BODY = 100, 0.005


def add_to(app: Celery) -> None:
    @app.task(name="relay", shared=False, lazy=False)
    def _(n: int, seconds: float) -> None:
        woken, commit = _next(app, n + 1), _committing(app.conf.dlock_backend_url)
        runs.body(n, seconds)
        commit()
        if n + 1 < CALLS:
            runtime_of(app).direct._inbox.send(woken)


@cache
def _next(app: Celery, n: int) -> bytes:
    body, queue = json.dumps([[n, BODY], {}, {}]).encode(), app.conf.task_default_queue
    headers = {"task": "relay", "id": str(n)}
    message = StoredMessage(body, "application/json", "utf-8", headers, {}, "", "", queue, queue)
    return pickle.dumps(Woken("relay", message, b""))


@cache
def _committing(url: str) -> Callable[[], Any]:
    connection = psycopg.connect(url, autocommit=True)
    connection.execute("CREATE TABLE IF NOT EXISTS relay (n INTEGER)")
    return lambda: connection.execute("INSERT INTO relay VALUES (1)")
