"""Tasks whose keys depend on headers and on models. A worker gets them by ``imports``."""

import json
import os
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace

import pydantic
from celery import Task

from celery_dlock import SingletonTask
from tests.support.waiting import until

tenant = ContextVar("tenant", default=None)


@contextmanager
def as_tenant(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


def add_tenant(headers, **_):
    """For ``before_task_publish``."""
    if tenant.get():
        headers["_schema_name"] = tenant.get()


class AddsTenant(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        add_tenant(headers := dict(options.pop("headers", None) or {}))
        return super().apply_async(args, kwargs, headers=headers, **options)


class LockedFirst(SingletonTask, AddsTenant):
    pass


class Order(pydantic.BaseModel):
    id: int
    note: str | None = None


class Login(pydantic.BaseModel):
    token: pydantic.SecretStr


QUEUE = {"unique_on": "name", "on_conflict": "queue"}
OPTIONS = {
    "skip": {"unique_on": "name"},
    "join": {"unique_on": "name", "on_conflict": "join"},
    "deduped": {"unique_on": "name", "dedupe_on_send": True},
    "refusing": {"unique_on": "name", "dedupe_on_send": True, "on_conflict": "raise"},
    "ordered": {**QUEUE, "lock_ordered": True, "lock_ttl": 600},
    "long": {**QUEUE, "lock_ttl": 600},
    "shared": {"lock_key": "res:{name}", "on_conflict": "coalesce"},
}


def define(app, folder):
    def run(name, label):
        with (folder / "history").open("a") as history:
            history.write(json.dumps({"name": name, "event": "start", "label": label}) + "\n")
        until((folder / f"gate-{name}").exists)
        return label

    def report(self, name, label=""):
        return run(name, f"{self.request.get('_schema_name')}{label}")

    def log_in(name, login):
        return run(name, login.token.get_secret_value())

    def ship(name, order: Order):
        return run(name, order.id)

    def task(name, body, base=SingletonTask, **options):
        return app.task(body, name=f"keyed.{name}", base=base, shared=False, lazy=False, **options)

    tasks = {name: task(name, report, bind=True, **x) for name, x in OPTIONS.items()}
    for name, options in OPTIONS.items():
        tasks[f"based_{name}"] = task(f"based_{name}", report, LockedFirst, bind=True, **options)
    sparse = {"pydantic_dump_kwargs": {"exclude_none": True}, "ignore_result": True}
    return SimpleNamespace(
        **tasks,
        log_in=task("log_in", log_in, on_conflict="join", serializer="pickle"),
        ship=task("ship", ship, pydantic=True),
        ship_once=task("ship_once", ship, pydantic=True, dedupe_on_send=True, **sparse),
    )


if "LAB" in os.environ:
    from tests.support.worker_app import app, settings

    define(app, Path(settings["folder"]))
