"""One use of each interface, beside its peer or plain Celery."""

import asyncio
import compileall
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import psycopg
import redis
import redis.asyncio
from celery import chain
from celery_singleton.util import generate_lock

from benchmarks import app as apps
from benchmarks import cycle, runs, sites
from benchmarks.measure import Trial, compare, interleaved, ratio, row, table, timed
from benchmarks.sites import Site
from celery_dlock import AsyncLock, exclusive
from tests.support.servers import ROOT

#: A call's data, a lock's key, and how many calls make a trial.
SMALL = None, "k", 12
LARGE = [{"id": n, "text": "x" * 80} for n in range(1000)], "k" * 700, 3
_numbers = count()


def _on_a_worker(send: Callable[[int], object], calls: int, bodies: int = 1) -> Trial:
    def trial() -> float:
        runs.clear()
        started = time.monotonic()
        for _ in range(calls):
            send(next(_numbers))
        return runs.wait_for(calls * bodies, 0.01)[-1].end - started

    return trial


async def _enter(lock: Callable[[], Any], times: int) -> None:
    for _ in range(times):
        async with lock():
            pass


def _pairs(
    site: Site, app: Any, size: Any, stack: ExitStack
) -> Iterator[tuple[str, str, Any, Any]]:
    """Each interface, what it is compared with, and a trial of each of the two."""
    (data, key, calls), tasks, loop = size, app.tasks, asyncio.new_event_loop()
    stack.callback(loop.close)

    def delay(name: str) -> Trial:
        return _on_a_worker(lambda n: tasks[name].delay(n, 0, data), calls)

    def send_task(name: str) -> Trial:
        return _on_a_worker(lambda n: app.send_task(name, (n, 0, data), ignore_result=True), calls)

    def workflow(wrap: Callable[[Any, int], Any]) -> Trial:
        steps = partial(tasks["plain"].si, data=data)
        return _on_a_worker(lambda n: wrap(chain(steps(), steps()), n).delay(), calls, 2)

    def entering(lock: Callable[[], Any]) -> Trial:
        return timed(lambda: loop.run_until_complete(_enter(lock, calls)))

    yield "`delay`", "a plain task", delay("ours"), delay("plain")
    yield "`send_task`", "a plain task", send_task("ours"), send_task("plain")
    yield "`compat.Singleton`", "celery-singleton", delay("compat.Singleton"), delay("singleton")
    yield "`compat.QueueOnce`", "celery-once", delay("compat.QueueOnce"), delay("once")
    ours, plain = workflow(lambda x, n: exclusive(x, key=str(n))), workflow(lambda x, _: x)
    yield "`exclusive`, a chain of two", "the plain chain", ours, plain

    peer = partial(cycle.redis_py, redis.Redis.from_url(site.broker))
    if site.store != site.broker:
        connection = psycopg.connect(site.store, autocommit=True, prepare_threshold=None)
        peer = stack.enter_context(cycle.two_statements(connection))
    bare = "redis-py's `Lock`, or two bare statements"
    ours = timed(partial(tasks["ours"], -1, 0, data), calls)
    theirs = timed(lambda: peer(generate_lock("task", (-1, 0, data))), calls)
    yield "a direct call", "the next row's, on celery-singleton's key", ours, theirs
    yield (
        "`Lock`",
        bare,
        timed(partial(cycle.ours, None, key), calls),
        timed(partial(peer, key), calls),
    )
    client = redis.asyncio.Redis.from_url(site.broker)
    stack.callback(lambda: loop.run_until_complete(client.aclose()))
    ours, theirs = partial(AsyncLock, key), partial(client.lock, key, 30)
    yield "`AsyncLock`", "redis-py's async `Lock`", entering(ours), entering(theirs)


def interfaces() -> None:
    cells: dict[tuple[str, str], dict[str, list[str]]] = {}
    for site in sites.everywhere():
        with apps.worker(app := apps.create(site), 1):
            app.set_current()
            for size in SMALL, LARGE:
                with ExitStack() as stack:
                    for name, peer, ours, theirs in _pairs(site, app, size, stack):
                        times = interleaved({"ours": ours, "theirs": theirs}, 5)
                        cell = cells.setdefault((name, peer), {}).setdefault(site.name, [])
                        cell.append(f"{ratio(*times.values()):.2f}")
    table("ratio: small, large", "against", *(site.name for site in sites.everywhere()))
    for names, by_site in cells.items():
        row(*names, *map(", ".join, by_site.values()))

    def importing(code: str) -> Trial:
        return timed(partial(subprocess.run, [sys.executable, "-c", code], check=True))

    compileall.compile_dir(ROOT / "celery_dlock", quiet=1)  # As pip has done for the others.
    plain = "from celery import Celery, Task"
    programs = {"Celery": plain, "and celery-singleton": f"{plain}; import celery_singleton"}
    programs["and celery-dlock"] = f"{plain}; import celery_dlock"
    compare("start Python, and import", {name: importing(x) for name, x in programs.items()}, 5)
