"""What every server with wake-ups must do."""

import json
import os
import subprocess
import sys
import time

import pytest

from celery_dlock.backends._step import Batch, Notify, Step
from celery_dlock.errors import BackendUnavailable
from tests.support.servers import ROOT
from tests.support.waiting import until


def notify(backend, id):
    backend.apply(Step([Batch((), [Notify(id)])]))


def duration(sleep, seconds):
    started = time.monotonic()
    sleep(seconds)
    return time.monotonic() - started


def assert_hears(listening, notifying):
    """The listener does not poll, and a notification from another client wakes it."""
    with listening.listen("a") as sleep:
        until(lambda: duration(sleep, 0.2) >= 0.19)
        notify(notifying, "a")
        assert duration(sleep, 4) < 3.9


def assert_polls(backend):
    with backend.listen("a") as sleep:
        until(lambda: 0.04 < duration(sleep, 30) < 5)
        assert duration(sleep, 30) < 5
    notify(backend, "a")


def check_an_outage(backend, proxies):
    assert_hears(backend, backend)
    with backend.listen("a") as sleep:
        for proxy in proxies:
            proxy.down()
        with pytest.raises(BackendUnavailable):
            until(lambda: sleep(1))
        with pytest.raises(BackendUnavailable):
            notify(backend, "a")
    for proxy in proxies:
        proxy.heal()
    assert_hears(backend, backend)


def check_greenlets(library, url, options, bytecode):
    command = [sys.executable, "-m", "tests.support.green_listeners", library, url]
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
    done = subprocess.run(
        [*command, json.dumps({**options, "timeout": 20})],
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
        timeout=50,  # Sooner than a new subscription would wake them all.
    )
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    assert "Traceback" not in done.stderr
