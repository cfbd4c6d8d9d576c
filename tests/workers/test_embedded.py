"""A worker in a thread of the program, as Celery's ``celery_worker`` fixture starts one."""

import subprocess
import sys

import pytest

from tests.support.servers import ROOT

PROGRAM = """
import sys, threading
from celery import Celery
from celery.contrib.testing.worker import start_worker
from celery_dlock import Lock, SingletonTask
from tests.support.waiting import until

app = Celery(broker="memory://", backend="cache+memory://")
app.conf.update(dlock_backend_url="memory://", broker_transport_options={"polling_interval": 0.02})

@app.task(base=SingletonTask, lock_key="k", on_conflict="queue")
def echo(n):
    return n

def loops():
    return [x for x in threading.enumerate() if "Loop._run" in repr(getattr(x, "_target", ""))]

for n in range(2):
    with start_worker(app, pool=sys.argv[1], perform_ping_check=False, shutdown_timeout=60):
        with Lock("k"):
            result = echo.delay(n)
            until(lambda: result.state == "RETRY")
        print(result.get(timeout=60, interval=0.02))
        assert loops()
    until(lambda: not loops(), what=loops)
"""


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_it_ends_its_background_work_and_another_can_start(pool):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, pool], cwd=ROOT, text=True)
    assert output.split() == ["0", "1"]
