"""Turns among tenants, priority, costs, quotas and limits that change, on real workers."""

import json
from itertools import accumulate, pairwise

import pytest

from celery_dlock import ConfigurationError, Lock, pause, resume, set_limit
from celery_dlock._admission.lines import Lines
from celery_dlock.backends import Name
from celery_dlock.backends._leases import put, tagged
from celery_dlock.backends._step import Batch, Step
from tests.line.conftest import await_waiters, line_lab, start
from tests.support.lab import outcome, value
from tests.support.lines import parked
from tests.support.waiting import until

pytestmark = pytest.mark.server
TENANTS, BACKLOG = "abcd", 12


def set_number(lab, name, number):
    (lab.folder / f"new-{name}").write_text(json.dumps(number))
    (lab.folder / f"new-{name}").rename(lab.folder / f"number-{name}")


def running(lab, name):
    return len(lab.history(name, "start")) - len(lab.history(name, "end"))


@pytest.mark.parametrize(
    ("task", "shared"),
    [
        ("fair_slot", "slots"),
        ("fair_rate", "rate"),
        ("fair_key", "key"),
        ("tenant_key_slot", "slots"),
        ("tenant_key_rate", "rate"),
        ("tenant_slots", "slots"),
    ],
)
def test_a_newcomer_starts_within_one_round(lab, name, task, shared):
    task, key = getattr(lab.n, task), f"{shared}:{name}"
    pause(key, 600)
    results = [task.delay(name, n, tenant) for tenant in TENANTS for n in range(BACKLOG)]
    await_waiters(lab, key, len(results))
    results.append(task.delay(name, 0, "new"))
    await_waiters(lab, key, len(results))
    resume(key)
    assert all(outcome(each)[0] == "SUCCESS" for each in results)
    order = [line["tenant"] for line in lab.history(name, "start")]
    # At a rate, calls that were woken one after the other can swap on their way to a slot.
    slack = 2 if shared == "rate" else 0
    assert order.index("new") <= len(TENANTS) + slack, order
    for tenant in TENANTS:
        assert order[: 3 * len(TENANTS) + 1 + slack].count(tenant) >= 2, order


@pytest.mark.parametrize("waker_stalls", [False, True])
def test_a_groups_own_calls_go_in_order(lab, name, monkeypatch, waker_stalls):
    if waker_stalls:  # After it has woken the first call, and before the next has joined the line.
        monkeypatch.setattr(Lines, "try_to_advance", lambda *_: None)
    with Lock(key := f"slots:{name}"):
        results = []
        for n in range(8):
            results.append(lab.n.fair_slot.delay(name, n, "ab"[n >= 5]))
            await_waiters(lab, key, n + 1)
    assert [value(each) for each in results] == list(range(8))
    assert lab.labels(name) == [0, 5, 1, 6, 2, 7, 3, 4]


@pytest.mark.parametrize("task", ["slot_and_rate", "tenant_key_slot", "tenant_slots", "fair_slot"])
def test_a_backlog_of_calls_with_one_need_and_no_key_takes_turns_with_a_group(lab, name, task):
    with Lock(key := f"slots:{name}"):
        results = []
        for n in range(15):
            each, tenant = (getattr(lab.n, task), "a") if n < 5 else (lab.n.slot, "b")
            results.append(each.delay(name, n, tenant))
            await_waiters(lab, key, n + 1)
    assert [value(each) for each in results] == list(range(15))
    assert lab.labels(name) == [0, 5, 1, 6, 2, 7, 3, 8, 4, *range(9, 15)]


def test_calls_with_a_key_each_and_calls_with_none_go_in_order(lab, name):
    with Lock(key := f"slots:{name}"):
        results = []
        for n in range(8):
            results.append((lab.n.slot if n in (2, 3, 4) else lab.n.slot_own_key).delay(name, n))
            await_waiters(lab, key, n + 1)
    assert [value(each) for each in results] == lab.labels(name) == list(range(8))


def test_a_tenant_at_its_own_limit_keeps_no_shared_slot_idle(lab, name):
    with Lock(f"key:{name}:a"):
        blocked = [lab.n.tenant_key_slot.delay(name, "a", "a") for _ in range(3)]
        await_waiters(lab, f"slots:{name}", 3)
        assert value(lab.n.tenant_key_slot.delay(name, "b", "b")) == "b"
    assert [value(each) for each in blocked] == ["a"] * 3


