"""Several keys, `Lock` and tasks wait in one line."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_dlock import Lock
from tests.support.lab import value
from tests.support.lines import waiting
from tests.support.waiting import until

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def broker():
    return None


def in_line(lab, name):
    return len(waiting(lab.backend, f"res:{name}"))


def test_a_call_with_two_keys_is_not_overtaken_on_either(lab, name):
    a, b = f"{name}a", f"{name}b"
    with Lock(f"res:{b}"):
        with Lock(f"res:{a}"):
            transfer = lab.t.queue_both.delay(a, "transfer", other=b)
            until(lambda: in_line(lab, a))
            later = [lab.park(lab.t.queue, key, "later") for key in (a, b)]
        assert (in_line(lab, a), in_line(lab, b)) == (2, 2)
        assert lab.t.queue.holders(a) == []  # It waits with no lease, and `a` is kept idle for it.
    for result in transfer, *later:
        value(result)
    first = lab.seen(a, "end")
    assert first["label"] == "transfer"
    assert lab.seen(b)["at"] > first["at"]
    assert in_line(lab, a) == in_line(lab, b) == 0


def test_transfers_between_busy_accounts_never_deadlock_or_overlap(lab, name):
    accounts = [f"{name}{n}" for n in range(3)]
    pairs = [(a, b) for a in accounts for b in accounts] * 5
    results = [lab.t.queue_both.delay(a, b, other=b, seconds=0.005) for a, b in pairs]
    assert [value(result) for result in results] == [b for _, b in pairs]
    events = sorted((x for a in accounts for x in lab.history(a)), key=lambda x: x["at"])
    assert len(events) == 2 * len(pairs)
    busy = set()
    for event in events:
        keys = {event["name"], event["label"]}
        assert event["event"] == "end" or not keys & busy
        busy ^= keys


def test_a_lock_takes_its_turn_among_tasks(lab, name):
    def locked():
        with Lock(f"res:{name}", backend=lab.backend):
            return lab.labels(name)

    lab.hold(lab.t.queue, name)
    lab.park(lab.t.queue, name, "before")
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(locked)
        until(lambda: in_line(lab, name) == 2)
        after = lab.park(lab.t.queue, name, "after")
        lab.open(name)
    assert (seen.result(), value(after)) == (["holder", "before"], "after")


def test_a_lock_whose_process_dies_leaves_the_line(lab, name):
    url = lab.config["result_backend"]
    script = f"""
from celery_dlock import Lock
from celery_dlock.backends import open_backend
Lock("res:{name}", backend=open_backend("{url}", prefix="{lab.queue}")).acquire()
"""
    with Lock(f"res:{name}"), subprocess.Popen([sys.executable, "-c", script]) as waiter:
        try:
            until(lambda: in_line(lab, name))
            behind = lab.park(lab.t.queue, name, "behind")
        finally:
            waiter.kill()
    assert value(behind) == "behind"


def test_a_lock_inside_a_lock_passes_a_call_that_waits_for_the_outer_one(lab, name):
    a, b = f"{name}a", f"{name}b"
    with Lock(f"res:{b}"):
        with Lock(f"res:{a}"):
            transfer = lab.t.queue_both.delay(a, "transfer", other=b)
            until(lambda: in_line(lab, a))
        with Lock(f"res:{a}", wait=30):
            assert lab.history(a) == []
    assert value(transfer) == "transfer"
