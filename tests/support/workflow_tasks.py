"""Tasks for exclusive workflows. A lab's worker loads them with ``--include``."""

import ctypes
import json
import os
import secrets
import time
from pathlib import Path

from celery import group
from celery.exceptions import Reject

from celery_dlock import Lock

INCLUDE = f"--include={__name__}"


def add_to(app, folder):  # noqa: C901 (each task counts towards it)
    def record(event, name, **facts):
        line = {"event": event, "name": name, "pid": os.getpid(), "at": time.monotonic(), **facts}
        with (folder / "history").open("a") as history:
            history.write(json.dumps(line) + "\n")

    def step(self, *given, name, label, gate=None, seconds=0, how=None):
        """Returns its label, after whatever the task before it gave."""
        record("start", name, label=label, id=self.request.id)
        try:
            time.sleep(seconds)
            while gate and not (folder / f"gate-{gate}").exists():
                time.sleep(0.02)
            if how:
                behaviours[how](self, name, label)
        finally:
            record("end", name, label=label)
        return [*given, label] if given else label

    def witness(self, run, *, name):
        """Records an instant at which its workflow had the key. The first one names the run."""
        run = (run[0] if isinstance(run, list) else run) or secrets.token_hex(4)
        time.sleep(0.03)
        with Lock(f"res:{name}") as lease:
            at = time.monotonic()
            lease.check()
            record("held", name, run=run, at=at, fence=lease.fence)
        return run

    def fail(task, name, label):
        raise ValueError(label)

    def retry(task, name, label):
        if task.request.retries < 2:
            raise task.retry(countdown=0.05)

    def requeue(task, name, label):
        if not task.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)

    def replace(task, name, label):
        task.replace(group(task.si(name=name, label=f"{label}{n}") for n in range(2)))

    def lock(task, name, label):
        with Lock(f"res:{name}", wait=0) as lease:
            record("locked", name, fence=lease.fence)

    def keep_the_gil(task, name, label):
        ctypes.PyDLL(None).sleep(3)

    def send(task, name, label):
        task.delay(name=f"{name}-sent", label="sent", gate=name)

    behaviours = {f.__name__: f for f in (fail, retry, requeue, replace, lock, keep_the_gil, send)}
    late = {"acks_late": True, "reject_on_worker_lost": True}
    kinds = {"step": {}, "late_step": late, "retried_step": {"retry_on_worker_lost": True}}
    common = {"bind": True, "shared": False, "lazy": False, "default_retry_delay": 0}
    for name, own in kinds.items():
        app.task(name=name, **common, **own)(step)
    app.task(name="witness", **common)(witness)


if "LAB" in os.environ:
    from celery_dlock import SingletonTask
    from tests.support.worker_app import app, settings

    add_to(app, Path(settings["folder"]))
    if os.environ.get("LAB_ONLY_PLAIN_TASKS"):
        for task in [task for task in app.tasks.values() if isinstance(task, SingletonTask)]:
            app.tasks.unregister(task)
        app.steps["worker"].clear()
