"""The tasks that are measured, and the workers that run them."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from celery import Celery
from celery.signals import worker_ready
from celery_singleton import Singleton

from celery_dlock import Rate, SingletonTask
from celery_dlock.backends import Claim, Name, open_backend

URL = os.environ["BENCHMARK_REDIS"]
app = Celery("benchmarks", broker=URL, backend=URL)
app.conf.dlock_backend_url = URL
store = redis.Redis.from_url(URL)
backend = open_backend(URL)


def empty(n: int) -> None:
    pass


def two_round_trips(n: int) -> None:
    """The least that a lock can do, if it is taken and released in the worker."""
    backend.acquire(Name(str(n)), Claim("owner", 30))
    backend.release(Name(str(n)), "owner")


def brief(n: int) -> None:
    time.sleep(0.005)
    if store.decr("left") == 0:
        store.rpush("done", 1)


def brief_or_retry(self: Any, n: int) -> None:
    lock = store.lock("peer", timeout=30)
    if not lock.acquire(blocking=False):
        raise self.retry(countdown=0.05, max_retries=10**6)
    try:
        brief(n)
    finally:
        lock.release()


@app.task(name="flag", ignore_result=True)
def flag() -> None:
    store.rpush("done", 1)


def timed(kind: str, seconds: float) -> None:
    started = time.monotonic()
    time.sleep(seconds)
    store.rpush(kind, f"{started} {time.monotonic()}")


timed_plain = app.task(timed, name="timed_plain", ignore_result=True)
timed_ours = app.task(
    timed, name="timed_ours", base=SingletonTask, lock_key="line", on_conflict="queue"
)
at_a_rate = app.task(
    timed,
    name="at_a_rate",
    ignore_result=True,
    base=SingletonTask,
    lock_key=[],
    lock_needs=lambda kind, seconds: [Rate(f"rate:{kind}", kind)],
)
empty_plain = app.task(empty, name="empty_plain", ignore_result=True)
empty_peer = app.task(empty, name="empty_peer", ignore_result=True, base=Singleton)
empty_ours = app.task(empty, name="empty_ours", ignore_result=True, base=SingletonTask)
empty_floor = app.task(two_round_trips, name="empty_floor", ignore_result=True)
brief_plain = app.task(brief, name="brief_plain")
brief_peer = app.task(brief_or_retry, name="brief_peer", bind=True)
brief_ours = app.task(
    brief, name="brief_ours", base=SingletonTask, lock_key="one", on_conflict="queue"
)


@worker_ready.connect
def _announce(**_: Any) -> None:
    store.rpush("done", 1)


def wait() -> None:
    """For the signal that the work is done."""
    for _ in range(900):  # One long BLPOP would outlast the client's timeout.
        if store.blpop(["done"], timeout=1):
            return
    raise TimeoutError("the worker did not finish")


@contextmanager
def worker(queue: str, slots: int, broker: str = URL, name: str = "") -> Iterator[int]:
    command = [sys.executable, "-m", "celery", "-q", "-A", __name__, "-b", broker]
    command += ["worker", "-l", "ERROR"]
    command += ["-Q", queue, "-n", name or queue, "-c", str(slots)]
    command += ["--without-mingle", "--without-gossip"]
    environment = {**os.environ, "C_FORCE_ROOT": "1", "PYTHONWARNINGS": "ignore"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            wait()
            yield process.pid
        finally:
            process.terminate()
