"""Many holders, many waiters, large messages and a full store, on real workers."""

import pytest

from celery_dlock import Lock
from tests.line.conftest import await_waiters, line_lab, start
from tests.support.lab import value
from tests.support.servers import Redis

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def store():
    """Apart from the broker, so that its traffic is all ours."""
    with Redis("--maxmemory", "32mb", "--maxmemory-policy", "volatile-lru") as server:
        server.client.config_set("save", "3600 1")
        yield server


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory, store):
    with line_lab(tmp_path_factory.mktemp("lab"), dlock_backend_url=store.url) as lab:
        start(lab, slots=200, pool="gevent")
        yield lab


def traffic(store):
    stats = store.client.info("stats")
    return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]


def test_many_readers_outlast_their_ttl_together(lab, name):
    results = [lab.n.reader.delay(name, n, seconds=4) for n in range(200)]
    lab.seen(name, count=200)
    writer = lab.n.key.delay(name, "writer")
    assert [value(each) for each in (*results, writer)] == [*range(200), "writer"]
    assert [line["label"] for line in lab.history(name)[-2:]] == ["writer"] * 2


def test_a_writer_releases_many_readers_for_the_same_cost_each_as_a_few(lab, store, name):
    def bytes_for_each(count):
        with Lock(key := f"key:{name}{count}"):
            for _ in range(count):
                lab.n.reader.delay(f"{name}{count}")
            await_waiters(lab, key, count)
            before = traffic(store)
        lab.seen(f"{name}{count}", "end", count)
        return (traffic(store) - before) / count

    assert bytes_for_each(200) < 3 * bytes_for_each(10)


def test_parking_moves_no_other_waiters_message(lab, store, name):
    def park():
        result = lab.n.all_three.delay(name, load="x" * 100_000)
        lab.logged(result, "parked")
        return result

    with Lock(f"slots:{name}"):
        results = [park() for _ in range(20)]
        before = traffic(store)
        results += [park() for _ in range(5)]
        assert (traffic(store) - before) / 5 < 200_000
    assert [value(each) for each in results] == [None] * 25


def test_a_full_redis_evicts_neither_a_holder_nor_its_waiters(lab, store, name):
    results = [lab.hold(lab.n.brief_key, name, seconds=2)]
    results += [lab.park(lab.n.brief_key, name, n) for n in range(3)]
    for number in range(100):
        store.client.set(f"cache{number}", "x" * 500_000, ex=600)
    assert store.client.info("stats")["evicted_keys"] > 30
    lab.open(name)
    assert [value(each) for each in results] == lab.labels(name) == ["holder", 0, 1, 2]
    assert lab.most_at_once(name) == 1
