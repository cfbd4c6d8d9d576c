"""The tasks that are measured, and the workers that run them."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import celery_once
import celery_singleton
from celery import Celery
from celery.signals import worker_ready

from benchmarks import relay, runs
from benchmarks.sites import Site
from celery_dlock import Rate, SingletonTask, Slots, compat
from celery_dlock._celery.app import find_store
from celery_dlock._celery.results import NotStarted
from celery_dlock._core.ids import token
from celery_dlock.backends import Name
from celery_dlock.backends._step import Alone

SHARED_RATE = 100


def create(site: Site, prefix: str = "") -> Celery:
    """Each app has its own queue and prefix, so nothing is left over from another."""
    app, prefix = (
        Celery(broker=site.broker, backend=site.broker, set_as_current=False),
        prefix or token(),
    )
    app.conf.update(
        task_default_queue=prefix,
        task_ignore_result=True,
        dlock_backend_url=site.store,
        dlock_prefix=prefix,
        singleton_backend_url=site.broker,
        ONCE={"backend": "celery_once.backends.Redis", "settings": {"url": site.broker}},
    )
    ours = {"base": SingletonTask}
    shared: dict[str, Slots | Rate] = {f"{n} Slots": Slots("shared", n) for n in (10, 100)}
    shared["Rate"] = Rate("shared", f"{SHARED_RATE}/s")
    tasks: dict[str, dict[str, Any]] = {
        "plain": {},
        "member": {"ignore_result": False},
        "ours": ours,
        "queued": {**ours, "lock_key": "busy", "on_conflict": "queue"},
        "singleton": {"base": celery_singleton.Singleton},
        "once": {"base": celery_once.QueueOnce},
        "compat.Singleton": {"base": compat.Singleton},
        "compat.QueueOnce": {"base": compat.QueueOnce},
        "rate": {**ours, "lock_key": [], "lock_needs": lambda n, **_: [Rate(f"r{n}", f"{n}/s")]},
    }
    for kind, need in shared.items():
        limited = {**ours, "lock_needs": [need], "on_conflict": "queue"}
        tasks[f"{kind}, `lock_fair_by`"] = {**limited, "lock_key": [], "lock_fair_by": "{n}"}
        tasks[f"{kind}, a key for each tenant"] = {**limited, "lock_key": "tenant:{n}"}
    for name, options in tasks.items():
        app.task(runs.body, name=name, shared=False, lazy=False, **options)

    @app.task(name="two requests", shared=False, lazy=False)
    def least_locking(n: int, seconds: float = 0) -> None:
        two_requests(backend, str(n))
        runs.body(n, seconds)

    @app.task(name="ignore", shared=False, lazy=False)
    def least_parking(n: int) -> None:
        least_locking.run(n)
        raise NotStarted

    app.task(least_locking.run, name="locking member", ignore_result=False, shared=False)
    relay.add_to(app)
    backend = find_store(app).backend
    return app


def two_requests(backend: Any, key: str) -> None:
    """The least that a lock can do, with none of our code above the store."""
    name, others = Name(key), [Name(key, "@line.lock")]
    backend.apply_alone(Alone(name, "owner", "owner", others, "{}", 30_000_000))
    backend.apply_alone(Alone(name, "owner", "owner", others))


@contextmanager
def process(*arguments: str) -> Iterator[None]:
    """Runs Python until the block ends. It says with one run that it is ready."""
    environment = {**os.environ, "C_FORCE_ROOT": "1", "PYTHONWARNINGS": "ignore"}
    runs.clear()
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=environment,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as started:
        try:
            runs.until(lambda: runs.so_far() or started.poll() is not None)
            assert started.poll() is None, f"{arguments} did not start"
            runs.clear()
            yield
        finally:
            os.killpg(started.pid, signal.SIGKILL)


def worker(app: Celery, slots: int) -> Any:
    conf = app.conf
    return process(
        "-m", __name__, conf.broker_url, conf.dlock_backend_url, conf.dlock_prefix, str(slots)
    )


def send_and_run(task: Any, calls: int, seconds: float = 0) -> float:
    runs.clear()
    started, first = time.monotonic(), time.monotonic_ns()
    for n in range(first, first + calls):
        task.delay(n, seconds) if seconds else task.delay(n)
    return runs.wait_for(calls)[-1].end - started


if __name__ == "__main__":
    broker, store, prefix, slots = sys.argv[1:]
    worker_ready.connect(lambda **_: runs.body(), weak=False)
    options = ["-l", "ERROR", "-c", slots, "-n", token(), "--without-mingle", "--without-gossip"]
    create(Site("", broker, store), prefix).worker_main(["worker", *options])
