"""Steady streams and long lines, with no fault: who gets a turn, and at what cost."""

import random

import pytest

from celery_dlock._admission.lines import Lines
from celery_dlock._admission.link import Link
from celery_dlock._admission.sweep import Sweep
from tests.simulation.checks import check
from tests.simulation.faults import Seeded
from tests.simulation.history import Call, Case, Override, stream
from tests.simulation.tasks import QUOTAS, RATES, TTL

pytestmark = pytest.mark.slow


def play(stage, calls, **terms):
    case = Case(
        calls, **{"workers": 3, "slots": 3, "transit": (0, 0.002), "sweeps": False, **terms}
    )
    check(world := stage.play(case, Seeded(random.Random(0), set(), jitter=1e-6)))
    return world


def waited(call):
    return call.runs[0].start - call.at


#: A call, and the streams that keep each of its needs busy for over 4 s.
RIVALS = {
    "transfer": lambda: (
        stream("queue", 40, 0.1, seconds=0.11) + stream("queue", 40, 0.1, seconds=0.13, a="y")
    ),
    "queue": lambda: stream("reader", 40, 0.1, seconds=0.25),
    "key-slow-rate": lambda: (
        stream("queue", 25, 0.17, seconds=0.198) + stream("slow-rate", 25, 0.17)
    ),
    "two-rates": lambda: stream("burst", 25, 0.15) + stream("slow-rate", 25, 0.17),
}


@pytest.mark.parametrize("at", [0.52, 0.6, 0.68])
@pytest.mark.parametrize("kind", RIVALS)
def test_a_call_is_served_though_all_that_it_needs_is_always_busy(stage, kind, at):
    play(stage, [call := Call(kind, at), *RIVALS[kind]()])
    assert waited(call) < 1.2


@pytest.mark.parametrize("kind", ["slots", "key-rate"])
def test_a_tenants_backlog_delays_no_other_tenant(stage, kind):
    play(stage, [call := Call(kind, 0.3, a="z"), *stream(kind, 20, 0.001, seconds=0.2)])
    assert waited(call) < 0.06


def use_of_rate(stage, kind, **terms):
    """Once the backlog is in line. `check` sees that the rate is never exceeded."""
    play(stage, calls := stream(kind, 100, 0.001, seconds=0.001), slots=24, **terms)
    starts = sorted(call.runs[0].start for call in calls)[-51:]
    return 50 * RATES[calls[0].kind.rates[0]][0] / (starts[-1] - starts[0])


@pytest.mark.parametrize("distance", [0, 0.005, 0.02, 0.05])
@pytest.mark.parametrize("kind", ["rate", "fast-rate", "fair-rate"])
def test_a_backlog_uses_its_rate_wherever_the_store_is(stage, kind, distance):
    use = use_of_rate(stage, kind, distance=distance, direct=True, prefork=True)
    assert 1.05 > use > (0.9 if distance else 0.95)


def test_a_rate_is_not_used_if_no_waiter_is_woken_ahead_of_its_start(stage, monkeypatch):
    monkeypatch.setattr(Link, "lead", 0.0)
    assert use_of_rate(stage, "rate", distance=0.05) < 0.9


@pytest.mark.parametrize("distance", [0, 0.05])
@pytest.mark.parametrize("kind", ["fair-key", "fair-slots", "fair-rate", "fair-slots-rate"])
def test_a_new_tenant_starts_within_one_round(stage, kind, distance):
    backlog = [Call(kind, n / 1000, "wxy"[n % 3], seconds=0.1) for n in range(45)]
    play(stage, [call := Call(kind, 1.0, a="z"), *backlog], distance=distance)
    assert sum(call.parked < other.woken < call.woken for other in backlog) <= 3
    assert call.woken < max(other.woken for other in backlog)


@pytest.mark.parametrize(
    ("kind", "key", "value", "last"),
    [("light", "gpu", 9, 2.0), ("slow-rate", "sms", 100, 1.0), ("quota", "tokens", 50, 1.5)],
)
def test_a_raised_limit_reaches_the_calls_that_wait(stage, kind, key, value, last):
    calls = stream(kind, 27, 0.001, seconds=0.5 if kind == "light" else 0.01)
    play(stage, calls, overrides=[Override(key, 0.3, value, 10)], distance=0.02, slots=4)
    assert max(call.runs[0].start for call in calls) < last


