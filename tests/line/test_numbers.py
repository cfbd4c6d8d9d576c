"""Costs, quotas and overrides with the pytest fixture, whose clock makes them exact."""

from datetime import timedelta

import pytest
from celery import Celery

from celery_dlock import (
    ConfigurationError,
    LockTimeout,
    Quota,
    Rate,
    SingletonTask,
    Slots,
    set_limit,
)
from celery_dlock.testing import dlock  # noqa: F401 (it is a fixture)


@pytest.fixture
def define(dlock):  # noqa: F811
    """Makes a task that returns the store's time at its start."""
    app, clock = Celery("numbers"), dlock._store.clock
    app.conf.task_always_eager = True
    began = clock.now()

    def define(needs, **options):
        def start(cost=1):
            return clock.now() - began

        options = {"lock_key": [], "lock_needs": needs, **options}
        return app.task(start, base=SingletonTask, lazy=False, shared=False, **options)

    return define


def test_no_window_has_more_than_a_quota_and_nearly_all_of_it_is_used(define):
    task = define(lambda cost: [Quota("q", 100, per=10, cost=cost)])
    starts = [(task(cost), cost) for cost in [1, 2, 3, 4] * 100]
    windows = [sum(cost for at, cost in starts if 0 <= at - a < 10) for a, _ in starts]
    assert max(windows) == 100
    assert starts[-1][0] <= 9 * 10 / 0.95


def test_a_quota_of_a_million_a_day_takes_bounded_room(define, dlock):  # noqa: F811
    need = Quota("q", 1_000_000, per=timedelta(days=1))
    task = define([need])
    for _ in range(500):
        task()
        dlock.advance(300)
    assert len(dlock._store.backend._stored[need._need.name].by_id) <= 101


def test_a_plain_number_overrides_a_rate_in_its_own_period(define):
    task = define([Rate("r", "60/m")])
    set_limit("r", 30)
    assert [round(task(), 1) for _ in range(3)] == [0, 2, 4]


@pytest.mark.parametrize("need", [Slots("k", 0), Rate("k", "0/s"), Quota("k", 0, per=1)])
def test_a_limit_of_zero_makes_calls_wait_until_it_is_overridden(define, need):
    task = define([need], lock_max_wait=5)
    with pytest.raises(LockTimeout, match="limit of 'k' is too low"):
        task()
    set_limit("k", "1")
    assert task() == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize(
    ("need", "value"),
    [
        *((Slots("k:{cost}", 2), x) for x in ("5/s", -1, 1.5, 1001, "many", True)),
        *((Rate("k:{cost}", "1/s"), x) for x in ("-1/s", "5/week", "fast")),
        (Quota("k:{cost}", 2, per=1), "5/s"),
    ],
)
def test_a_wrong_override_is_refused_by_name(define, need, value):
    task = define([need])
    with pytest.raises(ConfigurationError, match=f"'k:1'={value!r}"):
        set_limit("k:1", value)
    assert task() < 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Slots("k", 2, cost=3), r"cost=3: .* only 2"),
        (lambda: Quota("k", 2, per=1, cost=3), r"cost=3: .* only 2"),
        (lambda: Rate("k", "1/h", cost=10**6), "cost=1000000"),
        (lambda: Rate("k", "1/s", cost=-1), "cost=-1"),
        (lambda: Quota("k", 2, per=0), "per=0"),
        (lambda: Quota("k", 2, per=1, cost=0.5), r"cost=0\.5"),
    ],
)
def test_a_bad_number_is_refused_by_name(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


@pytest.mark.parametrize(
    "options",
    [
        {"lock_needs": None, "lock_key": None, "lock_fair_by": "{cost}"},
        {"lock_fair_by": "{tenant}"},
        {"lock_fair_by": 7},
    ],
)
def test_groups_that_could_take_no_turns_are_refused(define, options):
    with pytest.raises(ConfigurationError, match="lock_fair_by"):
        define([Slots("k", 1)], **options)
