import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from celery_dlock import Lock
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends.suite import BackendSuite
from celery_dlock.errors import BackendUnavailable
from tests.support.redis_sets import Redlock
from tests.support.waiting import until

pytestmark = pytest.mark.server

KEY = Name("job")
CLAIM = Claim("a", 60)
STORED = "dlock:lease:lock:job"

GREEN = """
import sys
from os import read

if sys.argv[1] == "gevent":
    import gevent.monkey, gevent.pool
    gevent.monkey.patch_all()
    pool = gevent.pool.Pool()
else:
    import eventlet
    eventlet.monkey_patch()
    pool = eventlet.GreenPool()

from celery_dlock import Lock
from celery_dlock.backends import open_backend

backend = open_backend(sys.argv[2], {"quarantine": 0})

def contend(_):
    with Lock("contended", backend=backend) as lease:
        return lease.fence

assert len(set(pool.imap(contend, range(3)))) == 3
with Lock(sys.argv[1], backend=backend, ttl=3):
    print("held", flush=True)
    read(0, 1)  # The unpatched one, which blocks the hub until the test is done.
"""


@pytest.fixture(scope="module")
def steady():
    with Redlock() as servers:
        yield servers


@pytest.fixture
def servers():
    with Redlock() as servers:
        servers.url = servers.url.removesuffix("/1")  # The database of the nodes' own clients.
        yield servers


def connect(servers, **options):
    return open_backend(servers.url, {"quarantine": 0, **options})


def reach_all(servers, backend):
    """Until a client has connected to a node, it may acquire without it."""

    def reached():
        name = Name(secrets.token_hex(4), "probe")
        backend.acquire(name, CLAIM)
        stored = [node.client.exists(f"dlock:lease:probe:{name.key}") for node in servers.nodes]
        backend.release(name, "a")
        return all(stored)

    until(reached)


def lease_on(servers, backend, places, claim):
    """A lease that only some of the nodes have."""
    reach_all(servers, backend)
    assert backend.acquire(KEY, claim).fence
    for place, node in enumerate(servers.nodes):
        until(lambda node=node: claim.owner.encode() in (node.client.get(STORED) or b""))
        if place not in places:
            open_backend(node.url).release(KEY, claim.owner)


class TestRedlock(BackendSuite):
    @pytest.fixture
    def url(self, steady):
        return steady.url

    @pytest.fixture
    def options(self):
        return {"quarantine": 0}

    def test_there_is_no_waitlist(self, backend):
        assert not backend.capabilities.waitlist


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_it_goes_on_without_two_nodes_and_refuses_without_three(servers, fault):
    backend = connect(servers, timeout=1)
    reach_all(servers, backend)
    with Lock("held", backend=backend, ttl=3) as lease:
        for node in servers.nodes[:2]:
            getattr(node, fault)()
        until(lambda: backend.inspect(Name("held"))[0].renewed)
        for client in backend, connect(servers, timeout=1):
            assert client.acquire(Name("held"), CLAIM).fence is None
            assert client.acquire(KEY, CLAIM).fence
            assert client.release(KEY, "a").held
        assert not lease.lost
        getattr(servers.nodes[2], fault)()
        with pytest.raises(BackendUnavailable, match="of 5 nodes answered"):
            backend.acquire(KEY, CLAIM)
        until(lambda: not any(node.client.exists(STORED) for node in servers.nodes[3:]))
        until(lambda: lease.lost)


def test_frozen_nodes_are_waited_for_only_once(servers):
    backend = connect(servers, timeout=5)
    reach_all(servers, backend)
    for node in servers.nodes[:2]:
        node.freeze()
    grace, slow = 0.5, 0
    for owner in range(50):
        started = time.monotonic()
        assert backend.acquire(KEY, Claim(str(owner), 60)).fence
        assert backend.release(KEY, str(owner)).held
        slow += time.monotonic() - started >= grace
    assert slow < 5


def test_a_node_that_restarts_empty_gives_no_second_holder(servers):
    ttl = 2
    backend, rival = open_backend(servers.url), open_backend(servers.url, {"timeout": 0.3})
    servers.await_voting(ttl)
    reach_all(servers, backend)
    started = time.monotonic()
    lease_on(servers, backend, places=(0, 1, 2), claim=Claim("first", ttl))
    servers.nodes[2].restart()

    def taken():
        with suppress(BackendUnavailable):
            return rival.acquire(KEY, Claim("b", ttl)).fence

    until(taken)
    assert time.monotonic() - started > ttl
    assert backend.renew([(KEY, "first", ttl)], 9) == [False]


