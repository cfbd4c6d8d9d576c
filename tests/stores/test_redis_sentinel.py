import time
from urllib.parse import urlsplit

import pytest

from celery_dlock import Lock
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends.suite import BackendSuite, StepSuite
from celery_dlock.errors import BackendUnavailable
from tests.support.redis_sets import Sentinel, limit_user
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY = Name("job")
CLAIM = Claim("a", 60)


@pytest.fixture(scope="module")
def steady():
    with Sentinel() as servers:
        yield servers


@pytest.fixture
def servers():
    with Sentinel() as servers:
        yield servers


def connect(servers, **options):
    return open_backend(servers.url, servers.options | options)


def failure_of(backend):
    try:
        backend.acquire(KEY, CLAIM)
    except BackendUnavailable as error:
        return str(error)
    return ""


class TestSentinel(BackendSuite, StepSuite):
    @pytest.fixture
    def url(self, steady):
        return steady.url

    @pytest.fixture
    def options(self, steady):
        return steady.options | {"replicas": "1", "min_other_sentinels": 2}


def test_the_database_in_the_url_is_the_primarys(steady):
    connect(steady).acquire(KEY, CLAIM)
    assert list(steady.primary.client.info("keyspace")) == ["db1"]


def test_a_sentinel_that_knows_too_little_is_not_believed(steady):
    assert "no master_name 'typo'" in failure_of(connect(steady, master_name="typo"))
    assert "min_other_sentinels" in failure_of(connect(steady, min_other_sentinels=3))


def test_a_sentinel_behind_a_plain_url_names_the_right_scheme(steady):
    assert "use sentinel://" in failure_of(open_backend(f"redis://{steady.sentinels[0].address}"))


def test_the_documented_user_of_the_sentinels_is_enough(steady):
    rules = "+sentinel|get-master-addr-by-name", "+sentinel|sentinels"
    url = limit_user(steady.sentinels, "sentinel://", *rules)
    login = {"username": urlsplit(url).username, "password": "secret"}
    backend = connect(steady, sentinel_kwargs=login)
    assert backend.acquire(Name("limited"), CLAIM).fence
    assert len(backend.risks(parking=True)) == 1  # The replica is not listed to this user.


def test_after_a_failover_a_holder_keeps_its_lease_or_is_told(servers):
    backend = connect(servers)
    with Lock("kept", backend=backend, ttl=60) as kept:
        servers.replica.await_sync(servers.primary)
        kept_keys = servers.primary.call("INFO", "keyspace")["db1"]["keys"]
        # The replica stays attached, but can't log in again, so it misses what follows.
        servers.replica.client.config_set("masterauth", "stale")
        servers.primary.client.client_kill_filter(_type="slave")
        with Lock("unreplicated", backend=backend, ttl=2) as unreplicated:
            assert servers.replica.call("INFO", "keyspace")["db1"]["keys"] == kept_keys
            servers.fail_over()
            until(lambda: unreplicated.lost)
            assert backend.acquire(Name("unreplicated"), CLAIM).fence > unreplicated.fence
        (holder,) = backend.acquire(Name("kept"), CLAIM).holders
        assert backend.renew([(Name("kept"), holder.owner, 60)], 9) == [True]
        assert not kept.lost
    assert backend.inspect(Name("kept")) == []


def test_a_lease_that_reached_no_replica_is_not_held(servers):
    lock = Lock("job", backend=connect(servers, replicas=1, timeout=1))
    servers.replica.freeze()
    with pytest.raises(BackendUnavailable, match="reached 0 of 1 replicas"):
        lock.acquire()
    until(lambda: not lock.holders())
    servers.replica.thaw()
    assert lock.acquire()
    lock.release()


def test_a_deposed_primary_is_left_within_a_second(servers):
    backend = connect(servers)
    backend.acquire(KEY, CLAIM)
    old = servers.depose()
    deadline = time.monotonic() + 1
    while time.monotonic() <= deadline:
        assert backend.acquire(Name("busy"), CLAIM).fence
    assert backend.acquire(Name("late"), CLAIM).fence
    assert old.client.info("replication")["role"] == "master"
    assert connect(servers).inspect(Name("late"))


def test_a_primary_that_is_cut_off_with_one_sentinel_gives_no_leases(servers):
    near, *far = servers.sentinels
    backend = open_backend(f"sentinel://{near.address}", servers.options)
    assert not failure_of(backend)
    for sentinel in far:
        sentinel.freeze()
    servers.call_dead_after(0.3, near)
    assert "can't reach a majority" in until(lambda: failure_of(backend))


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_one_sentinel_can_be_spared(servers, fault):
    getattr(servers.sentinels[0], fault)()
    assert not failure_of(connect(servers))
