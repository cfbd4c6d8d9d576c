"""Needs as they are declared, and in eager mode, where time is simulated."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import pairwise

import pytest

from celery_dlock import ConfigurationError, Lock, LockTimeout, Rate, Shared, Slots, pause, resume
from celery_dlock.backends import Name, open_backend
from celery_dlock.testing import dlock  # noqa: F401
from tests.support import lines
from tests.support.waiting import until
from tests.unit.helpers import define, held_elsewhere, is_free


@pytest.fixture
def now(dlock):  # noqa: F811
    return dlock._store.clock.now


def needing(app, needs, body=lambda a=None, b=2: a, **options):
    return define(app, body, **{"lock_key": [], "lock_needs": needs, **options})


def gaps(task, starts, calls):
    for _ in range(calls):
        task()
    return pytest.approx([later - earlier for earlier, later in pairwise(starts)], abs=0.003)


@pytest.mark.parametrize(
    ("rate", "interval"),
    [
        (Rate("k", "5/s"), 0.2),
        (Rate("k", " 120 / M "), 0.5),
        (Rate("k", "0.5/h"), 7200),
        (Rate("k", 4), 0.25),
        (Rate("k", "3", per="6"), 2),
        (Rate("k", 2, per=timedelta(days=1)), 43200),
    ],
)
def test_starts_are_evenly_spaced(app, now, rate, interval):
    starts = []
    task = needing(app, [rate], lambda: starts.append(now()), lock_ttl=3600)
    assert gaps(task, starts, 3) == [interval] * 2


def test_a_burst_starts_together(app, now):
    starts = []
    task = needing(app, [Rate("k", "1/s", burst=3)], lambda: starts.append(now()))
    assert gaps(task, starts, 5) == [0, 0, 1, 1]


def test_the_slower_of_two_rates_decides(app, now):
    starts = []
    task = needing(app, [Rate("a", "1/s"), Rate("b", "30/m")], lambda: starts.append(now()))
    assert gaps(task, starts, 3) == [2, 2]


def test_a_call_waits_out_a_pause_but_no_longer_than_lock_max_wait(app, now):
    patient = define(app, lambda: now(), lock_key="k", on_conflict="skip")
    began = now()
    pause("k", 100)
    assert not is_free("k")
    with pytest.raises(LockTimeout, match="paused"):
        needing(app, [Shared("k")], lock_max_wait=5)()
    assert patient() - began == pytest.approx(100, abs=0.05)
    pause("k", 100)
    resume("k")
    assert is_free("k")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Rate("k", -1), "not below zero"),
        (lambda: Rate("k", "-1/s"), "not below zero"),
        (lambda: Rate("k", "fast"), "give a number"),
        (lambda: Rate("k", True), "give a number"),
        (lambda: Rate("k", "inf"), "give a number"),
        (lambda: Rate("k", 10_001), "at most 10,000"),
        (lambda: Rate("k", "5/week"), "s, m or h"),
        (lambda: Rate("k", "5/s", per=2), "has a unit already"),
        (lambda: Rate("k", 5, burst=0), "burst=0"),
        (lambda: Slots("k", -1), "n=-1"),
        (lambda: Shared(""), "not empty"),
        (lambda: Lock("k", shared=True, limit=2), "no limit"),
        (lambda: pause("k", -1), "seconds=-1"),
    ],
)
def test_a_wrong_value_is_refused(app, declare, message):
    with pytest.raises(ConfigurationError, match=message):
        declare()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lock_needs": None}, "give lock_needs too"),
        ({"lock_needs": ["k"]}, "list of Shared"),
        ({"lock_needs": [Shared("{c}")]}, "lock_needs=.*no parameter"),
        ({"lock_needs": [Shared("k"), Slots("k", 2)]}, "two ways"),
        ({"lock_key": "k", "on_conflict": "queue"}, "one way only"),
        ({"lock_needs": list}, "must take the task's arguments"),
        ({"lock_min_hold": 5}, "own key"),
        ({"on_conflict": "coalesce"}, "own key"),
        ({"lock_key": "l", "on_conflict": "retry", "lock_ordered": True}, 'needs "queue"'),
        ({"lock_key": "l", "on_conflict": "queue", "lock_ordered": 1, "lock_limit": 2}, "limit=1"),
    ],
)
def test_a_task_with_wrong_needs_is_refused(app, options, message):
    with pytest.raises(ConfigurationError, match=message):
        needing(app, [Shared("k")], **options)


def test_a_call_that_asks_for_one_key_in_two_ways_is_not_sent(app):
    task = needing(app, [Shared("k:{b}")], lock_key="k:{a}", on_conflict="queue")
    with pytest.raises(ConfigurationError, match="'k:1' is asked for in two ways"):
        task.delay(1, 1)


@pytest.mark.parametrize("a", ["acme", "{b}", "x{", "{x}"])
def test_a_function_may_return_a_template_and_an_argument_stays_text(app, a):
    def keys(self, a, b=2):
        return list(self.lease.fences)

    task = needing(app, lambda a, b: [Shared(f"f:{a}"), Shared("t:{a}")], keys, bind=True)
    assert task(a) == [f"f:{a}", f"t:{a}"]


def test_a_writer_keeps_its_fence_and_a_reader_has_none(app):
    def fence(self):
        return self.lease.key, self.lease.fence

    writer = needing(app, [Slots("a", 2)], fence, bind=True, lock_key="k", on_conflict="queue")
    assert writer()[0] == "k"
    with pytest.raises(ConfigurationError, match="no key of its own"):
        needing(app, [Shared("k")], fence, bind=True)()


def test_a_store_with_no_waitlist_refuses_needs(app):
    app.conf.dlock_backend_url = "redlock://127.0.0.1:1,127.0.0.1:2,127.0.0.1:3"
    uses = needing(app, [Shared("k")]), lambda: pause("k", 1), Lock("k", shared=True).acquire
    for use, option in zip(uses, ("lock_needs", "pause", "shared"), strict=True):
        with pytest.raises(ConfigurationError, match=f"{option}.*redlock://.* has no waitlist"):
            use()


def test_readers_share_and_cannot_become_writers(app):
    with held_elsewhere("k", shared=True), Lock("k", shared=True, wait=0):
        assert (is_free("k"), is_free("k", limit=5)) == (False, False)
        with pytest.raises(ConfigurationError, match="held as a reader"):
            Lock("k").acquire()
    with Lock("k"), Lock("k", shared=True, wait=0):
        assert not is_free("k", shared=True)


@pytest.mark.parametrize("store", ["memory", "sqlite"])
def test_locks_get_the_key_in_the_order_in_which_they_came(store, tmp_path):
    backend = open_backend("memory://" if store == "memory" else f"sqlite:///{tmp_path}/db")
    order = []

    def locked(n):
        with Lock("k", backend=backend, shared=n == 2):
            order.append(n)

    with ThreadPoolExecutor(5) as threads, Lock("k", backend=backend):
        for n in range(5):
            threads.submit(locked, n)
            until(lambda n=n: len(lines.waiting(backend, "k")) > n)
    assert order == list(range(5))
    assert (lines.stored(backend), backend.inspect(Name("k"))) == ([], [])


def test_a_lock_that_gives_up_leaves_the_line():
    backend = open_backend("memory://")
    with held_elsewhere("k", backend=backend):
        assert not Lock("k", backend=backend).acquire(timeout=0.05)
        assert lines.stored(backend) == []
