"""Make a lock, acquire it, release it."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from celery import Celery

from benchmarks import sites
from benchmarks.app import two_requests
from benchmarks.measure import compare, interleaved, ms, ratio, row, table, timed
from celery_dlock import Lock
from celery_dlock.backends import open_backend
from tests.support.coordinators import Consul, ZooKeeper
from tests.support.databases import MariaDB, MySQL, PostgreSQL
from tests.support.redis_sets import Cluster, Redlock, Sentinel


def ours(backend: Any, key: str = "cycle", **options: Any) -> None:
    lock = Lock(key, backend=backend, **options)
    lock.acquire()
    lock.release()


def redis_py(client: Any, key: str = "cycle") -> None:
    lock = client.lock(key, timeout=30)
    lock.acquire()
    lock.release()


@contextmanager
def two_statements(connection: Any) -> Iterator[Callable[..., None]]:
    with closing(connection):
        cursor = connection.cursor()
        cursor.execute("CREATE TABLE bare (name VARCHAR(700) PRIMARY KEY, owner VARCHAR(64))")

        def cycle(key: str = "cycle") -> None:
            cursor.execute("INSERT INTO bare VALUES (%s, %s)", (key, "owner"))
            cursor.execute("DELETE FROM bare WHERE name = %s AND owner = %s", (key, "owner"))

        yield cycle
        cursor.execute("DROP TABLE bare")


def cycle() -> None:
    server, times = sites.redis(), 300
    backend, app = open_backend(server.url), Celery(broker=server.url, set_as_current=False)
    # Celery's current app is known to one thread only.
    with (
        ThreadPoolExecutor(1) as bare,
        ThreadPoolExecutor(1, initializer=app.set_current) as of_app,
    ):
        work = {
            "redis-py's `Lock`": (bare, partial(redis_py, server.client)),
            "`Lock(key)`, in the app's store": (of_app, partial(ours, None)),
            "`Lock(key, backend=url)`": (of_app, partial(ours, server.url)),
            "the same, in a thread with no app": (bare, partial(ours, server.url)),
            "`Lock(key, backend=backend)`": (bare, partial(ours, backend)),
            "our two requests alone": (bare, partial(two_requests, backend, "cycle")),
        }
        trials = {
            name: lambda thread=thread, each=each: thread.submit(timed(each, times)).result()
            for name, (thread, each) in work.items()
        }
        compare("on Redis", trials, 21)


def stores() -> None:
    logging.getLogger("celery_dlock.kazoo").disabled = True  # It outlives its server.
    table("store", "ms", "ratio to redis-py's `Lock`", "to two bare statements")
    peer = timed(partial(redis_py, sites.redis().client), 40)
    kinds = Sentinel, Cluster, Redlock, "SQLite", PostgreSQL, MariaDB, MySQL, ZooKeeper, Consul
    for kind in kinds:
        with ExitStack() as stack:
            trials = {"peer": peer}
            if kind == "SQLite":
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                backend = open_backend(f"sqlite:///{folder}/locks.db")
            else:
                server = stack.enter_context(kind())
                backend = open_backend(server.url, server.options)
            if kind is Redlock:
                server.await_voting(5)
            if kind in (PostgreSQL, MariaDB, MySQL):
                trials["bare"] = timed(stack.enter_context(two_statements(server.connect())), 40)
            trials["ours"] = timed(partial(ours, backend, ttl=5), 40)
            times = interleaved(trials, 11)
        own = times.pop("ours")
        ratios = [f"{ratio(own, each):.2f}" for each in times.values()]
        row(getattr(kind, "__name__", kind), ms(sorted(own)[5]), *[*ratios, ""][:2])
