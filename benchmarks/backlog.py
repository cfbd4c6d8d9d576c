"""What ``dlock backlog`` costs when many keys have a waiter."""

import statistics
import tempfile
import time
from functools import partial

from benchmarks import sites
from benchmarks.measure import interleaved, ms, row, table, timed
from celery_dlock._admin.backlog import read
from celery_dlock._admission import changes
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store
from celery_dlock.backends import open_backend
from celery_dlock.backends._step import Batch

KEYS = 100, 100_000


def _parking(number: int) -> Batch:
    need = Need(f"key:{number}")
    waiter = Waiter(token(), need.name, (need,), 30, "task", queue="queue", since=time.time())
    return Batch((), changes.stored(changes.renewed(waiter, lines=(need.line,)), "{}", 3600))


def _filled(url: str, keys: int) -> Store:
    store = runtime.store_on(open_backend(url, {"timeout": 60}, token()), lambda _: None)
    for start in range(0, keys, 100):
        store.gate.lines.link.ask([_parking(number) for number in range(start, start + 100)])
    assert [each.waiting for each in read(store)] == [keys]
    return store


def backlog() -> None:
    table("store", *(f"ms with {keys:,} keys" for keys in KEYS))
    with tempfile.TemporaryDirectory() as folder:
        urls = {"Redis": sites.redis().url, "PostgreSQL": sites.postgresql().url}
        for name, url in (urls | {"SQLite": f"sqlite:///{folder}/locks.db"}).items():
            work = {str(keys): timed(partial(read, _filled(url, keys)), 20) for keys in KEYS}
            row(name, *(ms(statistics.median(each)) for each in interleaved(work, 11).values()))
    sites.redis().client.flushall()
