"""For ``--include``: tasks that use the parts of Celery that a lock could get in the way of."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

from celery import chain, group
from celery.worker.request import Request
from celery.worker.strategy import default

from celery_dlock import SingletonTask, Slots


def with_celerys_request(task, app, consumer, **options):
    """A strategy that takes no notice of the task's own ``Request``."""
    ours, task.Request = task.Request, "celery.worker.request:Request"
    try:
        return default(task, app, consumer, **options)
    finally:
        task.Request = ours


def straight_to_the_pool(task, app, consumer, **_):
    def handle(message, body, ack, reject, callbacks, **_):
        options = {"app": app, "task": task, "body": message.body, "headers": message.headers}
        Request(message, on_ack=ack, on_reject=reject, **options).execute_using_pool(consumer.pool)

    return handle


def add_tasks(app, folder):
    folder, tasks = Path(folder), {}

    def define(function, name, **options):
        tasks[name] = app.task(function, name=f"unchanged.{name}", shared=False, **options)

    def record(event, name, **more):
        with (folder / "history").open("a") as history:
            history.write(json.dumps({"event": event, "name": name, **more}) + "\n")

    def start(name, label=None):
        record("start", name, label=label)
        return label

    def read_database(name):
        if not (folder / f"gate-database-{name}").exists():
            record("down", name)
            raise ConnectionError(name)
        return f"db:{name}"

    def needs(name, label):
        return [Slots(read_database(name), 1)]

    def key(name, label):
        return f"res:{name}" if "LAB" not in os.environ else read_database(name)

    locked = {"base": SingletonTask}
    queue = {**locked, "lock_key": "res:{name}", "on_conflict": "queue"}
    again = {"autoretry_for": [OSError], "retry_kwargs": {"countdown": 0.2}, "max_retries": None}
    define(start, "needy", **locked, **again, lock_needs=needs)
    define(start, "needy_twice", **locked, **again | {"max_retries": 2}, lock_needs=needs)
    never = {**again, "dont_autoretry_for": [ConnectionError]}
    define(start, "needy_once", **locked, **never, lock_needs=needs)
    define(start, "needy_in_order", **queue, **again, lock_needs=needs, lock_ordered=True)
    define(start, "needy_deduped", **locked, **again, lock_needs=needs, dedupe_on_send=True)
    define(start, "keyed", **queue | {"lock_key": key}, **again)
    define(start, "hasty", **queue, lock_ttl=0.5)
    define(start, "own_queue", **queue, lock_ttl=0.5, Strategy=staticmethod(with_celerys_request))
    retry = queue | {"on_conflict": "retry"}
    define(start, "own_retry", **retry, Strategy=staticmethod(with_celerys_request))
    define(start, "bare_queue", **queue, lock_ttl=0.5, Strategy=staticmethod(straight_to_the_pool))
    define(start, "bare_retry", **retry, Strategy=staticmethod(straight_to_the_pool))
    define(start, "quiet", **locked, unique_on="name", ignore_result=True)

    def errback(request, exc, traceback, name):
        record("errback", name, failed=request.id, error=type(exc).__name__)

    define(errback, "errback", **locked)
    define(errback, "errback_by_name", **locked, lock_key="res:{name}", on_conflict="skip")
    define(errback, "errback_in_line", **queue, lock_ttl=0.5)

    def replace(self, how, name):
        echo, skip = app.t.echo.si(1), app.t.skip.si(name)
        ways = {"task": echo, "chain": chain(echo, echo.clone()), "group": group(echo, echo)}
        return self.replace({**ways, "locked": skip, "locked last": echo | skip}[how])

    define(replace, "replace", bind=True)
    define(replace, "replace_locked", bind=True, **locked)
    return SimpleNamespace(**tasks)


if "LAB" in os.environ:
    from tests.support.worker_app import app, settings

    add_tasks(app, settings["folder"])
