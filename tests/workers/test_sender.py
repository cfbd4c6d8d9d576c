"""A process that only sends."""

import subprocess
import sys

import pytest

from tests.support.servers import ROOT

SENDER = """
import sys
import tests.support.late_garbage
from celery import Celery
from celery_dlock import SingletonTask

app = Celery(broker="memory://", backend=sys.argv[1])

@app.task(base=SingletonTask)
def locked(): ...

for _ in range(2):
    # As when the traceback of a refused connection keeps the frame that has sent a call.
    cycle = [locked.delay()]
    cycle.append(cycle)
    del cycle
"""


@pytest.mark.server
def test_a_call_is_sent_if_an_earlier_result_is_collected_meanwhile(redis_server):
    """Under redis-py 5.3, the sender would wait for a mutex that it holds."""
    command = [sys.executable, "-c", SENDER, redis_server.url]
    assert subprocess.run(command, cwd=ROOT, timeout=30).returncode == 0
