"""How costs grow from 1,000 to 10,000."""

import _thread
import json
import time
from contextlib import closing
from functools import partial
from typing import Any

from benchmarks.app import URL, store
from benchmarks.measure import Trial, compare, timed
from celery_dlock import Lock
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._runtime import runtime
from celery_dlock._waitlist.dispatch import Wake, waitlist_of
from celery_dlock._waitlist.sweep import SWEEP_INTERVAL, Sweep
from celery_dlock._waitlist.waiter import WaiterInfo
from celery_dlock.backends import Claim, Name, open_backend
from celery_dlock.backends._swap import digest
from tests.support.databases import MariaDB, MySQL, PostgreSQL

SIZES = (1000, 10_000)
WAITER = WaiterInfo("broker", "task", "id", limit=1, turn=600)
MESSAGE = b"x" * 1000


class _Line:
    """Waitlists with no broker behind them, whose cost does not depend on the waiters."""

    def __init__(self, url: str = URL) -> None:
        self.backend = open_backend(url, prefix=f"growth-{token()}")
        self.store = runtime.store_on(self.backend, lambda _: self._publish)
        self.owner = "holder"

    def fill(self, keys: int, waiters: int) -> "_Line":
        for key in map(str, range(keys)):
            self.backend.acquire(Name(key), Claim(self.owner, 3600))
            for _ in range(waiters):
                self._park(key)
        return self

    def fill_quietly(self, keys: int) -> "_Line":
        """Held keys with one waiter each, as a sweep leaves them."""
        waitlist, entry = waitlist_of(self.backend), WAITER.wrap(MESSAGE)
        for first in range(0, keys, 1000):
            for key in map(str, range(first, first + 1000)):
                self.backend.acquire(Name(key), Claim(self.owner, 3600))
                waitlist.park(Name(key), token(), entry, due=3600, room=1)
            for name in waitlist.neglected(2000):
                waitlist.postpone(name, 3600)
        return self

    def copy_rows(self, server: Any, keys: int) -> "_Line":
        """The same on SQL, in bulk: a commit for each row would take a quarter of an hour."""
        self.backend.acquire(Name("0"), Claim(self.owner, 3600))
        prefix, entry = self.backend.prefix, WAITER.wrap(MESSAGE)
        scope, schedule = digest(prefix), digest(prefix, "schedule")
        ((record, end),) = server.run(
            f"SELECT record, expires FROM dlock_leases WHERE scope = '{scope}'"
        )
        self.backend.release(Name("0"), self.owner)
        names = {digest(prefix, str(n), "lock"): json.dumps([str(n), "lock"]) for n in range(keys)}
        rows = sorted(names.items())
        with closing(server.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute("BEGIN")
            cursor.executemany(
                "INSERT INTO dlock_leases VALUES (%s, %s, %s, %s, %s, %s)",
                [(row, scope, name, record, "v", end) for row, name in rows],
            )
            cursor.executemany(
                "INSERT INTO dlock_waiters VALUES (%s, %s, %s, %s, %s, %s, %s)",
                [(row, "a", scope, name, 1, end, entry) for row, name in rows]
                + [(schedule, row, schedule, "", 1, end, b"") for row, _ in rows],
            )
            cursor.execute("COMMIT")
            table = "" if server.scheme == "postgresql" else "TABLE"
            cursor.execute(f"ANALYZE {table} dlock_leases, dlock_waiters")
        return self

    def hand_over(self) -> None:
        """The holder leaves, the oldest is woken, and one more joins to keep the length."""
        self.backend.release(Name("0"), self.owner)
        self.store.line.wake(Name("0"))
        self._park("0")

    def sweep(self, broker: str = "") -> None:
        """By default as a new broker, so that this sweep is the elected one."""
        Sweep(self.store.env, self.store.line, broker or token()).run()

    def _park(self, key: str) -> None:
        self.store.line.park(WAITER._replace(id=token(), needs=(Need(key),)), MESSAGE)

    def _publish(self, message: bytes, wake: Wake) -> None:
        self.owner = wake.turn


def waiters() -> None:
    trials = {f"{n:,} waiters": timed(_Line().fill(1, n).hand_over, 200) for n in SIZES}
    compare("One hand-over", trials, 21)


def _scripts_run() -> int:
    stats: Any = store.info("commandstats")
    return int(stats["cmdstat_evalsha"]["calls"])


def leases() -> None:
    print("\nLeases held by one process for 15 s at ttl=3")
    for n in SIZES:
        locks = [Lock(f"held:{i}", backend=URL, ttl=3) for i in range(n)]
        held = [lock.__enter__() for lock in locks]
        before = _scripts_run()
        time.sleep(15)
        requests, lost = _scripts_run() - before, sum(lease.lost for lease in held)
        for lock in locks:
            lock.release()
        print(f"  {n:>6,} leases: {lost} lost, {requests} requests, {_thread._count()} thread")


def _among(trial: Trial, others: int) -> float:
    store.mset({f"other:{i}": 1 for i in range(others)})
    try:
        return trial()
    finally:
        store.delete(*(f"other:{i}" for i in range(others)))


def _redis_cpu() -> float:
    info: Any = store.info("cpu")
    return float(info["used_cpu_sys"] + info["used_cpu_user"])


def sweeps() -> None:
    trials = {f"{n:,} keys": timed(_Line().fill_quietly(n).sweep, 3) for n in (1000, 100_000)}
    compare("A sweep on Redis, when each key has a waiter and nothing is due", trials, 11)
    store.flushall()
    for kind in PostgreSQL, MariaDB, MySQL:
        with kind() as server:
            lines = {n: _Line(server.url).copy_rows(server, n) for n in (1000, 100_000)}
            trials = {f"{n:,} keys": timed(line.sweep, 3) for n, line in lines.items()}
            compare(f"The same on {kind.__name__}", trials, 11)
    sweep = timed(_Line().fill(10, 1).sweep, 20)
    trials = {f"among {n:,} other keys": partial(_among, sweep, n) for n in (*SIZES, 100_000)}
    compare("The elected worker's sweep of 10 keys with waiters", trials, 11)
    print("\nRedis CPU for the sweeps of 1,000 idle workers, as a share of one core")
    for name, line in ("no one waits", _Line()), ("10 keys have waiters", _Line().fill(10, 1)):
        before = _redis_cpu()
        for _ in range(10_000):
            line.sweep("broker")
        print(f"  {name:<34}{(_redis_cpu() - before) / 10 / SWEEP_INTERVAL:6.1%}")
