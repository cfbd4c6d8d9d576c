"""Each way to treat a duplicate, once on each of the other stores."""

from contextlib import ExitStack

import pytest

from celery_dlock import Lock, exclusive
from tests.duplicates.conftest import INCLUDE, opened
from tests.support.coordinators import Consul, ZooKeeper
from tests.support.databases import MariaDB, PostgreSQL
from tests.support.lab import outcome, value
from tests.unit.helpers import held_elsewhere

pytestmark = pytest.mark.server


@pytest.fixture(scope="module", params=["sqlite", PostgreSQL, MariaDB, ZooKeeper, Consul])
def lab(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with ExitStack() as stack:
        url = f"sqlite:///{folder}/db"
        if request.param != "sqlite":
            url = stack.enter_context(request.param()).url
        lab = stack.enter_context(opened(folder, dlock_backend_url=url))
        lab.start(INCLUDE, slots=2)
        yield lab


def test_remember(lab, name):
    assert value(lab.n.remember.delay(name, "first")) == "first"
    assert outcome(lab.n.remember.delay(name, "second"))[0] == "REVOKED"


def test_cancel(lab, name):
    old = lab.hold(lab.n.cancel, name)
    assert (value(lab.n.cancel.delay(name, "new")), outcome(old)[0]) == ("new", "REVOKED")


def test_collect(lab, name):
    with Lock(lab.n.collect.keys_for(name)[0]):
        calls = [lab.n.collect.delay(name, [n]) for n in range(110)]
    assert value(calls[0]) == value(calls[-1]) == list(range(110))
    assert value(lab.n.collect.delay(name, ["next"])) == ["next"]
    calls = [lab.n.collect_until_full.delay(name, [n]) for n in range(5)]
    assert value(calls[0]) == list(range(5))


def test_a_limit_of_workflows(lab, name):
    steps = lab.t.plain.si(gate=name) | lab.t.echo.si("done")
    with held_elsewhere(name, limit=2, backend=lab.backend):
        first = exclusive(steps, name, limit=2, on_conflict="queue").delay()
        lab.logged(first, "ignored")
        assert outcome(exclusive(steps, name, limit=2).delay())[0] == "REVOKED"
        lab.open(name)
        assert value(first) == "done"