def test_new_nodes_wait_out_a_locks_ttl_but_not_that_of_other_facets(servers):
    backend = open_backend(servers.url)
    assert backend.acquire(Name("job", "mark"), Claim("a", 7200)).fence
    with pytest.raises(BackendUnavailable, match="started too recently"):
        open_backend(servers.url, {"timeout": 1}).acquire(KEY, CLAIM)
    with pytest.raises(BackendUnavailable, match="started too recently"):
        connect(servers, quarantine=60, timeout=1).acquire(KEY, Claim("a", 0.1))
    with Lock("job", backend=servers.url, ttl=2) as lease:
        assert lease.fence


def test_the_fence_rises_after_the_node_with_the_fastest_clock_is_gone(servers):
    backend = connect(servers)
    for node in servers.nodes[3:]:
        node.stop()
    ahead = (int(time.time()) + 3600) * 10**6
    servers.nodes[0].client.set("dlock:fence", ahead)  # As if it had offered that.
    first = backend.acquire(KEY, CLAIM).fence
    backend.release(KEY, "a")
    for node in servers.nodes[3:]:
        node.start()
    for node in servers.nodes[:2]:
        node.stop()
    assert backend.acquire(KEY, Claim("b", 60)).fence > first > ahead


def test_two_permits_never_make_three_holders(servers):
    backend = connect(servers)
    # Each lease has its majority, and yet four nodes of five have a permit to give.
    lease_on(servers, backend, places=(0, 1, 2), claim=Claim("first", 60))
    lease_on(servers, backend, places=(2, 3, 4), claim=Claim("second", 60, limit=2))
    answer = backend.acquire(KEY, Claim("third", 60, limit=2))
    assert answer.fence is None
    assert [holder.owner for holder in answer.holders] == ["first", "second"]


def test_what_a_minority_has_left_is_no_holder(servers):
    backend = connect(servers)
    lease_on(servers, backend, places=(0, 1), claim=Claim("gone", 60))
    assert backend.inspect(KEY) == list(backend.scan()) == []
    assert backend.acquire(KEY, CLAIM).fence
    backend.release(KEY, "a")
    servers.nodes[4].stop()
    with pytest.raises(BackendUnavailable, match="no majority"):
        connect(servers, timeout=1).acquire(KEY, CLAIM)


def test_a_renewal_that_hangs_on_a_missing_node_is_neither_yes_nor_no(servers):
    backend = connect(servers)
    lease_on(servers, backend, places=(0, 1, 2), claim=Claim("first", 60))
    assert backend.renew([(KEY, "first", 60)], 9) == [True]
    servers.nodes[2].stop()
    assert backend.renew([(KEY, "first", 60)], 9) == [None]
    servers.nodes[2].start()
    assert backend.renew([(KEY, "first", 60)], 9) == [False]


@pytest.mark.parametrize("dead", [0, 2])
def test_of_contenders_that_split_the_vote_one_wins_and_the_rest_name_it(servers, dead):
    backend, together = connect(servers, timeout=20), threading.Barrier(6)
    for node in servers.nodes[:dead]:
        node.stop()

    def contend(name, owner):
        together.wait()
        answer = backend.acquire(name, Claim(owner, 60))
        return owner if answer.fence else answer.holders[0].owner

    with ThreadPoolExecutor(6) as threads:
        for _ in range(20):
            name = Name(secrets.token_hex(4))
            named = set(threads.map(contend, [name] * 6, "abcdef"))
            assert [holder.owner for holder in backend.inspect(name)] == list(named)


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_green_threads_lock_and_a_blocked_hub_stops_no_renewal(steady, library):
    command = [sys.executable, "-c", GREEN, library, steady.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"held\n"
        backend = connect(steady)
        until(lambda: backend.inspect(Name(library))[0].renewed)
    assert child.returncode == 0


def test_a_client_that_was_frozen_past_its_grant_is_not_told_that_it_was_refused(
    steady, monkeypatch
):
    """Calls may have been skipped for it, so it must not end as if it had never had the key."""
    backend, rival = connect(steady), connect(steady)
    acquire, name = backend.acquire, Name(secrets.token_hex(4))

    def frozen_after_the_grant(*args):
        monkeypatch.setattr(backend, "acquire", acquire)
        assert acquire(*args).fence
        until(lambda: rival.acquire(name, CLAIM).fence)
        raise BackendUnavailable("the reply came too late")

    monkeypatch.setattr(backend, "acquire", frozen_after_the_grant)
    with pytest.raises(BackendUnavailable, match="too late"):
        Lock(name.key, backend=backend, ttl=1).acquire(blocking=False)
