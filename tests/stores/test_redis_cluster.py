import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from celery_dlock import Lock
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends.suite import BackendSuite, StepSuite
from celery_dlock.errors import BackendUnavailable
from tests.support.redis_sets import Cluster
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY = Name("job")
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


def slot_of(cluster, backend, name):
    key, *_ = stored(cluster, f"{backend.prefix}:*:lease:lock:{name.key}")
    return cluster.running()[0].call("CLUSTER", "KEYSLOT", key)


def errors(node, code):
    counted = node.client.info("errorstats").get(f"errorstat_{code}", 0)
    return int(re.search(r"\d+", str(counted))[0])  # redis-py 4 leaves it as text.


class TestCluster(BackendSuite, StepSuite):
    @pytest.fixture
    def url(self, cluster):
        return cluster.url


def test_keys_spread_over_the_primaries(cluster, backend):
    for name in MANY:
        backend.acquire(name, CLAIM)
    assert all(len(node.client.keys(f"{backend.prefix}:*")) >= 12 for node in cluster.nodes)
    assert backend.renew([(name, "a", 60) for name in [*MANY, KEY]], 9) == [True] * 64 + [False]


def test_the_layout_is_the_same_in_every_release(cluster, backend):
    backend.acquire(KEY, CLAIM)
    assert stored(cluster, f"{backend.prefix}:*") == [
        f"{backend.prefix}:{{8}}:lease:lock:job".encode()
    ]


@pytest.mark.parametrize("text", ["{", "}", "{}", "}{", "{a}"])
def test_braces_in_a_key_or_a_prefix_break_no_hash_tag(cluster, text):
    backend, name = open_backend(cluster.url, prefix=text), Name(text)
    assert backend.acquire(name, CLAIM, also="mark").fence
    assert backend.waitlist.park(name, "a", b"", due=60, room=9)
    assert backend.waitlist.names() == [name for name, _ in backend.scan()] == [name]
    assert backend.release(name, "a").waiting


def test_leases_and_waiters_move_with_their_slot(cluster, backend):
    for name in MANY:
        backend.acquire(name, CLAIM)
    backend.waitlist.park(MANY[0], "a", b"", due=60, room=9)
    slot = slot_of(cluster, backend, MANY[0])
    renewals = [(name, "a", 60) for name in MANY]
    source, target = cluster.begin_move(slot)
    while source.call("CLUSTER", "COUNTKEYSINSLOT", slot):
        cluster.move_keys(slot, source, target, most=1)
        assert all(backend.renew(renewals, 9))
        assert backend.waitlist.names(1) == [MANY[0]]
        assert backend.waitlist.length(MANY[0]) == 1
    assert errors(source, "ASK")
    cluster.end_move(slot, source, target)
    assert backend.acquire(MANY[0], Claim("b", 60)).fence is None
    assert errors(source, "MOVED")
    assert backend.release(MANY[0], "a") == (True, True, False)


def test_a_contender_waits_for_a_moving_slot_and_the_holder_keeps_its_key(cluster, backend):
    with Lock("job", backend=backend, ttl=3) as lease, ThreadPoolExecutor() as threads:
        slot = slot_of(cluster, backend, KEY)
        source, target = cluster.begin_move(slot)
        cluster.move_keys(slot, source, target)
        until(lambda: backend.inspect(KEY)[0].renewed)
        with pytest.raises(BackendUnavailable, match="is being moved"):
            open_backend(cluster.url, {"timeout": 0.5}, backend.prefix).acquire(KEY, CLAIM)
        before = errors(target, "TRYAGAIN")
        patient = open_backend(cluster.url, {"timeout": 60}, backend.prefix)
        contender = threads.submit(patient.acquire, KEY, CLAIM)
        until(lambda: errors(target, "TRYAGAIN") > before)
        cluster.end_move(slot, source, target)
        assert contender.result().fence is None
        assert not lease.lost
    assert backend.inspect(KEY) == []


def test_the_last_waiter_can_leave_a_slot_that_is_about_to_move(cluster, backend):
    backend.acquire(KEY, CLAIM)
    backend.waitlist.park(KEY, "a", b"", due=60, room=9)
    slot = slot_of(cluster, backend, KEY)
    move = cluster.begin_move(slot)
    backend.waitlist.remove(KEY, "a")
    cluster.end_move(slot, *move)
    assert backend.waitlist.names() == []


def test_a_frozen_primary_keeps_no_other_from_renewing(cluster, backend):
    for name in MANY:
        backend.acquire(name, CLAIM)
    frozen = cluster.servers_of(slot_of(cluster, backend, MANY[0]))[0]
    elsewhere = len(MANY) - len(frozen.client.keys(f"{backend.prefix}:*"))
    frozen.freeze()
    try:
        renewed = backend.renew([(name, "a", 600) for name in MANY], 1)
        others = [node.client for node in cluster.nodes if node is not frozen]
        ttls = [other.ttl(key) for other in others for key in other.keys(f"{backend.prefix}:*")]
    finally:
        frozen.thaw()
    assert sum(ttl > 500 for ttl in ttls) == renewed.count(True) == elsewhere > 0
    assert renewed.count(None) == len(MANY) - elsewhere


def test_a_lease_that_a_replica_has_survives_the_loss_of_the_only_seed():
    with Cluster(replicas=True) as cluster:
        seed = cluster.nodes[0]
        backend = open_backend(f"redis+cluster://{seed.address}", {"replicas": 1})
        plain = open_backend(cluster.url)
        assert all(backend.acquire(name, CLAIM).fence for name in MANY)
        name = next(name for name in MANY if seed.client.keys(f"*:{name.key}"))
        assert cluster.fail_over(slot_of(cluster, backend, name)) is seed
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
        for call in partial(backend.acquire, KEY, CLAIM), partial(backend.waitlist.first, KEY, 1):
            with pytest.raises(BackendUnavailable, match=r"redis\+cluster://"):
                call()
