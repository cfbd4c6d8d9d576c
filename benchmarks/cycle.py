"""Make a lock, acquire it, release it. Renew many."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from consul import Consul as ConsulClient  # type: ignore[import-untyped]
from kazoo.client import KazooClient

from benchmarks.app import URL, store, two_round_trips
from benchmarks.measure import compare, timed
from celery_dlock import Lock
from celery_dlock.backends import Backend, Claim, Name, open_backend
from tests.support.coordinators import Consul, ZooKeeper
from tests.support.databases import MariaDB, MySQL, PostgreSQL
from tests.support.redis_sets import Cluster, Redlock, Sentinel


def _ours(backend: Any, **options: Any) -> None:
    lock = Lock("cycle", backend=backend, **options)
    lock.acquire()
    lock.release()


def _peer() -> None:
    lock = store.lock("cycle", timeout=30)
    lock.acquire()
    lock.release()


def cycle() -> None:
    connection, empty = store.connection_pool.make_connection(), store.script_load("return 1")

    def two_empty_scripts() -> None:
        for _ in range(2):
            connection.send_command("EVALSHA", empty, 0)
            connection.read_response()

    work: dict[str, Callable[[], None]] = {
        "redis-py's Lock": _peer,
        "celery-dlock": partial(_ours, URL),
        "our two Redis scripts alone": partial(two_round_trips, 0),
        "two empty scripts": two_empty_scripts,
    }
    trials = {name: timed(each, 500) for name, each in work.items()}
    compare("Make a Lock from a URL, acquire, release", trials, 41)


def stores() -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        backends = {"Redis": open_backend(URL), "memory": open_backend("memory://")}
        backends["SQLite"] = open_backend(f"sqlite:///{folder}/locks.db")
        for kind in Sentinel, Cluster, Redlock, PostgreSQL, MariaDB, MySQL, ZooKeeper, Consul:
            servers = stack.enter_context(kind())
            backends[kind.__name__] = open_backend(servers.url, servers.options)
            if isinstance(servers, Redlock):
                servers.await_voting(5)
        trials = {name: timed(partial(_ours, b, ttl=5), 50) for name, b in backends.items()}
        compare("The same on each store", {"redis-py's Lock": timed(_peer, 50), **trials}, 11)


def _as_a_task(backend: Backend) -> None:
    """The requests of a task under "queue", which also read its done marker and the waitlist."""
    backend.acquire(Name("cycle"), Claim("owner", 30, fair=True), also="mark.0")
    backend.release(Name("cycle"), "owner", unless_contested=True)


@contextmanager
def _two_statements(server: Any) -> Iterator[Callable[[], None]]:
    with closing(server.connect()) as connection:
        cursor = connection.cursor()
        cursor.execute("CREATE TABLE bare (name VARCHAR(64) PRIMARY KEY, owner VARCHAR(64))")

        def cycle() -> None:
            cursor.execute("INSERT INTO bare VALUES (%s, %s)", ("cycle", "owner"))
            cursor.execute("DELETE FROM bare WHERE name = %s AND owner = %s", ("cycle", "owner"))

        yield cycle


@contextmanager
def _kazoo_lock(server: ZooKeeper) -> Iterator[Callable[[], None]]:
    client = KazooClient(f"127.0.0.1:{server.port}")
    client.start()

    def cycle() -> None:
        lock = client.Lock("/cycle")
        lock.acquire()
        lock.release()

    with closing(client):
        yield cycle
        client.stop()


@contextmanager
def _session_lock(server: Consul) -> Iterator[Callable[[], None]]:
    """py-consul has no lock class. This is Consul's own recipe, with a session for each lock."""
    client = ConsulClient(host="127.0.0.1", port=server.port, token=server.secret)

    def cycle() -> None:
        session = client.session.create(ttl=30, lock_delay=0)
        client.kv.put("cycle", "owner", acquire=session)
        client.kv.put("cycle", "owner", release=session)
        client.session.destroy(session)

    yield cycle


def natives() -> None:
    peers: list[tuple[Any, str, Any]] = [
        *((kind, "two bare statements", _two_statements) for kind in (PostgreSQL, MariaDB, MySQL)),
        (ZooKeeper, "kazoo's Lock", _kazoo_lock),
        (Consul, "a session and its lock", _session_lock),
    ]
    for kind, label, make_peer in peers:
        with kind() as server, make_peer(server) as peer:
            backend = open_backend(server.url)
            work = {
                label: peer,
                "celery-dlock's Lock": partial(_ours, backend),
                "the requests of a task": partial(_as_a_task, backend),
            }
            trials = {name: timed(each, 30) for name, each in work.items()}
            compare(f"Acquire and release on {kind.__name__}", trials, 21)


def renewals() -> None:
    for kind in PostgreSQL, MariaDB, MySQL:
        with kind() as server:
            backend = open_backend(server.url)
            leases = [(Name(str(n)), "owner", 600.0) for n in range(1000)]
            for name, owner, ttl in leases:
                backend.acquire(name, Claim(owner, ttl))
            trials = {
                "one at a time": timed(partial(_renew_each, backend, leases), 1),
                "together": timed(partial(backend.renew, leases, 10), 1),
            }
            compare(f"Renew 1,000 leases on {kind.__name__}", trials, 3)


def _renew_each(backend: Backend, leases: list[tuple[Name, str, float]]) -> None:
    for lease in leases:
        backend.renew([lease], 10)
