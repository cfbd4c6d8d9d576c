"""What ``celery -A`` loads in a lab's workers."""

import json
import os
import signal
from pathlib import Path

from celery.worker.request import Request

from celery_dlock._admission.gate import Gate
from celery_dlock._celery.broker.publisher import Publisher
from tests.support import redelivery
from tests.support.tasks import make_app

settings = json.loads(os.environ["LAB"])
app = make_app(**settings)
redelivery.look_every_second()
if os.environ.get("LAB_WAKES_BY_BROKER"):  # As a worker does that reads other queues.
    app.conf.dlock_direct_start = False


def note_acceptance(request, *args, original=Request.on_accepted, **options):
    original(request, *args, **options)
    with (Path(settings["folder"]) / "accepted").open("a") as accepted:
        accepted.write(f"{request.id}\n")


Request.on_accepted = note_acceptance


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
    set_trap(Gate, "park", "parking")
    set_trap(Gate, "release", "releasing")
    set_trap(Publisher, "publish", "publishing")
    set_trap(Gate, "begin", "beginning")
    set_trap(Gate, "leave", "marking")
