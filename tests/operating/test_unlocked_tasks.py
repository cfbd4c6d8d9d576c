"""Our options on a task that lacks our base class."""

import os
import subprocess
import sys

from tests.support.servers import ROOT
from tests.support.waiting import until

CELERY = [sys.executable, "-m", "celery", "-A", "tests.operating.vendor"]
WARNING = "task vendor.job has base, lock_min_hold, but it is no SingletonTask"


def run(command, **environment):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_worker_warns(tmp_path):
    (log := tmp_path / "log").touch()
    command = [*CELERY, "worker", "-P", "solo", "-f", log]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as worker:
        try:
            until(lambda: WARNING in log.read_text())
        finally:
            worker.kill()


def test_the_check_warns_and_its_remedy_locks_the_task():
    (warning,) = [x for x in run([*CELERY, "dlock", "check"]).splitlines() if WARNING in x]
    call = "from tests.operating.vendor import job; print(job.apply().get(), job.apply().state)"
    key, second = run([sys.executable, "-c", call], REMEDY=warning.split("subclass: ")[1]).split()
    assert (key.partition(":")[0], second) == ("vendor.job", "REVOKED")
