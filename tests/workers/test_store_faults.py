"""A real worker on a Redis that limits its user, is full, or has a record that can't be read."""

import time
from contextlib import ExitStack

import pytest

from tests.support.lab import value
from tests.support.redis_sets import limit_user
from tests.support.servers import Redis
from tests.support.waiting import until
from tests.workers.conftest import open_lab

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with ExitStack() as stack:
        store = stack.enter_context(Redis())
        url = limit_user([store], store.url, "~*", "+@all", "-@dangerous")
        lab = open_lab(stack, tmp_path_factory.mktemp("lab"), None, dlock_backend_url=url)
        lab.store = store.client
        lab.start(pool="threads")  # One process, so its leases share a renewal.
        yield lab


def outlast_the_lease(lab, name):
    ends = time.monotonic() + lab.t.skip_brief.holders(name)[0].expires_in
    until(lambda: time.monotonic() > ends + 0.5)


def record_of(lab, task, name):
    return f"{lab.queue}:lease:lock:{task.keys_for(name)[0]}"


def test_without_info_the_sweep_wakes_the_waiter_of_a_holder_that_is_gone(lab, name):
    lab.hold(lab.t.queue, name)
    waiter = lab.park(lab.t.queue, name, "waiter")
    lab.store.delete(record_of(lab, lab.t.queue, name))  # As its TTL does when a holder dies.
    assert value(waiter) == "waiter"
    lab.open(name)


def test_a_task_keeps_its_lease_while_redis_is_full(lab, name):
    lab.hold(lab.t.skip_brief, name)
    lab.store.config_set("maxmemory", 1)
    try:
        outlast_the_lease(lab, name)
        lab.open(name)
        assert lab.seen(name, "end")["lost"] is False
        until(lambda: lab.t.skip_brief.holders(name) == [])
    finally:
        lab.store.config_set("maxmemory", 0)


def test_a_task_keeps_its_lease_beside_a_record_that_cannot_be_read(lab, name):
    damaged = f"damaged{name}"
    for each in damaged, name:
        lab.hold(lab.t.skip_brief, each)
    lab.store.set(record_of(lab, lab.t.skip_brief, damaged), "{not json")
    outlast_the_lease(lab, name)
    lab.open(name)
    lab.open(damaged)
    assert lab.seen(name, "end")["lost"] is False
    assert f"key {lab.t.skip_brief.keys_for(damaged)[0]!r} in redis://" in lab.logs()
