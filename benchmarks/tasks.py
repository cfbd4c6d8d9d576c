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


def _report(work: str, peer: str, baseline: Trial, rounds: int, trials: dict[str, Trial]) -> None:
    times = interleaved({peer: baseline, **trials}, rounds)
    for name in trials:
        own = times[name]
        row(name or work, peer, f"{ratio(own, times[peer]):.2f}", f"{statistics.median(own):.2f}")


def _park(app: Celery) -> float:
    task, store = app.tasks["queued"], find_store(app)
    with runs.holding(task.delay):
        started = time.monotonic()
        for n in range(PARKED):
            task.delay(n)
        runs.until(lambda: lines.count(store, "busy") >= PARKED)
        return time.monotonic() - started


def _chord(app: Celery, wrap: Callable[[Any], Any]) -> float:
    runs.clear()
    member, started = app.tasks["member"], time.monotonic()
    wrap(chord([member.si(n) for n in range(MEMBERS)], member.si(), app=app)).delay()
    return runs.wait_for(MEMBERS + 1)[-1].end - started


def tasks() -> None:
    table("work", "against", "ratio", "s")
    one, four = apps.create(sites.on_redis()), apps.create(sites.on_redis())
    with apps.worker(one, 1), apps.worker(four, 4):
        empty = {name: partial(send_and_run, task, EMPTY) for name, task in one.tasks.items()}
        floors = {
            "our two requests, from a plain task": empty["two requests"],
            "the same tasks with no lock": empty["plain"],
        }
        work = f"{EMPTY:,} empty tasks with different keys, one slot"
        _report(work, "celery-singleton", empty["singleton"], 5, {"": empty["ours"], **floors})

        plain, ours = (
            partial(send_and_run, x, BRIEF, 0.005)
            for x in (one.tasks["plain"], four.tasks["queued"])
        )
        work = f"{BRIEF} calls of 5 ms on one key, four slots"
        _report(work, "no lock on one slot", plain, 3, {"": ours})

        plain = partial(_chord, four, lambda workflow: workflow)
        ours = partial(_chord, four, partial(exclusive, key="chord", on_conflict="queue"))
        _report(
            f"a chord of {MEMBERS:,} inside `exclusive`", "the plain chord", plain, 3, {"": ours}
        )

        plain, ours = partial(send_and_run, four.tasks["plain"], PARKED), partial(_park, four)
        _report(f"parking {PARKED:,} calls", "running as many empty tasks", plain, 1, {"": ours})
