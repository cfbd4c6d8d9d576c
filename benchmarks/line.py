"""One busy key on a queue that it shares with unlocked tasks."""

import statistics
import time
from contextlib import nullcontext
from itertools import pairwise

from kombu import Connection

from benchmarks import app
from celery_dlock import Lock
from celery_dlock.backends import Name, open_backend
from tests.support.servers import RabbitMQ

CALLS, BODY = 60, 0.05
BACKLOG, OTHER_BODY = 80, 0.1
SLOTS, ROUNDS = 4, 3


class _Round:
    def __init__(self, connection: Connection, backlog: int) -> None:
        self._options = {"queue": "line", "connection": connection}
        self._backlog, self._others_sent = backlog, 0
        app.store.delete("locked", "unlocked")

    def run(self, parked: bool) -> tuple[float, float, float]:
        """Drain time over the sum of the bodies, the median gap, and the unlocked tasks' share."""
        waitlist = open_backend(app.URL).waitlist
        with Lock("line", backend=app.URL) if parked else nullcontext():
            self._top_up()
            for _ in range(CALLS):
                app.timed_ours.apply_async(("locked", BODY), **self._options)
            while parked and waitlist and waitlist.length(Name("line")) < CALLS:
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
            statistics.median(after[0] - before[1] for before, after in pairwise(runs)),
            others / (SLOTS * (last - first)),
        )

    def _top_up(self) -> None:
        for _ in range(self._backlog + app.store.llen("unlocked") - self._others_sent):
            app.timed_plain.apply_async(("unlocked", OTHER_BODY), **self._options)
            self._others_sent += 1
        time.sleep(0.05)


def _runs(kind: str) -> list[tuple[float, ...]]:
    return sorted(tuple(map(float, run.split())) for run in app.store.lrange(kind, 0, -1))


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
