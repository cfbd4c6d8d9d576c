"""How much of a limit a backlog uses, and who gets it."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager

from celery import Celery

from benchmarks import app as apps
from benchmarks import lines, runs, sites
from benchmarks.app import SHARED_RATE
from benchmarks.measure import ms, row, table
from benchmarks.runs import Run
from benchmarks.sites import Site
from celery_dlock._admission.state import WAITERS
from celery_dlock._celery.app import find_store
from celery_dlock._controls.pause import pause_in, resume_in

SECONDS = 3
TENANTS, BACKLOG, NEWCOMER = 1000, 20_000, -1
#: A slot is idle for a moment after each body, so its use depends on their length.
BODIES = ("10 Slots", 0.08), ("10 Slots", 0.2), ("Rate", 0.0)
WAYS = "`lock_fair_by`", "a key for each tenant"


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


def _work_of_redis() -> tuple[int, int, int]:
    """Its scripts, their microseconds, and all other commands, most of which they have run."""
    stats = sites.redis().client.info("commandstats")
    scripts = stats.pop("cmdstat_evalsha")
    return scripts["calls"], scripts["usec"], sum(each["calls"] for each in stats.values())


def _share_of_slots(ran: list[Run], slots: int) -> float:
    first, last = ran[slots].start, ran[-slots].start
    busy = sum(max(min(run.end, last) - max(run.start, first), 0) for run in ran)
    return busy / (last - first) / slots


@contextmanager
def _backlog(app: Celery, name: str, seconds: float, slots: int, tenants: int) -> Iterator[None]:
    """A worker, and the calls of all tenants behind a pause. A newcomer's is the last."""
    store, each = find_store(app), 2 * TENANTS // tenants

    def park(callers: list[int]) -> None:
        wanted = lines.count_all(store) + len(callers)
        for n in callers:
            app.tasks[name].delay(n, seconds)
        runs.until(lambda: lines.count_all(store) >= wanted, 0.2)

    with apps.worker(app, slots + 2):
        pause_in(store, "shared", 600)
        park([0] * each)
        ((home, _),) = store.backend.names([WAITERS])
        lines.lengthen(store, lines.last(store, home.key), BACKLOG - each)
        park([*range(1, tenants)] * each)
        park([NEWCOMER])
        yield
    sites.redis().client.flushall()


def _until_the_newcomer(app: Celery) -> list[Run]:
    resume_in(find_store(app), "shared")
    runs.wait_for(TENANTS)
    runs.until(lambda: any(run.n == NEWCOMER for run in runs.so_far()))
    return runs.so_far()


def _with_a_newcomer(name: str, seconds: float, tenants: int) -> tuple[int, float, float, float]:
    """The calls that start ahead of it, the share used, and a step's time and commands."""
    with _backlog(app := apps.create(sites.on_redis()), name, seconds, 10, tenants):
        before, ran, after = _work_of_redis(), _until_the_newcomer(app), _work_of_redis()
    used = _share_of_slots(ran, 10) if seconds else _share_of_rate(ran, SHARED_RATE)
    ahead = [run.n for run in ran].index(NEWCOMER)
    steps, micros, commands = (x - y for x, y in zip(after, before, strict=True))
    return ahead, used, micros / steps / 1e6, commands / steps


def tenants() -> None:
    step = "for a step: with 10, with 1,000"
    columns = (
        "body, ms",
        "calls ahead of the newcomer",
        "share used",
        f"ms in Redis {step}",
        "its commands",
    )
    table(f"{TENANTS:,} tenants", *columns)
    for kind, seconds in BODIES:
        for way in WAYS:
            ahead, used, *many = _with_a_newcomer(name := f"{kind}, {way}", seconds, TENANTS)
            _, _, *few = _with_a_newcomer(name, seconds, 10)
            costs = f"{ms(few[0])}; {ms(many[0])}", f"{few[1]:.0f}; {many[1]:.0f}"
            row(name, ms(seconds), f"{ahead:,}", f"{used:.1%}", *costs)


def _at_many_slots(site: Site, way: str) -> str:
    with _backlog(app := apps.create(site), f"100 Slots, {way}", 1, 100, TENANTS):
        return f"{_share_of_slots(_until_the_newcomer(app), 100):.1%}"


def slots() -> None:
    everywhere = sites.everywhere()
    table("share of 100 Slots used", *(site.name for site in everywhere))
    for way in WAYS:
        row(way, *(_at_many_slots(site, way) for site in everywhere))
