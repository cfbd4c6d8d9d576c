import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from redis.crc import key_slot

from celery_dlock import Lock
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._step import Delete, Put
from celery_dlock.backends.suite import BackendSuite, StepSuite
from celery_dlock.errors import BackendUnavailable
from tests.stores.steps import change, park, rows
from tests.support.redis_sets import Cluster
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY, LINE = Name("job"), Name("job", "@line")
CLAIM = Claim("a", 60)
MANY = [Name(f"job{number}") for number in range(64)]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def backend(cluster):
    return open_backend(cluster.url, prefix=secrets.token_hex(4))


def stored(cluster, pattern):
    return [key for node in cluster.running() for key in node.client.keys(pattern)]


def slot_of(backend):
    return key_slot(backend._keys.root)


def errors(node, code):
    counted = node.client.info("errorstats").get(f"errorstat_{code}", 0)
    return int(re.search(r"\d+", str(counted))[0])  # redis-py 4 leaves it as text.


class TestCluster(BackendSuite, StepSuite):
    @pytest.fixture
    def url(self, cluster):
        return cluster.url


def test_a_prefix_has_one_slot_and_another_prefix_another(cluster):
    shop, blog = (open_backend(cluster.url, prefix=prefix) for prefix in ("shop", "blog"))
    for name in MANY:
        shop.acquire(name, CLAIM)
    keys = stored(cluster, "shop:*")
    assert b"shop:{shop:}:lease:lock:job0" in keys
    assert set(map(key_slot, keys)) == {slot_of(shop)} != {slot_of(blog)}
    assert shop.renew([(name, "a", 60) for name in [*MANY, KEY]], 9) == [True] * 64 + [False]


@pytest.mark.parametrize("text", ["{", "}", "{}", "}{", "{a}"])
def test_braces_in_a_key_or_a_prefix_break_no_hash_tag(cluster, text):
    backend, name = open_backend(cluster.url, prefix=text), Name(text)
    assert backend.acquire(name, CLAIM, also="mark").fence
    assert park(backend, Name(text, "@line"), data="long" * 1000)
    assert [name for name, _ in backend.scan(["lock"])] == [name]
    assert backend.release(name, "a").held


def test_leases_and_waiters_move_with_their_slot(cluster, backend):
    for name in MANY[:8]:
        backend.acquire(name, CLAIM)
    park(backend, LINE, data="long" * 1000)
    slot = slot_of(backend)
    renewals = [(name, "a", 600) for name in MANY[:9]]
    source, target = cluster.begin_move(slot)
    while source.call("CLUSTER", "COUNTKEYSINSLOT", slot):
        cluster.move_keys(slot, source, target, most=1)
        assert backend.renew(renewals, 9) == [True] * 8 + [False]
    assert errors(source, "ASK")
    cluster.end_move(slot, source, target)
    assert backend.acquire(MANY[0], Claim("b", 60)).holders[0].remaining > 500
    assert errors(source, "MOVED")
    assert [row.data for row in rows(backend, LINE)] == ["long" * 1000]
    assert backend.release(MANY[0], "a").held


def test_a_contender_waits_for_a_moving_slot_and_the_holder_keeps_its_key(cluster, backend):
    with Lock("job", backend=backend, ttl=3) as lease, ThreadPoolExecutor() as threads:
        slot = slot_of(backend)
        source, target = cluster.begin_move(slot)
        cluster.move_keys(slot, source, target)
        asked = errors(source, "ASK")
        until(lambda: errors(source, "ASK") > asked)
        with pytest.raises(BackendUnavailable, match="is being moved"):
            open_backend(cluster.url, {"timeout": 0.5}, backend.prefix).acquire(KEY, CLAIM)
        before = errors(target, "TRYAGAIN")
        patient = open_backend(cluster.url, {"timeout": 60}, backend.prefix)
        contender = threads.submit(patient.acquire, KEY, CLAIM)
        until(lambda: errors(target, "TRYAGAIN") > before)
        cluster.end_move(slot, source, target)
        (holder,) = contender.result().holders
        until(lambda: backend.inspect(KEY)[0].renewed)
        assert holder.running
        assert not lease.lost
    assert backend.inspect(KEY) == []


def test_a_step_changes_nothing_in_a_slot_that_is_about_to_move(cluster, backend):
    park(backend, LINE)
    move = cluster.begin_move(slot_of(backend))
    hasty = open_backend(cluster.url, {"timeout": 0.2}, backend.prefix)
    with pytest.raises(BackendUnavailable, match="is being moved"):
        change(hasty, Delete(LINE, "a"), Put(LINE, "b", "", "", 0))
    cluster.end_move(slot_of(backend), *move)
    assert [row.id for row in rows(backend, LINE)] == ["a"]


def test_a_frozen_primary_of_other_slots_stops_nothing(cluster, backend):
    backend.acquire(KEY, CLAIM)
    ours = cluster.servers_of(slot_of(backend))[0]
    frozen = next(node for node in cluster.nodes if node is not ours)
    frozen.freeze()
    try:
        assert backend.renew([(KEY, "a", 600)], 1) == [True]
        assert all(backend.acquire(name, CLAIM).fence for name in MANY)
    finally:
        frozen.thaw()


def test_a_lease_that_a_replica_has_survives_the_loss_of_the_only_seed():
    with Cluster(replicas=True) as cluster:
        plain, name = open_backend(cluster.url), MANY[0]
        seed = cluster.servers_of(slot_of(plain))[0]
        backend = open_backend(f"redis+cluster://{seed.address}", {"replicas": 1})
        assert all(backend.acquire(name, CLAIM).fence for name in MANY)
        assert cluster.fail_over(slot_of(backend)) is seed
        with pytest.raises(BackendUnavailable):
            backend.inspect(name)
        assert [tenure.owner for tenure in backend.inspect(name)] == ["a"]
        assert all(plain.renew([(name, "a", 60) for name in MANY], 9))
        with pytest.raises(BackendUnavailable, match="reached 0 of 1 replicas"):
            backend.renew([(name, "a", 60)], 1)


@pytest.mark.parametrize("database", [0, 1])
def test_a_node_behind_a_plain_url_names_the_right_scheme(cluster, database):
    for node in cluster.nodes:
        backend = open_backend(f"redis://{node.address}/{database}")
        for call in partial(backend.acquire, KEY, CLAIM), partial(rows, backend, LINE):
            with pytest.raises(BackendUnavailable, match=r"redis\+cluster://"):
                call()
