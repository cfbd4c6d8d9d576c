"""One busy key on a queue that it shares with unlocked tasks."""

import statistics
import time
from contextlib import nullcontext
from itertools import pairwise

from kombu import Connection

from benchmarks import app
from benchmarks.measure import resident
from celery_dlock import Lock
from celery_dlock._waitlist.dispatch import waitlist_of
from celery_dlock.backends import Name
from tests.support.servers import RabbitMQ

CALLS, BODY = 60, 0.05
BACKLOG, OTHER_BODY = 80, 0.1
SLOTS, ROUNDS = 4, 3
HAND_OVERS = 500


class _Round:
    def __init__(self, connection: Connection, backlog: int) -> None:
        self._options = {"queue": "line", "connection": connection}
        self._backlog, self._others_sent = backlog, 0
        app.store.delete("locked", "unlocked")

    def run(self, parked: bool) -> tuple[float, float, float]:
        """Drain time over the sum of the bodies, the median gap, and the unlocked tasks' share."""
        with Lock("line", backend=app.URL) if parked else nullcontext():
            self._top_up()
            for _ in range(CALLS):
                app.timed_ours.apply_async(("locked", BODY), **self._options)
            while parked and _waiters() < CALLS:
                self._top_up()
        while app.store.llen("locked") < CALLS:
            self._top_up()
        while app.store.llen("unlocked") < self._others_sent:
            time.sleep(0.1)
        runs = _runs("locked")
        first, last = runs[0][0], runs[-1][1]
        others = sum(max(min(end, last) - max(start, first), 0) for start, end in _runs("unlocked"))
        return (
            (last - first) / sum(end - start for start, end in runs),
            _median_gap(runs),
            others / (SLOTS * (last - first)),
        )

    def _top_up(self) -> None:
        for _ in range(self._backlog + app.store.llen("unlocked") - self._others_sent):
            app.timed_plain.apply_async(("unlocked", OTHER_BODY), **self._options)
            self._others_sent += 1
        time.sleep(0.05)


def _waiters() -> int:
    return waitlist_of(app.backend).length(Name("line"))


def _runs(kind: str) -> list[tuple[float, ...]]:
    return sorted(tuple(map(float, run.split())) for run in app.store.lrange(kind, 0, -1))


def _median_gap(runs: list[tuple[float, ...]]) -> float:
    return statistics.median(after[0] - before[1] for before, after in pairwise(runs))


def _measure(name: str, broker: str) -> None:
    with app.worker("line", SLOTS, broker), app.app.connection_for_write(broker) as connection:
        for backlog in 0, BACKLOG:
            for parked in False, True:
                rounds = [_Round(connection, backlog).run(parked) for _ in range(ROUNDS)]
                ratio, gap, share = map(statistics.median, zip(*rounds, strict=True))
                case = f"{name}, backlog {backlog}" + (", parked first" if parked else "")
                print(f"  {case:<38}{ratio:6.2f} {gap * 1000:7.1f} ms {share:6.0%}", flush=True)


def line() -> None:
    print(f"\nDrain {CALLS} calls of {BODY * 1000:.0f} ms on one key, {SLOTS} slots, prefetch 4")
    print(f"  Medians of {ROUNDS} rounds: time from the first start to the last end over the sum")
    print("  of the bodies, gap between two calls, unlocked tasks' share of the slots")
    _measure("Redis", app.URL)
    with RabbitMQ() as rabbitmq:
        _measure("RabbitMQ", rabbitmq.url)


def _with_waiters(waiters: int) -> tuple[float, float]:
    """The median gap, and the worker's memory after the last hand-over."""
    app.store.flushall()
    with app.worker("line", SLOTS) as pid:
        with Lock("line", backend=app.URL):
            for _ in range(waiters):
                app.timed_ours.apply_async(("locked", 0.005), queue="line")
            while _waiters() < waiters:
                time.sleep(0.2)
        while app.store.llen("locked") < HAND_OVERS:
            time.sleep(0.2)
        return _median_gap(_runs("locked")[:HAND_OVERS]), resident(pid)


def length() -> None:
    print(f"\nThe first {HAND_OVERS} hand-overs of a long line, on a new worker with {SLOTS} slots")
    print(f"  Medians of {ROUNDS} rounds: gap between two calls, memory of all of its processes")
    sizes = (1000, 10_000)
    rounds = [[_with_waiters(n) for n in sizes] for _ in range(ROUNDS)]
    for n, results in zip(sizes, zip(*rounds, strict=True), strict=True):
        gap, memory = map(statistics.median, zip(*results, strict=True))
        print(f"  {n:>6,} waiters {gap * 1000:7.2f} ms {memory:7.1f} MB", flush=True)
