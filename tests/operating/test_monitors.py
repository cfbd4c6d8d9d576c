"""What a real Flower and the real Sentry client make of calls that did not run."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest

from celery_dlock._celery.app import runtime_of
from celery_dlock.backends import Claim, Name
from tests.operating.desk import RedisLab, invoke
from tests.support.lab import outcome, value
from tests.support.servers import ROOT, Server
from tests.support.waiting import until

pytestmark = pytest.mark.server


class Flower(Server):
    def __init__(self, lab):
        super().__init__()
        self._lab = lab
        self.environment = {
            "LAB": lab.settings,
            "PYTHONPATH": str(ROOT),
            "FLOWER_UNAUTHENTICATED_API": "true",
        }

    def command(self):
        celery = (sys.executable, "-m", "celery", "-A", "tests.support.worker_app")
        return [*celery, "flower", "--address=127.0.0.1", f"--port={self.port}"]

    def answers(self):
        """Once it hears of a task, it is listening to events."""
        self._tasks()
        value(self._lab.t.echo.delay("probe"))
        return self._tasks()

    def shows(self, result, state):
        def shown():
            return self._tasks().get(result.id, {}).get("state")

        return until(lambda: shown() == state, what=lambda: f"{state}; it shows {shown()}")

    def _tasks(self):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET", "/api/tasks")
        with connection.getresponse() as response:
            return json.load(response)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, redis_server):
    with RedisLab(tmp_path_factory.mktemp("lab"), redis_server) as lab:
        lab.start("--task-events", "--include", "tests.operating.reporting", slots=1)
        yield lab


@pytest.fixture(scope="module")
def flower(lab):
    with Flower(lab) as flower:
        yield flower


@contextmanager
def taken(lab, task, name):
    """Not by a `Lock`: what a key's own holder sends is never skipped."""
    key = Name(task.keys_for(name)[0])
    assert lab.backend.acquire(key, Claim("test", 600)).fence
    yield
    runtime_of(lab.app).store().locker.drop(key, "test")


def test_flower_shows_a_skipped_call_as_revoked(lab, flower):
    with taken(lab, lab.t.skip, "a"):
        assert flower.shows(lab.t.skip.delay("a"), "REVOKED")


@pytest.mark.parametrize("policy", ["queue", "retry"])
def test_flower_shows_a_waiting_call_as_retry_and_then_its_success(lab, flower, policy):
    task = lab.app.tasks[policy]
    with taken(lab, task, policy):
        assert flower.shows(waiter := task.delay(policy), "RETRY")
    assert flower.shows(waiter, "SUCCESS")


def test_flower_shows_what_flush_has_revoked(lab, flower):
    with taken(lab, lab.t.queue, "b"):
        assert flower.shows(waiter := lab.t.queue.delay("b"), "RETRY")
        invoke(lab.app, "flush", "res:b", "--revoke", "--yes")
    assert flower.shows(waiter, "REVOKED")


def test_a_conflict_is_no_error_to_sentry_or_in_the_log(lab):
    t = lab.t
    for task, state in ((t.skip, "REVOKED"), (t.skip_to_value, "SUCCESS"), (t.raises, "FAILURE")):
        with taken(lab, task, "c"):
            assert outcome(task.delay("c"))[0] == state
    with taken(lab, t.queue, "d"):
        waiter = lab.park(t.queue, "d")
    value(waiter)
    value(t.echo.delay("the one slot has done with all before this"))
    assert not re.search(r"ERROR/|CRITICAL/|Traceback", lab.logs())
    t.skip.delay("c", how="fail")
    assert lab.seen("sentry", "report")["what"] == ["ValueError"]


TICKS = """
import sys
from celery.beat import Scheduler
import tests.operating.reporting
from tests.support.worker_app import app

beat = Scheduler(app)
for task in sys.argv[1:]:
    options = {"queue": f"{app.conf.task_default_queue}.unread"} if "deduped" in task else {}
    entry = beat.Entry(task, task, schedule=60, args=("tick",), options=options, app=app)
    beat.apply_entry(entry)
    beat.apply_entry(entry)
"""


def test_sentrys_check_in_is_closed_for_a_tick_that_is_skipped_or_not_sent(lab):
    ends = {"skip": ["ok", "ok"], "deduped": ["ok"], "deduped_raise": ["error"]}
    with taken(lab, lab.t.skip, "tick"):
        environment = {**os.environ, "LAB": lab.settings}
        subprocess.run([sys.executable, "-c", TICKS, *ends], cwd=ROOT, env=environment, check=True)
        lab.seen("skip", "ok", count=2)
    for task, statuses in ends.items():
        opened = [line["id"] for line in lab.history(task, "in_progress")]
        closed = [(x["id"], x["event"]) for x in lab.history(task) if x["event"] != "in_progress"]
        assert closed == list(zip(opened[-len(statuses) :], statuses, strict=True))
