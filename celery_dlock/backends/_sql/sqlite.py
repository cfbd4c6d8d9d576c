"""SQLite through the standard library, for workers on one host."""

import fcntl
import os
import sqlite3
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote, urlsplit

from celery_dlock._base.native import mutex
from celery_dlock.backends._sql import sqlite_step
from celery_dlock.backends._sql.base import SQLBackend
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.backends._step import Reply, Step
from celery_dlock.backends._urls import malformed
from celery_dlock.errors import ConfigurationError

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS dlock_leases (
    digest TEXT PRIMARY KEY, scope TEXT NOT NULL, name TEXT NOT NULL,
    record TEXT NOT NULL, version TEXT NOT NULL, expires INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS dlock_leases_expires ON dlock_leases (expires);
CREATE TABLE IF NOT EXISTS dlock_rows (
    place TEXT PRIMARY KEY, digest TEXT NOT NULL, scope INTEGER, id TEXT NOT NULL,
    owner TEXT NOT NULL, weight INTEGER NOT NULL, tier INTEGER NOT NULL, at INTEGER NOT NULL,
    stamp INTEGER NOT NULL, since INTEGER NOT NULL, renewed INTEGER NOT NULL, data TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS dlock_rows_order ON dlock_rows (digest, tier, at, id);
CREATE INDEX IF NOT EXISTS dlock_rows_ends ON dlock_rows (scope, at) WHERE scope IS NOT NULL;
"""
#: What follows the path in the names of a database's files.
_SUFFIXES = ("", "-wal", "-shm")
#: Each host would have its own view of the files' locks and shared memory.
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "ceph", "fuse.glusterfs", "fuse.sshfs")
_MOUNTS = Path("/proc/self/mounts")
_Inodes = list[int | None]

T = TypeVar("T")


class _Files:
    """The connections of this process: one for each file, and none while the process forks.

    SQLite keeps track of its file locks in the process's memory, and a fork would copy that. So
    all backends of a process share one instance. No call into SQLite yields to a greenlet.
    """

    def __init__(self) -> None:
        self._mutex = mutex()
        self._connections: dict[Path, tuple[sqlite3.Connection, _Inodes]] = {}
        os.register_at_fork(
            before=self._lock_and_close,
            after_in_parent=self._mutex.release,
            after_in_child=self._mutex.release,
        )

    def use(self, path: Path, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        """Do the work in one transaction."""
        with self._mutex:
            connection = self._connection_to(path)
            with connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(connection)

    def _connection_to(self, path: Path) -> sqlite3.Connection:
        # SQLite would go on using a file that was deleted or replaced, unseen by other processes.
        # One that went just as this process connected has no inode to compare.
        known = self._connections.get(path)
        if known and (None in known[1] or known[1] != _inodes(path)):
            self._connections.pop(path)[0].close()
        if path not in self._connections:
            _create(path)
            _hide_from_others(path)
            before = _inodes(path)  # So that a deletion while it connects is noticed too.
            connection = _connect(path)
            self._connections[path] = connection, before[:1] + _inodes(path)[1:]
        return self._connections[path][0]

    def _lock_and_close(self) -> None:
        self._mutex.acquire()
        while self._connections:
            self._connections.popitem()[1][0].close()


def _inodes(path: Path) -> _Inodes:
    inodes: _Inodes = [None] * len(_SUFFIXES)
    for index, suffix in enumerate(_SUFFIXES):
        with suppress(FileNotFoundError):
            inodes[index] = os.stat(f"{path}{suffix}").st_ino  # noqa: PTH116 (it is faster)
    return inodes


def _create(path: Path) -> None:
    """Create the file for its owner alone. SQLite gives its two other files the same mode."""
    if path.exists():
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not path.exists():
            for suffix in _SUFFIXES[1:]:  # Those of a deleted file may still be in use.
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            shared = stat.S_ISGID | stat.S_IWGRP
            mode = 0o660 if os.fstat(folder).st_mode & shared == shared else 0o600
            path.touch(mode)
            path.chmod(mode)  # Whatever the umask.
    finally:
        os.close(folder)


def _hide_from_others(path: Path) -> None:
    """Others who may read but not write can't use the locks, and would only see the messages."""
    for suffix in _SUFFIXES:
        with suppress(OSError):
            mode = stat.S_IMODE((file := Path(f"{path}{suffix}")).stat().st_mode)
            if mode & stat.S_IROTH and not mode & stat.S_IWOTH:
                file.chmod(mode & ~stat.S_IRWXO)


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=rw",
        uri=True,
        timeout=0,
        isolation_level=None,
        check_same_thread=False,
    )
    connection.create_function("dlock_now", 0, lambda: time.time_ns() // 1000)
    # By default, one row that is not UTF-8 would fail the whole statement.
    connection.text_factory = lambda text: text.decode(errors="replace")
    try:
        connection.executescript(_SCHEMA)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _file_system_of(path: Path) -> str:
    """Empty if the system does not tell, as Linux does."""
    kinds = {}
    with suppress(OSError):
        for line in _MOUNTS.read_text(errors="surrogateescape").splitlines():
            _, folder, kind, *_ = line.split(" ")
            kinds[Path(folder.replace(r"\040", " "))] = kind
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "")


_files = _Files()


class SQLiteBackend(SQLBackend):
    _now = "dlock_now()"
    _finds_old_waiters = "SELECT 1 FROM sqlite_master WHERE name = 'dlock_waiters'"

    def __init__(self, url: str, prefix: str, **options: object) -> None:
        super().__init__(url, prefix, **options)
        parts = urlsplit(url)
        path = unquote(parts.path[1:])
        if parts.netloc or path in ("", ":memory:"):
            raise malformed(url, "it must name a file", "sqlite:////absolute/path/locks.db")
        if not Path(path).is_absolute():
            absolute = quote(str(Path(os.path.expanduser(path)).absolute()))  # noqa: PTH111
            raise ConfigurationError(
                f"the SQLite path {path!r} is relative, so processes in different folders would "
                f"not share their locks. Give an absolute path, as in sqlite:///{absolute}"
            )
        self._path = Path(path).resolve()
        if (kind := _file_system_of(self._path)) in _NETWORK_FILE_SYSTEMS:
            raise ConfigurationError(
                f"{self._path} is on a network file system ({kind}), where SQLite can't keep hosts "
                "from holding the same key. Set dlock_backend_url to a local file or to a server"
            )

    def _apply(self, step: Step) -> Reply:
        return self._use(partial(sqlite_step.apply, self, step), writes=True)

    def _execute(self, statement: str, values: dict[str, Value]) -> Result:
        def work(connection: sqlite3.Connection) -> Result:
            first, *_ = [connection.execute(each, values) for each in statement.split("; ")]
            return Result(first.fetchall(), first.rowcount)

        return self._use(work, writes=not statement.startswith("SELECT"))

    def _use(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        # SQLite's own busy timeout would hold the mutex, and does not cover the switch to WAL.
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return _files.use(self._path, work, writes=writes)
            except (sqlite3.Error, OSError) as error:
                is_locked = isinstance(error, BlockingIOError) or "is locked" in str(error)
                if not is_locked or time.monotonic() > deadline:
                    raise self.unavailable(error) from None
            time.sleep(0.002)
