"""For a lab's ``imports``: records how each message came, and lays traps in a direct start."""

import json
import os
import time
from pathlib import Path

from celery import signals

from celery_dlock._celery.worker.direct import schedule
from celery_dlock._celery.worker.direct.message import DirectMessage
from celery_dlock._celery.worker.direct.sender import Sender
from celery_dlock._celery.worker.direct.starter import Starter
from celery_dlock._celery.worker.request import LockingRequest
from tests.support.worker_app import set_trap, settings


def record(event, task_id, **more):
    line = {"event": event, "name": task_id, "pid": os.getpid(), "at": time.monotonic(), **more}
    with (Path(settings["folder"]) / "history").open("a") as history:
        history.write(json.dumps(line) + "\n")


@signals.task_received.connect
def on_received(request, **_):
    record("received", request.id, direct=isinstance(request.message, DirectMessage))


@signals.task_prerun.connect
@signals.task_postrun.connect
def on_run(signal, task_id, **_):
    record(signal.name, task_id)


if os.environ.get("LAB_EXPECTS_BACKLOG"):  # Which a worker that has stalled has yet to fetch.
    schedule._PATIENCE = schedule._PATIENCE_WITH_BACKLOG
if os.environ.get("LAB_DIRECT_TRAPS"):
    set_trap(Sender, "send", "passing")
    set_trap(Starter, "_message", "receiving")
    set_trap(LockingRequest, "on_accepted", "accepting")
    set_trap(DirectMessage, "ack", "acknowledging")
