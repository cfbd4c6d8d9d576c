"""Make a lock, acquire it, release it."""

import asyncio
import logging
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import redis.asyncio
from celery import Celery

from benchmarks import sites
from benchmarks.app import two_requests
from benchmarks.measure import compare, interleaved, ms, ratio, row, table, timed
from celery_dlock import AsyncLock, Lock
from celery_dlock.backends import Name, open_backend
from celery_dlock.backends._redis import server as wire
from celery_dlock.backends._step import Alone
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


@contextmanager
def over_a_bare_socket(backend: Any, port: int) -> Iterator[Callable[[], None]]:
    """Sends the bytes of our two requests again. No client can be faster."""
    two_requests(backend, "cycle")  # Redis learns the script.
    with mock.patch.object(wire, "_packed", wraps=wire._packed) as packed:
        two_requests(backend, "cycle")
    acquire, release = (wire._packed(*call.args) for call in packed.call_args_list)
    with socket.create_connection(("127.0.0.1", port)) as connection:

        def cycle() -> None:
            for request in acquire, release:
                connection.sendall(request)
                assert connection.recv(4096).startswith((b":", b"*1"))

        yield cycle


async def enter(lock: Callable[[], Any]) -> None:
    async with lock():
        pass


def _in_a_loop(url: str, backend: Any, times: int) -> None:
    client = redis.asyncio.Redis.from_url(url)
    name, others = Name("cycle"), [Name("cycle", "@line.lock")]

    async def in_threads() -> None:
        for lease in ("{}", 30_000_000), ():
            await asyncio.to_thread(backend.apply_alone, Alone(name, "id", "id", others, *lease))

    async def repeat(work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        for _ in range(times):
            await work()
        return (time.perf_counter() - started) / times

    work = {
        "redis-py's async `Lock`": partial(enter, partial(client.lock, "cycle", 30)),
        "`AsyncLock(key, backend=url)`": partial(enter, partial(AsyncLock, "cycle", backend=url)),
        "our two requests alone, each in a thread": in_threads,
    }
    with closing(asyncio.new_event_loop()) as loop:
        trials = {
            title: lambda each=each: loop.run_until_complete(repeat(each))
            for title, each in work.items()
        }
        compare("in an event loop", trials, 21)
        loop.run_until_complete(client.aclose())


def cycle() -> None:
    server, times = sites.redis(), 300
    backend, app = open_backend(server.url), Celery(broker=server.url, set_as_current=False)
    # Celery's current app is known to one thread only.
    with (
        ThreadPoolExecutor(1) as bare,
        ThreadPoolExecutor(1, initializer=app.set_current) as of_app,
        over_a_bare_socket(backend, server.port) as floor,
    ):
        work = {
            "redis-py's `Lock`": (bare, partial(redis_py, server.client)),
            "`Lock(key)`, in the app's store": (of_app, partial(ours, None)),
            "`Lock(key, backend=url)`": (of_app, partial(ours, server.url)),
            "the same, in a thread with no app": (bare, partial(ours, server.url)),
            "`Lock(key, backend=backend)`": (bare, partial(ours, backend)),
            "our two requests alone": (bare, partial(two_requests, backend, "cycle")),
            "their bytes, over a bare socket": (bare, floor),
        }
        trials = {
            name: lambda thread=thread, each=each: thread.submit(timed(each, times)).result()
            for name, (thread, each) in work.items()
        }
        compare("on Redis", trials, 21)
    _in_a_loop(server.url, backend, 100)


def stores() -> None:
    logging.getLogger("celery_dlock.kazoo").disabled = True  # It outlives its server.
    on_sql = "to two bare statements", "our two requests alone, to those"
    table("store", "ms", "ratio to redis-py's `Lock`", *on_sql)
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
                trials["alone"] = timed(partial(two_requests, backend, "cycle"), 40)
            trials["ours"] = timed(partial(ours, backend, ttl=5), 40)
            times = interleaved(trials, 11)
        pairs = ("ours", "peer"), ("ours", "bare"), ("alone", "bare")
        ratios = (f"{ratio(times[x], times[y]):.2f}" if y in times else "" for x, y in pairs)
        row(getattr(kind, "__name__", kind), ms(sorted(times["ours"])[5]), *ratios)
