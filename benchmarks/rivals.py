"""One busy key, beside Procrastinate and DBOS. Run as a module, this is a rival's worker."""

import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks import app as apps
from benchmarks import runs, sites
from benchmarks.measure import ms, row, table
from benchmarks.relay import BODY, CALLS
from benchmarks.sites import Site

SLOTS, ROUNDS = 4, 5
#: By default Procrastinate polls every 5 s, and DBOS every second.
POLLING = 0.001

Send = Callable[[int, float], object]


def _procrastinate_app(url: str) -> Any:
    import procrastinate

    logging.getLogger("procrastinate").setLevel(logging.ERROR)
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))

    @app.task(name="body", lock="busy")
    async def _(n: int, seconds: float) -> None:  # A coroutine spares it the way to a thread.
        runs.body(n, seconds)

    return app


@contextmanager
def _procrastinate(site: Site, slots: int) -> Iterator[Send]:
    with _procrastinate_app(sites.postgresql().url).open() as app:
        if not app.check_connection():
            app.schema_manager.apply_schema()
        with apps.process("-m", __name__, "procrastinate", site.store, str(slots)):
            yield lambda n, seconds: app.tasks["body"].defer(n=n, seconds=seconds)


@contextmanager
def _dbos(site: Site) -> Iterator[Send]:
    from dbos import DBOSClient

    with apps.process("-m", __name__, "dbos", site.store, str(SLOTS)):
        client = DBOSClient(system_database_url=sites.postgresql().url)
        yield partial(client.enqueue, {"queue_name": "busy", "workflow_name": "body"})
        client.destroy()


@contextmanager
def _celery(site: Site, task: str, slots: int) -> Iterator[Send]:
    with apps.worker(app := apps.create(site), slots):
        yield app.tasks[task].delay


@contextmanager
def _relay(site: Site) -> Iterator[Send]:
    with _celery(site, "relay", SLOTS) as send:
        yield lambda n, seconds: n < 0 and send(n, seconds)  # The first starts all others.


def _drain(send: Send) -> tuple[float, float]:
    """The time from the first start to the last end over the sum of the bodies, and the gap."""
    with runs.holding(send):
        for n in range(CALLS):
            send(n, BODY)
        time.sleep(0.4)  # For the last of them to reach the line.
    ran = runs.wait_for(CALLS)
    whole, busy = ran[-1].end - ran[0].start, sum(run.end - run.start for run in ran)
    return whole / busy, (whole - busy) / (CALLS - 1)


def rivals() -> None:
    contenders = {
        "celery-dlock on PostgreSQL": (
            sites.on_postgresql,
            partial(_celery, task="queued", slots=SLOTS),
        ),
        "celery-dlock on Redis": (sites.on_redis, partial(_celery, task="queued", slots=SLOTS)),
        "Procrastinate, one slot": (sites.on_postgresql, partial(_procrastinate, slots=1)),
        "DBOS": (sites.on_postgresql, _dbos),
        "no lock, but a commit and a direct start": (sites.on_postgresql, _relay),
        "Celery with no lock, one slot": (sites.on_redis, partial(_celery, task="plain", slots=1)),
    }
    table("", "ratio on loopback", "idle ms", "ratio 2 ms away", "idle ms")
    for name, (site, contender) in contenders.items():
        cells = []
        for far in False, True:
            with contender(site(far=far)) as send:
                rounds = [_drain(send) for _ in range(ROUNDS)]
            whole, gap = map(statistics.median, zip(*rounds, strict=True))
            cells += [f"{whole:.2f}", ms(gap)]
        row(name, *cells)


def _work(rival: str, url: str, slots: str) -> None:
    if rival == "procrastinate":
        app = _procrastinate_app(url)
        runs.body()
        app.run_worker(concurrency=int(slots), fetch_job_polling_interval=POLLING)
        return
    from dbos import DBOS

    DBOS(config={"name": "benchmarks", "system_database_url": url, "log_level": "ERROR"})
    DBOS.workflow(name="body")(runs.body)
    DBOS.launch()
    DBOS.register_queue("busy", global_concurrency=1, polling_interval_sec=POLLING)
    runs.body()
    time.sleep(3600)


if __name__ == "__main__":
    _work(*sys.argv[1:])
