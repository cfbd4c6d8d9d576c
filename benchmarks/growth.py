"""What a step costs when its key has many holders, many waiters, or many processes."""

import logging
import multiprocessing
import statistics
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from typing import Any

from celery import Celery

from benchmarks import lines, runs, sites
from benchmarks.cycle import ours
from benchmarks.measure import interleaved, ms, row, table, timed
from celery_dlock import Lock
from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.gate import Gate
from celery_dlock._admission.link import Link
from celery_dlock._admission.terms import Granted, Taken
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Claim, open_backend
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._nodes.backend import NodeBackend
from celery_dlock.backends._step import Batch, Step
from tests.support.coordinators import Consul, ZooKeeper

HOLDERS, WAITERS = (1, 10_000), (1, 50_000)
PROCESSES, SECONDS = 32, 3
_TTL, _MESSAGE = 3600, "x" * 1000


class _Key:
    """A key with no Celery around it. It is its own courier."""

    def __init__(self, url: str, limit: int = 1) -> None:
        self.store = runtime.store_on(open_backend(url, prefix=token()), lambda _: self)
        self.gate, self.need = self.store.gate, Need("key", limit=limit)
        self.holder = self._acquire(self._request())

    def with_holders(self, holders: int) -> Callable[[], None]:
        for made in range(1, holders, 500):
            owners = (token() for _ in range(min(500, holders - made)))
            puts = [x for owner in owners for x in leases.put(self.need.name, owner, "{}", _TTL)]
            self.store.backend.apply(Step([Batch((), puts)]))
        return self._replace_holder

    def with_waiters(self, waiters: int) -> Callable[[], None]:
        self._park()
        lines.lengthen(self.store, lines.last(self.store, "key"), waiters - 1)
        return self._hand_over

    def starts_here(self, waiter: Waiter) -> bool:
        return True

    def wake(self, waiter: Waiter, message: bytes, handover: Any, *, redelivered: bool) -> None:
        self._woken = self._request(waiter, Place(waiter, waiter.turn, handover))

    def _replace_holder(self) -> None:
        self._release()
        self.holder = self._acquire(self._request())

    def _hand_over(self) -> None:
        """The holder leaves, the oldest starts, and one more joins to keep the length."""
        self._release()
        self.holder = self._acquire(self._woken)
        self._park()

    def _request(self, waiter: Waiter | None = None, place: Place | None = None) -> Request:
        waiter = waiter or Waiter(token(), self.need.name, (self.need,), _TTL, broker="broker")
        return Request(waiter, Claim(token(), _TTL, "{}"), place or Place())

    def _acquire(self, request: Request) -> tuple[Taken, Place]:
        got = self.gate.acquire(request)
        assert isinstance(got, Granted)
        return Taken(self.need.name, got.turn or request.claim.owner), request.place

    def _release(self) -> None:
        self.gate.release([self.holder[0]], self.holder[1])

    def _park(self) -> None:
        self.gate.acquire(request := self._request())
        assert self.gate.park(request, _MESSAGE, _TTL, always=True)


def _bytes(work: Callable[[], None]) -> float:
    def so_far() -> int:
        info = sites.redis().client.info("stats")
        return info["total_net_input_bytes"] + info["total_net_output_bytes"]

    first, before = so_far(), so_far()
    timed(work, 100)()
    return (so_far() - before - (before - first)) / 100


def _memory(work: Callable[[], None]) -> int:
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _filled(url: str) -> dict[str, Callable[[], None]]:
    work = {f"{n:,} holding": _Key(url, HOLDERS[-1]).with_holders(n) for n in HOLDERS}
    return work | {f"{n:,} waiting": _Key(url).with_waiters(n) for n in WAITERS}


def growth() -> None:
    on_redis, on_postgresql = _filled(sites.redis().url), _filled(sites.postgresql().url)
    times = [
        interleaved({name: timed(each, 20) for name, each in work.items()}, 11)
        for work in (on_redis, on_postgresql)
    ]
    table("", "ms on Redis", "ms on PostgreSQL", "kB to and from Redis", "kB of memory in Python")
    for name, work in on_redis.items():
        medians = (ms(statistics.median(each[name])) for each in times)
        row(name, *medians, f"{_bytes(work) / 1000:.1f}", f"{_memory(work) / 1000:.0f}")
    sites.redis().client.flushall()


def _around(method: Any, wrapper: Any) -> Any:
    return lambda *args, **kwargs: wrapper(method, *args, **kwargs)


def _contend(url: str, is_on_nodes: bool) -> Counter[str]:
    """A store on nodes repeats a request by itself, so its own tries are counted."""
    counts = Counter[str]()
    ours(url, token())  # To connect.

    def asking(method: Any, *args: Any, **kwargs: Any) -> Any:
        counts["requests"] += 1
        return method(*args, **kwargs)

    def stepping(method: Any, *args: Any, **kwargs: Any) -> Any:
        before, answer = counts["requests"], method(*args, **kwargs)
        counts.update(steps=1, tries=counts["requests"] - before)
        return answer

    asker, names = (NodeBackend, ["_try"]) if is_on_nodes else (Link, ["ask", "ask_alone"])
    for name in names:
        setattr(asker, name, _around(getattr(asker, name), asking))
    for name in "acquire", "park", "release":
        setattr(Gate, name, _around(getattr(Gate, name), stepping))
    runs.body()
    end = runs.wait_for(PROCESSES)[-1].end + SECONDS
    while time.monotonic() < end:
        with Lock("contended", backend=url):
            counts["cycles"] += 1
    return counts


def _contended(name: str, url: str, *, is_on_nodes: bool = False) -> None:
    runs.clear()
    ours(url)  # To import the driver before the forks.
    with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
        counts = sum(pool.starmap(_contend, [(url, is_on_nodes)] * PROCESSES, 1), Counter[str]())
    row(name, f"{counts['tries'] / counts['steps']:.2f}", counts["cycles"] // SECONDS)


def contention() -> None:
    Celery()  # Earlier benchmarks may have left several apps to choose from.
    logging.getLogger("celery_dlock.kazoo").disabled = True  # It outlives its server.
    table(f"{PROCESSES} processes on one key", "tries for a step", "cycles a second")
    for site in sites.on_redis(), sites.on_postgresql():
        _contended(site.name, site.store)
    for kind in ZooKeeper, Consul:
        with kind() as server:
            _contended(kind.__name__, server.url, is_on_nodes=True)
