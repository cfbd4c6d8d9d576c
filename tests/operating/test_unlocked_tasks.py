"""Our options on a task that lacks our base class."""

import os
import subprocess
import sys

import pytest
from celery import Celery, Task
from celery_singleton import Singleton

from celery_dlock import ConfigurationError
from celery_dlock._celery.config.checks import refuse_unlocked
from tests.support.servers import ROOT

CELERY = [sys.executable, "-m", "celery", "-A", "tests.operating.vendor"]
REFUSAL = "task vendor.job has base, lock_min_hold, but it is no SingletonTask"


def run(command, **environment):
    options = {"capture_output": True, "text": True, "timeout": 60}
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, **options)


def test_the_worker_refuses_to_start():
    done = run([*CELERY, "worker", "-P", "solo"])
    assert done.returncode
    assert REFUSAL in done.stdout + done.stderr


def test_the_check_fails_and_its_remedy_locks_the_task():
    done = run([*CELERY, "dlock", "check"])
    assert done.returncode == 1
    assert REFUSAL in done.stderr
    call = "from tests.operating.vendor import job; print(job.apply().get(), job.apply().state)"
    remedied = run([sys.executable, "-c", call], REMEDY=done.stderr.split("subclass: ")[1])
    key, second = remedied.stdout.split()
    assert (key.partition(":")[0], second) == ("vendor.job", "REVOKED")


class Declares(Task):
    lock_ttl = 60


class Reads(Task):
    def __call__(self, *args, **kwargs):
        return getattr(self, "lock_key", None), self.on_conflict


class MeantToBeOurs(Task):
    on_conflict = "queue"


def job(): ...


def check(base=None, conf=None, **options):
    app = Celery(set_as_current=False, **conf or {})
    app.task(name="job", base=base, shared=False, lazy=False, **options)(job)
    refuse_unlocked(app)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"lock_key": "k", "on_conflict": "queue"}, "lock_key, on_conflict"),
        ({"unique_on": []}, "unique_on"),
        ({"base": Declares, "lock_ttl": 5, "dedupe_on_send": True}, "dedupe_on_send"),
        ({"base": Singleton, "unique_on": [], "lock_key": "k"}, "lock_key"),
        ({"base": MeantToBeOurs}, "on_conflict"),
    ],
)
def test_an_option_that_nothing_reads_is_refused(options, named):
    with pytest.raises(ConfigurationError, match=f"task job has {named}, but"):
        check(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"base": Singleton, "unique_on": []},
        {"base": Declares, "lock_ttl": 5},
        {"base": Reads, "lock_key": "k", "on_conflict": "queue"},
        {"conf": {"task_annotations": {"*": {"lock_ttl": 60}}}},
    ],
    ids=["celery-singleton", "declared", "read", "a default for all tasks"],
)
def test_an_option_of_the_task_s_own_class_is_left_alone(options):
    check(**options)
