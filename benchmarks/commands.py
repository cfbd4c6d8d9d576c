"""Each command and the page, in a process that has started already."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

from celery import Celery
from celery.bin.base import CLIContext
from click.testing import CliRunner

from benchmarks import app as apps
from benchmarks import lines, runs, sites
from benchmarks.measure import ms, row, table, timed
from celery_dlock._celery.app import find_store
from celery_dlock._cli import dlock
from celery_dlock.backends import Name
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import Batch, Step
from celery_dlock.web import create_app

#: As many keys are held, and as many calls wait for one more.
SIZES = 10, 1000
COMMANDS = (
    "list",
    "show busy",
    "backlog",
    "check",
    "pause 0 600",
    "limit shared 5",
    "move --to-queue elsewhere -y",
    "break 1 -y",
    "resume 0",
    "flush * -y",
)


def _fill(app: Celery, size: int) -> None:
    store = find_store(app)
    for first in range(0, size, 100):
        names = map(Name, map(str, range(size)[first : first + 100]))
        store.backend.apply(Step([Batch((), leases.put(x, "owner", "{}", 600)) for x in names]))
    lines.lengthen(store, lines.last(store, "busy"), size - lines.count(store, "busy"))


def _command(app: Celery, line: str) -> None:
    result = CliRunner().invoke(dlock, line, obj=CLIContext(app, no_color=True, workdir=None))
    assert result.exit_code == 0 or line == "check", result.output or result.exception


def _page(app: Celery) -> None:
    assert create_app(app).test_client().get("/").status_code == 200


def commands() -> None:
    cells: dict[str, dict[str, list[str]]] = {}
    for site in sites.everywhere():
        for size in SIZES:
            app = apps.create(site)
            with apps.worker(app, 2) as _, runs.holding(app.tasks["queued"].delay):
                app.tasks["queued"].delay()
                runs.until(partial(lines.count, find_store(app), "busy"))
                _fill(app, size)
                work: dict[str, Callable[[], None]] = {"the page": partial(_page, app)}
                work |= {f"`{x.split()[0]}`": partial(_command, app, x) for x in COMMANDS}
                for name, each in work.items():
                    cells.setdefault(name, {}).setdefault(site.name, []).append(ms(timed(each)()))
    table(f"ms: with {SIZES[0]}, with {SIZES[1]:,}", *(site.name for site in sites.everywhere()))
    for name, by_site in cells.items():
        row(name, *map("; ".join, by_site.values()))
    start = partial(
        subprocess.run, [sys.executable, "-m", "celery", "--version"], capture_output=True
    )
    print(f"\nAny `celery` command takes {ms(timed(start, 2)())} ms to start.")
