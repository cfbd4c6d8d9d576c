"""A server that has few connections to give, and a worker that has many threads."""

import json
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.errors import BackendUnavailable
from tests.support.coordinators import Consul
from tests.support.databases import MariaDB, PgBouncer, PostgreSQL
from tests.support.lab import Lab, value
from tests.support.proxy import Proxy
from tests.support.servers import Redis
from tests.support.stores import backend_on
from tests.support.waiting import until

pytestmark = pytest.mark.server

CALLS = 40
LIMIT = 20


@contextmanager
def postgresql():
    with PostgreSQL() as server:
        server.run(
            f"CREATE USER worker PASSWORD '{server.secret}' CONNECTION LIMIT {LIMIT}",
            "GRANT CREATE ON SCHEMA public TO worker",
        )
        server.url = server.url.replace("//dlock", "//worker")
        yield server


@contextmanager
def pgbouncer():
    with PostgreSQL() as database:
        bouncer = PgBouncer(database)
        settings = bouncer.folder / "pgbouncer.ini"
        settings.write_text(settings.read_text().replace("conn = 500", f"conn = {LIMIT}"))
        with bouncer:
            yield bouncer


@contextmanager
def mariadb():
    with MariaDB() as server:
        server.run(f"ALTER USER dlock@'127.0.0.1' WITH MAX_USER_CONNECTIONS {LIMIT}")
        yield server


def consul():
    server = Consul()
    file = server.folder / "consul.json"
    limits = {"limits": {"http_max_conns_per_client": LIMIT}}
    file.write_text(json.dumps(json.loads(file.read_text()) | limits))
    return server


def redis():
    return Redis("--maxclients", str(LIMIT))


@pytest.mark.parametrize(
    ("store", "pool"),
    [
        (postgresql, "threads"),
        (pgbouncer, "threads"),
        (mariadb, "gevent"),
        (consul, "threads"),
        (redis, "eventlet"),
    ],
)
def test_no_lease_is_lost_when_the_server_takes_no_more_clients(
    store, pool, redis_server, tmp_path
):
    with ExitStack() as stack:
        server = stack.enter_context(store())
        proxy = stack.enter_context(Proxy(server.port))
        url = server.url.replace(f":{server.port}", f":{proxy.port}")
        lab = Lab(tmp_path, redis_server.url, redis_server.url, False, dlock_backend_url=url)
        stack.enter_context(lab).start(pool=pool, slots=CALLS)

        def send(number):
            return lab.t.skip_brief.delay(f"key{number}", number, gate="all")

        results = [send(0)]
        lab.seen("key0")
        proxy.refusing = True  # Before the first renewal.
        results += map(send, range(1, CALLS // 2))
        for number in range(CALLS // 2):
            lab.seen(f"key{number}")
        proxy.refusing = False
        results += map(send, range(CALLS // 2, CALLS))
        expired = max(lab.seen(f"key{number}")["at"] for number in range(CALLS)) + 2.5
        until(lambda: time.monotonic() > expired)
        lab.open("all")
        assert list(map(value, results)) == list(range(CALLS))
        assert [n for n in range(CALLS) if lab.seen(f"key{n}", "end")["lost"]] == []


def test_redlock_renews_on_the_connections_that_the_nodes_have_accepted():
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(stack.enter_context(Redis()).port)) for _ in range(3)]
        url = "redlock://" + ",".join(f"127.0.0.1:{proxy.port}" for proxy in proxies)
        backend = open_backend(url, {"quarantine": 0, "timeout": 20})
        backend.acquire(Name("job"), Claim("a", 600))
        for proxy in proxies:
            proxy.refusing = True
        with backend._quorum._pool.borrow(1):  # As when two threads ask at once.
            second = backend._quorum._pool.take(1)
        second.put_back()
        with pytest.raises(BackendUnavailable):
            backend.inspect(Name("job"))
        assert backend.renew([(Name("job"), "a", 600)], 9) == [True]


def test_a_statement_that_times_out_leaves_renewal_its_connection():
    with PostgreSQL() as server, Proxy(server.port) as proxy, closing(server.connect()) as rival:
        backend = backend_on(server, proxy, timeout=2)
        backend.acquire(Name("job"), Claim("a", 600))
        proxy.refusing = True
        rival.execute("BEGIN; LOCK TABLE dlock_leases")
        with pytest.raises(BackendUnavailable, match="statement timeout"):
            backend.inspect(Name("job"))
        rival.execute("COMMIT")
        assert backend.renew([(Name("job"), "a", 600)], 9) == [True]
