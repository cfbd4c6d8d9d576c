"""How closely three workers with a backlog keep to a rate."""

import time
from bisect import bisect_left
from contextlib import ExitStack

from benchmarks import app
from celery_dlock import pause, resume
from celery_dlock.backends import Name, open_backend

WORKERS, SLOTS, SECONDS = 3, 4, 10


def _measure(per_second: int, parked: bool) -> None:
    rate, calls = f"{per_second}/s", per_second * SECONDS
    app.store.delete(rate)
    pause(f"rate:{rate}", 600 if parked else 0)
    for _ in range(calls):
        app.at_a_rate.apply_async((rate, 0), queue="rates")
    waitlist = open_backend(app.URL).waitlist
    while parked and waitlist and waitlist.length(Name(f"rate:{rate}", "rate")) < calls:
        time.sleep(0.2)
    resume(f"rate:{rate}")
    while app.store.llen(rate) < calls:
        time.sleep(0.2)
    starts = sorted(float(run.split()[0]) for run in app.store.lrange(rate, 0, -1))
    used = (calls - 1) / (starts[-1] - starts[0]) / per_second
    most = max(bisect_left(starts, start + 1) - n for n, start in enumerate(starts))
    case = rate + (", parked first" if parked else ", sent at once")
    print(f"  {case:<24}{used:7.1%} {most:6}", flush=True)


def rates() -> None:
    print(f"\n{SECONDS} s' worth of calls, {WORKERS} workers with {SLOTS} slots each")
    print("  Share of the rate that was used, and the most starts in any one second")
    with ExitStack() as workers:
        for n in range(WORKERS):
            workers.enter_context(app.worker("rates", SLOTS, name=f"rates{n}"))
        for per_second in 5, 100:
            for parked in True, False:
                _measure(per_second, parked)
