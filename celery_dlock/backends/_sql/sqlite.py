"""SQLite through the standard library, for workers on one host."""

import os
import sqlite3
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from celery_dlock._native import mutex
from celery_dlock.backends._sql.base import SQLBackend
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.backends._urls import malformed

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS dlock_leases (
    digest TEXT PRIMARY KEY, scope TEXT NOT NULL, name TEXT NOT NULL,
    record TEXT NOT NULL, version TEXT NOT NULL, expires INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS dlock_leases_expires ON dlock_leases (expires);
CREATE TABLE IF NOT EXISTS dlock_waiters (
    digest TEXT NOT NULL, id TEXT NOT NULL, scope TEXT NOT NULL, name TEXT NOT NULL,
    place INTEGER NOT NULL, due INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (digest, id)
);
CREATE INDEX IF NOT EXISTS dlock_waiters_place ON dlock_waiters (digest, place, id);
CREATE INDEX IF NOT EXISTS dlock_waiters_due ON dlock_waiters (digest, due);
CREATE INDEX IF NOT EXISTS dlock_waiters_scope ON dlock_waiters (scope, digest);
"""


class _Files:
    """The connections of this process: one for each file, and none while the process forks.

    SQLite keeps track of its file locks in the process's memory, and a fork would copy that. So
    all backends of a process share one instance. No call into SQLite yields to a greenlet.
    """

    def __init__(self) -> None:
        self._mutex = mutex()
        self._connections: dict[Path, sqlite3.Connection] = {}
        os.register_at_fork(
            before=self._lock_and_close,
            after_in_parent=self._mutex.release,
            after_in_child=self._mutex.release,
        )

    def execute(self, path: Path, statement: str, values: dict[str, Value]) -> Result:
        with self._mutex:
            if path not in self._connections:
                self._connections[path] = _connect(path)
            cursor = self._connections[path].execute(statement, values)
            return Result(cursor.fetchall(), cursor.rowcount)

    def _lock_and_close(self) -> None:
        self._mutex.acquire()
        while self._connections:
            self._connections.popitem()[1].close()


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    connection.create_function("dlock_now", 0, lambda: time.time_ns() // 1000)
    # By default, one row that is not UTF-8 would fail the whole statement.
    connection.text_factory = lambda text: text.decode(errors="replace")
    try:
        connection.executescript(_SCHEMA)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


_files = _Files()


class SQLiteBackend(SQLBackend):
    _now = "dlock_now()"

    def __init__(self, url: str, prefix: str, **options: object) -> None:
        super().__init__(url, prefix, **options)
        parts = urlsplit(url)
        path = unquote(parts.path[1:])
        if parts.netloc or path in ("", ":memory:"):
            raise malformed(url, "it must name a file", "sqlite:////absolute/path/locks.db")
        self._path = Path(path).resolve()

    def _execute(self, statement: str, values: dict[str, Value]) -> Result:
        # SQLite's own busy timeout would hold the mutex, and does not cover the switch to WAL.
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return _files.execute(self._path, statement, values)
            except sqlite3.Error as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise self.unavailable(error) from None
            time.sleep(0.002)
