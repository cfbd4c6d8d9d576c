"""The record relies on ``replacing`` and on ``remaining``, which each store has in its own way."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from celery_dlock._celery.app import find_courier
from celery_dlock._celery.beat import record
from celery_dlock._core.holders import Caller
from celery_dlock._process.runtime import runtime
from tests.support.redis_sets import Redlock, Single
from tests.support.stores import PATIENT, STORES

SERVERS = {"redis": Single, "redlock": Redlock}
SERVERS |= {name: STORES[name] for name in ("postgresql", "consul")}


@pytest.mark.parametrize(
    "kind", ["sqlite", *(pytest.param(name, marks=pytest.mark.server) for name in SERVERS)]
)
def test_a_record_is_replaced_only_by_one_who_has_read_it(kind, tmp_path):
    file = SimpleNamespace(url=f"sqlite:///{tmp_path}/locks", options={})
    with SERVERS.get(kind, lambda: nullcontext(file))() as server:
        store = runtime.store_at(server.url, server.options | PATIENT, "beat", find_courier)
        tick = record.Tick("résumé %s *", at=1.5, lifetime=4 * 366 * 86400.0)

        def write(version, replacing):
            terms = {"version": version, "replacing": replacing}
            return record.write(store, "key", tick, Caller("report", version), **terms)

        began = time.monotonic()
        assert write("first", "")
        assert not write("late", "")
        assert write("second", "first")
        assert not write("late", "first")
        last = record.read(store, "key")
        assert (last.tick, last.version, last.sender.pid) == (tick, "second", os.getpid())
        age = record.read(store, "key").age
        assert age <= time.monotonic() - began + 2 * store.capabilities.clock_step
