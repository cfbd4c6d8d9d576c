"""A call leaves nothing behind, even if no result backend says that it has ended."""

import pytest

from celery_dlock import Lock
from tests.support.lab import Lab
from tests.support.servers import Redis
from tests.support.waiting import until

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Redis() as server, Lab(tmp_path_factory.mktemp("lab"), server.url, None) as lab:
        lab.start(slots=1)
        yield lab


@pytest.mark.parametrize("other", ["fail early", "retry early"])
@pytest.mark.parametrize("task", ["deduped_wary", "deduped_queue_wary", "ordered_wary"])
def test_a_call_that_before_start_ends_holds_up_no_later_one(lab, name, task, other):
    task = getattr(lab.t, task)
    first = task.delay(name, "first", other=other)
    lab.logged(first, "raised" if other == "fail early" else "succeeded")
    lab.logged(lab.t.echo.delay("after it"), "succeeded")
    lab.logged(task.delay(name, "next"), "succeeded")
    assert lab.labels(name) == ["first"] * (other == "retry early") + ["next"]


def test_a_lock_that_a_task_forgets_is_released(lab, name):
    result = lab.t.skip.delay(name, how="forget_a_lock")
    lab.logged(result, f"left no reference to <Lock 'forgotten:{name}'>")
    until(lambda: not Lock(f"forgotten:{name}", backend=lab.backend).holders())
