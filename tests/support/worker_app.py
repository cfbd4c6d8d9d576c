"""What ``celery -A`` loads in a lab's workers."""

import json
import os
import signal
from pathlib import Path

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.publisher import Publisher
from celery_dlock._celery.calls import marking
from celery_dlock._celery.worker.direct.sender import Sender
from celery_dlock._waitlist.dispatch import Dispatcher
from tests.support import redelivery
from tests.support.tasks import make_app

settings = json.loads(os.environ["LAB"])
app = make_app(**settings)
redelivery.look_every_second()
if os.environ.get("LAB_WAKES_BY_BROKER"):  # As a worker does that reads other queues.
    Sender.send = lambda *_: False


def set_trap(owner, method, point):
    """Kill the whole worker before or after the call, once, if the test has laid that trap."""
    original = getattr(owner, method)

    def spring(side):
        try:
            (Path(settings["folder"]) / f"trap-{side}-{point}").unlink()
        except FileNotFoundError:
            return
        os.killpg(0, signal.SIGKILL)

    def trapped(*args, **kwargs):
        spring("before")
        result = original(*args, **kwargs)
        spring("after")
        return result

    setattr(owner, method, trapped)


if os.environ.get("LAB_TRAPS"):
    backend = runtime_of(app).store().backend
    set_trap(backend.waitlist, "park", "parking")
    set_trap(backend, "release", "releasing")
    set_trap(Publisher, "publish", "publishing")
    set_trap(Dispatcher, "send", "removing")
    set_trap(marking, "set_done", "marking")