def urgent_calls_go_first(lab, name, task, urgent, usual):
    priorities = [usual, usual, urgent, usual, urgent]
    with Lock(key := f"key:{name}"):
        results = []
        for n, priority in enumerate(priorities):
            results.append(task.apply_async((name, n, n % 2), priority=priority))
            await_waiters(lab, key, n + 1)
    assert [value(each) for each in results] == list(range(5))
    return lab.labels(name)


@pytest.mark.parametrize("task", ["key", "both_keys", "all_three"])
def test_on_redis_the_lowest_priority_is_the_most_urgent(lab, name, task):
    assert urgent_calls_go_first(lab, name, getattr(lab.n, task), 0, 6) == [2, 4, 0, 1, 3]


def test_on_rabbitmq_the_highest_is(rabbitmq, tmp_path, name):
    with line_lab(tmp_path, rabbitmq, task_queue_max_priority=10) as lab:
        start(lab, slots=2)
        assert urgent_calls_go_first(lab, name, lab.n.key, 9, None) == [2, 4, 0, 1, 3]


def test_ordered_calls_ignore_priority(lab, name):
    assert urgent_calls_go_first(lab, name, lab.n.ordered, 0, 6) == list(range(5))


def test_a_heavy_call_is_not_starved_by_light_ones(lab, name):
    light = lab.hold(lab.n.weighed, name)
    heavy = lab.n.weighed.delay(name, "heavy", cost=3, seconds=0.05)
    await_waiters(lab, f"slots:{name}", 1)
    later = [lab.n.weighed.delay(name, "light", seconds=0.05) for _ in range(6)]
    await_waiters(lab, f"slots:{name}", 7)
    lab.open(name)
    assert [value(each) for each in (light, heavy, *later)][:2] == ["holder", "heavy"]
    assert lab.labels(name)[:2] == ["holder", "heavy"]
    changes = (x["cost"] * (1 if x["event"] == "start" else -1) for x in lab.history(name))
    assert max(accumulate(changes)) == 3


def test_a_quota_starts_calls_at_once_until_it_is_spent(lab, name):
    results = [lab.n.quota.delay(name, n, cost=2 + n % 3) for n in range(10)]
    assert [value(each) for each in results] == list(range(10))
    starts = lab.history(name, "start")
    # A body notes its start a little after the store has. Each window here is that much shorter.
    spent = [sum(x["cost"] for x in starts if 0 <= x["at"] - a["at"] < 0.8) for a in starts]
    assert 6 < max(spent) <= 10


def test_a_call_counts_as_its_cost_in_starts(lab, name):
    results = [lab.n.costly_rate.delay(name, n, cost=8) for n in range(3)]
    assert [value(each) for each in results] == [0, 1, 2]
    assert all(b["at"] - a["at"] > 0.3 for a, b in pairwise(lab.history(name, "start")))


@pytest.mark.parametrize(("cost", "words"), [(4, ("cost=4", "only 3")), (-1, ("cost=-1",))])
def test_a_bad_cost_fails_only_its_own_call(lab, name, cost, words):
    state, error = outcome(lab.n.weighed.delay(name, cost=cost))
    assert (state, type(error)) == ("FAILURE", ConfigurationError)
    assert all(word in str(error) for word in words)
    assert value(lab.n.weighed.delay(name, "next")) == "next"


@pytest.mark.parametrize("before", [0, 1])
def test_waiters_follow_a_raised_limit(lab, name, before):
    set_number(lab, name, before)
    results = [lab.n.slots_by_file.delay(name, gate=name) for _ in range(5)]
    await_waiters(lab, f"slots:{name}", 5 - before)
    set_number(lab, name, 3)
    results.append(lab.n.slots_by_file.delay(name, gate=name))
    until(lambda: running(lab, name) == 3, what=lab.logs)
    lab.open(name)
    assert all(outcome(each)[0] == "SUCCESS" for each in results)
    assert lab.most_at_once(name) == 3


@pytest.mark.parametrize("others", [0, 8])
def test_a_waiter_whose_copy_has_a_slot_holds_up_no_one(lab, name, others):
    set_number(lab, name, 10)
    pause(key := f"slots:{name}", 600)
    first = lab.n.slots_by_file.delay(name, "first")
    await_waiters(lab, key, 1)
    (waiter,) = parked(lab.backend, key)
    second = lab.n.slots_by_file.delay(name, "second")
    await_waiters(lab, key, 2)
    # Its lease ends last, so a look at the first few holders does not show it.
    owners = [*map(str, range(others)), tagged(waiter.tag, "copy.1")]
    leases = [x for n, owner in enumerate(owners) for x in put(Name(key), owner, "", 600 + n)]
    lab.backend.apply(Step([Batch((), leases)]))
    resume(key)
    assert value(second) == "second"
    assert lab.labels(name) == ["second"]
    lab.backend.release(Name(key), owners[-1])
    assert value(first) == "first"


