"""``worker -B`` forks its beat, which then closes every file that it has inherited."""

import os
import signal
import sys

import pytest

from tests.support.reaper import spawn
from tests.support.waiting import until

APP = """
import gc, os, pathlib
from celery import Celery, signals
from celery_dlock import SingletonTask

gc.disable()  # So that the first collection comes at the worst moment.
app = Celery(broker=os.environ["BROKER"])
app.conf.update(dlock_prefix=os.environ["NAME"], task_default_queue=os.environ["NAME"])

@app.task(base=SingletonTask)
def locked(): ...

@signals.beat_embedded_init.connect
def report(**_):
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(100)]
    gc.collect()
    closed = [file for file in files if not os.path.exists(f"/dev/fd/{file}")]
    pathlib.Path("closed").write_text(str(closed))
"""


@pytest.mark.server
@pytest.mark.parametrize("pool", ["solo", "prefork"])
def test_a_workers_garbage_closes_no_file_of_its_beat(tmp_path, redis_server, pool):
    (tmp_path / "proj.py").write_text(APP)
    command = [sys.executable, *f"-m celery -A proj worker -B -c 1 -P {pool}".split()]
    env = {**os.environ, "BROKER": redis_server.url, "NAME": tmp_path.name, "C_FORCE_ROOT": "1"}
    worker, report = spawn(command, cwd=tmp_path, env=env), tmp_path / "closed"
    try:
        assert until(lambda: report.exists() and report.read_text()) == "[]"
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
