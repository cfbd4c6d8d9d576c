"""The command on costs, quotas, priority, groups and limits that change."""

import re

import pytest

from celery_dlock import Quota, Rate, Slots
from tests.support.waiting import until


@pytest.fixture
def desk(parking_desk):
    return parking_desk


def needing(desk, needs, **options):
    return desk.define("job", lock_key=[], lock_needs=needs, **options)


def waiters(desk, key):
    return [x["task_id"] for x in desk.json("show", key)[0]["waiters"]]


def test_a_quota_says_what_is_spent_and_what_a_call_costs(desk):
    job = needing(desk, lambda n: [Quota("tokens", 100, per=3600, cost=n)])
    _, late = job.delay(70), job.delay(40)
    desk.work()
    assert [(x["key"], x["kind"], x["waiting"]) for x in desk.json("list")] == [
        ("tokens", "quota", 1)
    ]
    output = desk.run("show", "tokens")
    assert "cost 40" in output
    assert "Limit:\n    70 of 100 taken in the last 1h00m" in output
    expected = "Needs 40 of quota tokens (100 in 1h00m): place 1 of 1\n    70 of 100 are taken"
    assert expected in desk.run("show", late.id)


def test_a_limit_of_zero_is_named_as_the_cause(desk):
    result = needing(desk, [Slots("gpu", 0)]).delay()
    desk.work()
    assert "Its limit is 0\n" in desk.run("show", result.id)
    assert "0 of 0 taken, so no call starts" in desk.run("show", "gpu")
    assert "the limit of gpu is 0" in desk.run("check")


@pytest.mark.parametrize("need", [Slots("api", 5), Rate("api", "5/s"), Quota("api", 5, per=60)])
def test_an_override_holds_calls_back_and_is_shown_until_it_is_cleared(desk, need):
    job = needing(desk, [need])
    assert desk.run("limit", "api", "0") == "The limit of api is 0, until `dlock limit --clear`.\n"
    result = job.delay()
    desk.work()
    assert "Its limit is 0, by an override" in desk.run("show", result.id)
    assert "Override:\n    0, set at 20" in desk.run("show", "api")
    for command in "list", "check":
        assert "the limit of api is overridden: 0" in desk.run(command)
    assert "has ended" in desk.run("limit", "api", "--clear")
    # A call that is late for its start at a rate waits for the next one.
    until(lambda: desk.work() and result.state == "SUCCESS")
    assert "had no override" in desk.run("limit", "api", "--clear")


def test_limit_names_what_is_wrong_with_its_arguments(desk):
    needing(desk, [Slots("gpu", 2), Rate("api", "1/s")])
    assert "either a VALUE or --clear" in desk.run("limit", "gpu", status=2)
    assert "either a VALUE or --clear" in desk.run("limit", "gpu", "1", "--clear", status=2)
    assert "give a whole number" in desk.run("limit", "gpu", "5/s", status=1)
    assert "is a task, and not a key" in desk.run("limit", "job", "1", status=1)
    assert "no task lists this key" in desk.run("limit", "res:a", "2")
    desk.run("limit", "api", "30/m")
    assert "30/m, set at" in desk.run("show", "api")


def test_waiters_are_shown_as_they_will_go_by_priority_and_group(desk):
    job = needing(desk, [Slots("gpu", 1)], lock_fair_by=lambda tenant: tenant)
    desk.occupy("gpu")
    sent = [job.delay(tenant) for tenant in "aaaaaaabb"] + [job.apply_async(["c"], priority=5)]
    desk.work()
    assert desk.json("list")[0]["waiting"] == 10
    shown = waiters(desk, "gpu")
    assert shown[:5] == [sent[n].id for n in (9, 0, 7, 1, 8)]
    assert re.search(r"1\. job.*priority 5, group \w{6}\n", desk.run("show", "gpu"))
    assert "Needs key gpu: place 5 of 10" in desk.run("show", sent[8].id)
    desk.run("break", "gpu", "--yes")
    assert desk.work() == shown


def test_a_backlog_is_counted_at_the_need_that_holds_it_up(desk):
    job = needing(desk, [Slots("api", 1), Slots("db", 1)])
    desk.occupy("api")
    results = [job.delay(n) for n in range(8)]
    desk.work()
    assert [(row["key"], row["waiting"]) for row in desk.json("list")] == [("api", 8)]
    output = desk.run("show", results[-1].id)
    assert "Needs key api: place 8 of 8" in output
    assert "Needs key db: free" in output