def test_waiters_follow_a_lowered_limit(lab, name):
    set_number(lab, name, 3)
    pause(key := f"slots:{name}", 600)
    results = [lab.n.slots_by_file.delay(name, seconds=0.03) for _ in range(8)]
    await_waiters(lab, key, 8)
    set_number(lab, name, 1)
    resume(key)
    assert all(outcome(each)[0] == "SUCCESS" for each in results)
    assert lab.most_at_once(name) == 1


def test_a_raised_rate_does_not_wait_out_the_old_interval(lab, name):
    set_number(lab, name, "1/h")
    results = [lab.n.rate_by_file.delay(name) for _ in range(4)]
    await_waiters(lab, f"rate:{name}", 3)
    set_number(lab, name, "20/s")
    results.append(lab.n.rate_by_file.delay(name))
    assert all(outcome(each)[0] == "SUCCESS" for each in results)


def test_waiters_follow_a_quota_that_is_lowered_raised_and_overridden(lab, name):
    set_number(lab, name, 9)
    pause(key := f"quota:{name}", 600)
    results = [lab.n.quota_by_file.delay(name) for _ in range(7)]
    await_waiters(lab, key, 7)

    def have_started(count):
        lab.seen(name, "end", count)
        await_waiters(lab, key, len(results) - count)

    set_number(lab, name, 2)
    resume(key)
    have_started(2)
    set_number(lab, name, 4)
    results.append(lab.n.quota_by_file.delay(name))
    have_started(4)
    set_limit(key, 6)
    have_started(6)


def test_waiters_follow_a_deploy_with_no_new_call(tmp_path, name):
    with line_lab(tmp_path) as lab, Lock(f"key:{name}", ttl=600):
        worker = start(lab, slots=1, pool="solo", environment={"LAB_HURRIES": "1"})
        numbers = {"slots": (0, 1), "rate": ("1/h", "20/s"), "quota": (1, 9)}
        results = [lab.n.deployed.delay(name) for _ in range(2)]
        for kind, (before, _) in numbers.items():
            set_number(lab, kind, before)
            results += [getattr(lab.n, f"{kind}_by_file").delay(kind) for _ in range(3)]
            await_waiters(lab, f"{kind}:{kind}", 2 if before else 3)
        worker.teardown()
        for kind, (_, after) in numbers.items():
            set_number(lab, kind, after)
        start(lab, slots=1, pool="solo", environment={"LAB_HURRIES": "1", "LAB_LIMIT": "3"})
        assert all(outcome(each)[0] == "SUCCESS" for each in results)


def test_an_override_holds_until_it_is_cleared(lab, name):
    set_limit(key := f"slots:{name}", 0)
    results = [lab.n.slot.delay(name, gate=name) for _ in range(5)]
    await_waiters(lab, key, 5)
    set_limit(key, "3")
    until(lambda: running(lab, name) == 3, what=lab.logs)
    with pytest.raises(ConfigurationError, match=r"'5/s'.*Slots"):
        set_limit(key, "5/s")
    set_limit(key, None)
    lab.open(name)
    assert all(outcome(each)[0] == "SUCCESS" for each in results)
    events = [line["event"] for line in lab.history(name)]
    assert events[-4:] == ["start", "end"] * 2


def test_an_override_speeds_a_rate_up_at_once(lab, name):
    set_number(lab, name, "1/h")
    results = [lab.n.rate_by_file.delay(name) for _ in range(4)]
    await_waiters(lab, f"rate:{name}", 3)
    set_limit(f"rate:{name}", "20/s")
    assert all(outcome(each)[0] == "SUCCESS" for each in results)


def test_an_override_does_not_widen_a_tasks_own_key(lab, name):
    set_limit(f"key:{name}", 5)
    results = [lab.n.key.delay(name, seconds=0.03) for _ in range(4)]
    assert all(outcome(each)[0] == "SUCCESS" for each in results)
    assert lab.most_at_once(name) == 1


def test_an_override_outlasts_a_restart_of_every_worker(tmp_path, name):
    with line_lab(tmp_path) as lab:
        worker = start(lab, slots=1, pool="solo")
        set_limit(key := f"slots:{name}", 0)
        worker.teardown()
        start(lab, slots=1, pool="solo")
        result = lab.n.slot.delay(name, "late")
        await_waiters(lab, key, 1)
        set_limit(key, None)
        assert value(result) == "late"
