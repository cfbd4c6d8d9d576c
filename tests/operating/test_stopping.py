"""``lock_stop_on_loss`` on each pool."""

import pytest

from celery_dlock import LockLost
from tests.operating.desk import invoke
from tests.support.lab import Worker, outcome, value
from tests.support.waiting import until

pytestmark = pytest.mark.server
STOPPING = ("--include", "tests.operating.stopping")


@pytest.mark.parametrize("pool", ["prefork", "solo", "gevent", "eventlet"])
def test_a_broken_lock_interrupts_its_body(lab, pool):
    lab.start(*STOPPING, pool=pool, slots=1)
    for way in ["sleep", "receive"] + ["compute"] * (pool in ("prefork", "solo")):
        result = lab.app.send_task("stops", [way])
        until(lambda way=way: f"began to {way}" in lab.logs(), what=lab.logs)
        invoke(lab.app, "break", "stops", "--yes")
        state, error = outcome(result)
        assert (state, type(error)) == ("FAILURE", LockLost)
        assert lab.logs().count(f"cleaned up after {way}") == 1
    assert value(lab.app.send_task("stops", ["end"])) is None


def test_the_threads_pool_refuses_it(lab):
    lab.workers.append(worker := Worker(lab, *STOPPING, pool="threads"))
    assert worker.process.wait(60) != 0
    assert "task stops: lock_stop_on_loss=True: the pool" in worker.logs()
