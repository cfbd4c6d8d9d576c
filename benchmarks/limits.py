"""How much of a limit a backlog uses, and who gets it."""

from bisect import bisect_left

from celery import Celery

from benchmarks import app as apps
from benchmarks import lines, runs, sites
from benchmarks.app import SHARED_RATE, SHARED_SLOTS
from benchmarks.measure import ms, row, table
from benchmarks.runs import Run
from benchmarks.sites import Site
from celery_dlock._admission.state import WAITERS
from celery_dlock._celery.app import find_store
from celery_dlock._controls.pause import pause_in, resume_in

SECONDS = 3
TENANTS, BACKLOG, BODY, NEWCOMER = 1000, 20_000, 0.08, -1


def _share_of_rate(ran: list[Run], per_second: int) -> float:
    return (len(ran) - 1) / (ran[-1].start - ran[0].start) / per_second


def _at_a_rate(app: Celery, per_second: int) -> str:
    store, key, calls = find_store(app), f"r{per_second}", per_second * SECONDS
    runs.clear()
    pause_in(store, key, 600)
    for _ in range(calls):
        app.tasks["rate"].delay(per_second)
    runs.until(lambda: lines.count_all(store) >= calls)
    resume_in(store, key)
    starts = [run.start for run in runs.wait_for(calls)]
    most = max(bisect_left(starts, start + 1) - n for n, start in enumerate(starts))
    return f"{_share_of_rate(runs.so_far(), per_second):.1%}, {most}"


def rates() -> None:
    per_second, distant = (5, 20, 100), sites.away(sites.redis(), sites.DISTANT)
    table("share used, and most starts in a second", *(f"{n}/s" for n in per_second))
    for site in sites.on_redis(), Site("Redis, 12 to 28 ms away", sites.redis().url, distant):
        with apps.worker(app := apps.create(site), 12):
            row(site.name, *(_at_a_rate(app, n) for n in per_second))


def _script_time() -> tuple[int, int]:
    stats = sites.redis().client.info("commandstats")["cmdstat_evalsha"]
    return stats["usec"], stats["calls"]


def _with_a_newcomer(name: str, tenants: int) -> tuple[int, float, float]:
    """The calls that start ahead of it, the share used, and Redis's time for a step."""
    app = apps.create(sites.on_redis())
    store, seconds = find_store(app), BODY if name.startswith("Slots") else 0
    each, backlog = max(2, 200 // tenants), BACKLOG * tenants // TENANTS

    def park(callers: list[int]) -> None:
        wanted = lines.count_all(store) + len(callers)
        for n in callers:
            app.tasks[name].delay(n, seconds)
        runs.until(lambda: lines.count_all(store) >= wanted, 0.2)

    with apps.worker(app, SHARED_SLOTS + 2):
        pause_in(store, "shared", 600)
        park([0] * each)
        ((home, _),) = store.backend.names([WAITERS])
        lines.lengthen(store, lines.last(store, home.key), backlog - each)
        park([*range(1, tenants)] * each)
        park([NEWCOMER])
        before = _script_time()
        resume_in(store, "shared")
        runs.wait_for(max(tenants, 150))
        runs.until(lambda: any(run.n == NEWCOMER for run in runs.so_far()))
        ran, after = runs.so_far(), _script_time()
    sites.redis().client.flushall()
    used = _share_of_rate(ran, SHARED_RATE)
    if seconds:
        first, last = ran[SHARED_SLOTS].start, ran[-SHARED_SLOTS].start
        busy = sum(max(min(run.end, last) - max(run.start, first), 0) for run in ran)
        used = busy / (last - first) / SHARED_SLOTS
    ahead = [run.n for run in ran].index(NEWCOMER)
    return ahead, used, (after[0] - before[0]) / (after[1] - before[1]) / 1e6


def tenants() -> None:
    columns = "calls ahead of the newcomer", "share used", "ms in Redis for a step"
    table(f"{TENANTS:,} tenants", *columns, "the same with 10 tenants")
    for kind in "Slots", "Rate":
        for way in "`lock_fair_by`", "a key for each tenant":
            ahead, used, step = _with_a_newcomer(name := f"{kind}, {way}", TENANTS)
            row(name, f"{ahead:,}", f"{used:.1%}", ms(step), ms(_with_a_newcomer(name, 10)[2]))