def test_a_fast_rate_is_used_behind_a_slow_broker(stage):
    assert use_of_rate(stage, "fast-rate", transit=(0.15, 0.15)) > 0.95


def test_prompt_waiters_keep_a_fast_rate_against_a_flood_of_new_calls(stage):
    play(stage, calls := stream("fast-rate", 200, 0.002, seconds=0.001))
    assert calls[19].runs[0].start < 0.22
    assert sum(waited(call) < 0.05 for call in calls[20:]) <= 3


@pytest.mark.parametrize("kind", ["queue", "three", "coalesce", "transfer", "export", "key-rate"])
def test_a_longer_line_costs_a_call_no_more_and_leaves_nothing_behind(stage, kind):
    def steps_for_a_call(count):
        dice = random.Random(0)
        world = play(stage, [Call(kind, n / 2000, *dice.sample("xyz", 2)) for n in range(count)])
        assert world.broker.published <= 2 * count
        assert all(name.facet != "lock" for name, _ in world.store.scan())
        world.scheduler.time += world.tasks[kind]._dlock.results.marker_lifetime + 7201
        assert not list(world.store.scan())
        return world.steps / count

    assert steps_for_a_call(80) < 1.4 * steps_for_a_call(20)


def test_a_waiter_behind_a_slow_broker_is_not_starved_by_new_arrivals(stage):
    calls = stream("queue", 5, 0.001) + stream("queue", 95, TTL / 4)
    world = play(stage, calls, transit=(5 * TTL, 5 * TTL), sweeps=True)
    assert max(call.runs[0].start for call in calls[:5]) < calls[-1].at
    assert world.broker.published <= 4 * len(calls)  # Each late turn is followed by one copy.


def test_a_backlog_uses_its_quota(stage):
    play(stage, calls := stream("quota", 37, 0.001))
    starts, (units, period) = sorted(call.runs[0].start for call in calls), QUOTAS["tokens"]
    assert 36 / units * period / (starts[-1] - starts[0]) > 0.95


def counting(monkeypatch, owner, name, weigh):
    counts, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (counts.append(weigh(*args)), real(*args))[1])
    return counts


@pytest.mark.parametrize("kind", ["fair-slots", "fair-rate"])
def test_the_sweep_looks_at_a_tenant_only_as_it_begins_to_wait(stage, kind, monkeypatch):
    looked = counting(monkeypatch, Sweep, "_look_at_lines", lambda _, rows: len(rows))
    backlog = [Call(kind, n / 1000, f"t{n % 30}", seconds=0.2) for n in range(150)]
    play(stage, backlog, sweeps=True, direct=True)
    assert 0 < sum(looked) < 2 * 30


@pytest.mark.parametrize(
    ("kind", "key", "most"), [("light", "gpu", 3), ("fair-slots", "db", 5), ("slots", "db", 5)]
)
def test_holders_that_release_together_leave_the_line_to_one_of_them(
    stage, monkeypatch, kind, key, most
):
    moves = counting(monkeypatch, Lines, "carry_out", lambda _, plan, *__: len(plan.moves))
    dice = random.Random(0)
    backlog = [
        Call(kind, n / 10_000, f"t{n % 150}", seconds=dice.uniform(0.02, 0.1)) for n in range(450)
    ]
    wide = [Override(key, 0, 40, 100)]
    play(stage, backlog, workers=6, slots=10, distance=0.02, direct=True, overrides=wide)
    assert 0 < sum(moves) < most * len(backlog)


def test_a_holder_that_has_left_the_line_to_another_takes_over_if_none_comes(stage, monkeypatch):
    monkeypatch.setattr(Lines, "reconsider", lambda *_: None)  # Its process has died.
    holders = [Call("light", seconds=seconds) for seconds in (0.5, 1.5, 1.5, 1.5)]
    waiters = [Call("light", 0.1) for _ in range(8)]
    play(stage, holders + waiters, slots=4, overrides=[Override("gpu", 0.3, 12, 100)])
    assert all(0.5 < call.runs[0].start < 0.7 for call in waiters)
