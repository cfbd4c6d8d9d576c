"""Many calls on real prefork workers, from the first ``delay`` to the last end."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Celery, chord

from benchmarks import app as apps
from benchmarks import lines, runs, sites
from benchmarks.app import send_and_run
from benchmarks.measure import Trial, interleaved, ratio, row, table
from celery_dlock import exclusive
from celery_dlock._celery.app import find_store

EMPTY, BRIEF, PARKED, MEMBERS = 1000, 300, 10_000, 1000


def _report(trials: dict[str, Trial], peer: str, baseline: Trial, rounds: int) -> None:
    times = interleaved({peer: baseline, **trials}, rounds)
    for name in trials:
        own = times[name]
        row(name, peer, f"{ratio(own, times[peer]):.2f}", f"{statistics.median(own):.2f}")


def _park(app: Celery) -> float:
    task, store = app.tasks["queued"], find_store(app)
    with runs.holding(task.delay):
        started = time.monotonic()
        for n in range(PARKED):
            task.delay(n)
        runs.until(lambda: lines.count(store, "busy") >= PARKED)
        return time.monotonic() - started


def _chord(app: Celery, wrap: Callable[[Any], Any], name: str = "member") -> float:
    runs.clear()
    member, started = app.tasks[name], time.monotonic()
    wrap(chord([member.si(n) for n in range(MEMBERS)], member.si(0), app=app)).delay()
    return runs.wait_for(MEMBERS + 1)[-1].end - started


def tasks() -> None:
    table("work", "against", "ratio", "s")
    one, four = apps.create(sites.on_redis()), apps.create(sites.on_redis())

    def running(app: Celery, task: str, calls: int, seconds: float = 0) -> Trial:
        return partial(send_and_run, app.tasks[task], calls, seconds)

    with apps.worker(one, 1), apps.worker(four, 4):
        trials = {
            f"{EMPTY:,} empty tasks with different keys, one slot": running(one, "ours", EMPTY),
            "plain tasks that make our two requests": running(one, "two requests", EMPTY),
            "plain tasks": running(one, "plain", EMPTY),
        }
        _report(trials, "celery-singleton", running(one, "singleton", EMPTY), 5)

        trials = {
            f"{BRIEF} calls of 5 ms on one key, four slots": running(four, "queued", BRIEF, 0.005),
            "plain tasks that make our two requests": running(one, "two requests", BRIEF, 0.005),
        }
        _report(trials, "no lock on one slot", running(one, "plain", BRIEF, 0.005), 3)

        locked = partial(exclusive, key="chord", on_conflict="queue")
        trials = {f"a chord of {MEMBERS:,} inside `exclusive`": partial(_chord, four, locked)}
        floor = partial(_chord, four, lambda plain: plain, "locking member")
        trials["a plain chord whose tasks make our two requests"] = floor
        _report(trials, "the plain chord", partial(_chord, four, lambda plain: plain), 3)

        trials = {
            f"parking {PARKED:,} calls": partial(_park, four),
            "plain tasks that make two requests and are ignored": running(four, "ignore", PARKED),
        }
        _report(trials, "as many empty tasks", running(four, "plain", PARKED), 1)
