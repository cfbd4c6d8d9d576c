"""What a call costs the store, from ``delay()`` to its end."""

import statistics
from contextlib import ExitStack

import pytest

from tests.line.conftest import await_waiters, line_lab, start
from tests.line.tasks import record_requests
from tests.support.databases import MariaDB, PostgreSQL
from tests.support.lab import value

pytestmark = pytest.mark.server
CALLS = 12


@pytest.fixture(scope="module", params=["redis", PostgreSQL, MariaDB])
def module_lab(request, tmp_path_factory):
    with ExitStack() as stack:
        config = {}
        if request.param != "redis":
            config["dlock_backend_url"] = stack.enter_context(request.param()).url
        lab = stack.enter_context(line_lab(tmp_path_factory.mktemp("lab"), **config))
        record_requests(lab.backend, lab.folder, looks=False)
        start(lab, slots=2, environment={"LAB_COUNTS": "1"})
        yield lab


def requests(lab):
    return len(lab.history("store"))


def run_alone(lab, task, name):
    """Returns the requests of one call. An ordered one releases its key after its result."""
    before = requests(lab)
    result = task.delay(name)
    value(result)
    lab.logged(result, "succeeded")
    return requests(lab) - before


@pytest.mark.parametrize(("task", "most"), [("key", 2), ("all_three", 2), ("ordered", 3)])
def test_a_free_key(lab, name, task, most):
    counts = [run_alone(lab, getattr(lab.n, task), name) for _ in range(CALLS)]
    assert statistics.median(counts) <= most, counts


@pytest.mark.parametrize(
    ("task", "key", "most", "idle"),
    [
        ("key", "key", 4, 1),
        ("ordered", "key", 4, 1),
        ("slot", "slots", 5, 2),
        ("slot_own_key", "slots", 5, 2),
        ("all_three", "key", 7, 2),
    ],
)
def test_a_call_that_waits(lab, name, task, key, most, idle):
    task = getattr(lab.n, task)
    holder = lab.hold(task, name)
    before = requests(lab)
    results = [task.delay(name, n, seconds=0.03) for n in range(CALLS)]
    await_waiters(lab, f"{key}:{name}", CALLS)
    lab.open(name)
    assert [value(each) for each in (holder, *results)] == ["holder", *range(CALLS)]
    # The holder's release, and its look at a line that was empty when it started.
    assert requests(lab) - before <= most * CALLS + 4

    sent = [line["at"] for line in lab.history("store")]
    ends, starts = lab.history(name, "end"), lab.history(name, "start")[1:]
    gaps = [sum(a["at"] < at < b["at"] for at in sent) for a, b in zip(ends, starts, strict=False)]
    assert statistics.median(gaps) <= idle, gaps
