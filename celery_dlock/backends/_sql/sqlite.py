"""SQLite through the standard library, for workers on one host."""

import os
import sqlite3
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from celery_dlock._native import mutex
from celery_dlock.backends._sql.base import Result, SQLBackend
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

# SQLite keeps its file locks in the process's memory, which a fork copies. So a process has one
# connection for each file, and none while it forks. No call into SQLite yields to a greenlet.
_guard = mutex()
_connections: dict[Path, sqlite3.Connection] = {}


def _close_all() -> None:
    _guard.acquire()
    while _connections:
        _connections.popitem()[1].close()


os.register_at_fork(
    before=_close_all, after_in_parent=_guard.release, after_in_child=_guard.release
)


class SQLiteBackend(SQLBackend):
    _now = "dlock_now()"

    def __init__(self, url: str, prefix: str, **options: Any) -> None:
        super().__init__(url, prefix, **options)
        parts = urlsplit(url)
        path = unquote(parts.path[1:])
        if parts.netloc or path in ("", ":memory:"):
            raise malformed(url, "it must name a file", "sqlite:////absolute/path/locks.db")
        self._path = Path(path).resolve()

    def _execute(self, statement: str, values: dict[str, Any]) -> Result:
        # SQLite's own busy timeout would wait under the guard, and it misses the switch to WAL.
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                with _guard:
                    cursor = self._connection().execute(statement, values)
                    return Result(cursor.fetchall(), cursor.rowcount)
            except sqlite3.Error as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise self.unavailable(error) from None
            time.sleep(0.002)

    def _connection(self) -> sqlite3.Connection:
        if self._path not in _connections:
            connection = sqlite3.connect(
                self._path, timeout=0, isolation_level=None, check_same_thread=False
            )
            connection.create_function("dlock_now", 0, lambda: time.time_ns() // 1000)
            try:
                connection.executescript(_SCHEMA)
            except sqlite3.Error:
                connection.close()
                raise
            _connections[self._path] = connection
        return _connections[self._path]
