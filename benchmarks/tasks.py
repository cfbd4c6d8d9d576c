"""Work on real prefork workers."""

import statistics
import time
from collections import defaultdict
from functools import partial
from typing import Any

import psutil

from benchmarks import app
from benchmarks.measure import compare, resident
from celery_dlock import Lock


def _send_and_run(task: Any, queue: str, numbers: range) -> float:
    started = time.perf_counter()
    for n in numbers:
        task.apply_async((n,), queue=queue)
    app.flag.apply_async(queue=queue)
    app.wait()
    return time.perf_counter() - started


def throughput() -> None:
    tasks = {
        "celery-singleton": app.empty_peer,
        "celery-dlock": app.empty_ours,
        "our two Redis scripts alone": app.empty_floor,
        "no lock": app.empty_plain,
    }
    costs = defaultdict(list)

    def trial(name: str) -> float:
        before = [_cpu(process) for process in processes]
        took = _send_and_run(tasks[name], "one", range(1500))
        costs[name].append([_cpu(p) - was for p, was in zip(processes, before, strict=True)])
        return took

    with app.worker("one", slots=1) as pid:
        main, server = psutil.Process(pid), psutil.Process(app.store.info()["process_id"])
        processes = [psutil.Process(), main, main.children()[0], server]
        trials = {name: partial(trial, name) for name in tasks}
        compare("Send and run 1,500 empty tasks with different keys, one slot", trials, 15)
    print("  Microseconds of CPU a task: sender, main process, child, Redis")
    for name, rounds in costs.items():
        medians = (statistics.median(column) / 1500 * 1e6 for column in zip(*rounds, strict=True))
        print(f"  {name:<34}", *(f"{median:6.0f}" for median in medians))


def _cpu(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def _drain(task: Any, queue: str) -> float:
    app.store.set("left", 300)
    started = time.perf_counter()
    for n in range(300):
        task.apply_async((n,), queue=queue)
    app.wait()
    return time.perf_counter() - started


def _park_and_drain() -> float:
    """The worst case: the key is held until all have left their slots for the waitlist."""
    app.store.set("left", 300)
    started = time.perf_counter()
    with Lock("one", backend=app.URL):
        for n in range(300):
            app.brief_ours.apply_async((n,), queue="four")
        app.flag.apply_async(queue="four")
        app.wait()
    app.wait()
    return time.perf_counter() - started


def drain() -> None:
    trials = {
        "no lock, one slot": partial(_drain, app.brief_plain, "one"),
        'celery-dlock, "queue"': partial(_drain, app.brief_ours, "four"),
        "the same, all parked first": _park_and_drain,
        "redis-py's Lock with self.retry": partial(_drain, app.brief_peer, "four"),
    }
    with app.worker("one", slots=1), app.worker("four", slots=4):
        compare("Drain 300 tasks of 5 ms on one key, four slots", trials, 7)


def memory() -> None:
    print("\nGrowth of a worker (main process and child) over 20,000 tasks with different keys")
    for name, task in ("no lock", app.empty_plain), ("celery-dlock", app.empty_ours):
        with app.worker("one", slots=1) as pid:
            before = resident(pid)
            _send_and_run(task, "one", range(20_000))
            stored = len(list(app.store.scan_iter("dlock:*")))
            print(f"  {name:<34}{resident(pid) - before:6.1f} MB, {stored} keys left", flush=True)
