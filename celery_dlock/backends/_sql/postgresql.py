"""PostgreSQL through psycopg 3. No state is kept in a session, so PgBouncer may pool them."""

import math
import selectors
import time
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from celery_dlock.backends._sql.server import DatabaseBackend

_TABLES = """
CREATE TABLE IF NOT EXISTS dlock_leases (
    digest  text COLLATE "C" PRIMARY KEY,
    scope   text COLLATE "C" NOT NULL,
    name    text NOT NULL,
    record  text NOT NULL,
    version text NOT NULL,
    expires bigint NOT NULL
);
CREATE INDEX IF NOT EXISTS dlock_leases_expires ON dlock_leases (expires);
CREATE TABLE IF NOT EXISTS dlock_waiters (
    digest text COLLATE "C" NOT NULL,
    id     text COLLATE "C" NOT NULL,
    scope  text COLLATE "C" NOT NULL,
    name   text NOT NULL,
    place  bigint NOT NULL,
    due    bigint NOT NULL,
    data   bytea NOT NULL,
    PRIMARY KEY (digest, id)
);
CREATE INDEX IF NOT EXISTS dlock_waiters_place ON dlock_waiters (digest, place, id);
CREATE INDEX IF NOT EXISTS dlock_waiters_due ON dlock_waiters (digest, due);
CREATE INDEX IF NOT EXISTS dlock_waiters_scope ON dlock_waiters (scope, digest);
"""


class _Connection(psycopg.Connection[Any]):
    """Gives up on a silent server, which psycopg never does, and lets other greenlets run."""

    timeout: float

    def wait(self, gen: Any, *_: Any, **__: Any) -> Any:
        deadline = time.monotonic() + self.timeout
        try:
            events = next(gen)
            while True:
                with selectors.DefaultSelector() as selector:
                    selector.register(self.fileno(), events)
                    ready = selector.select(deadline - time.monotonic())
                if not ready:
                    raise TimeoutError(f"no reply within {self.timeout:g} s")
                events = gen.send(ready[0][1])
        except StopIteration as finished:
            return finished.value


class PostgreSQLBackend(DatabaseBackend):
    _driver = "postgresql+psycopg"
    _errors = (psycopg.Error, OSError)
    _no_table = "42P01"
    _rolled_back = ("40001", "40P01")
    # IF NOT EXISTS fails when it races. Sent as one string, these are one transaction.
    _schema = (f"SELECT pg_advisory_xact_lock(hashtext('celery_dlock')); {_TABLES}",)
    _now = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS bigint)"

    def risks(self, *, parking: bool) -> list[str]:
        switched_off = self._run(
            "SELECT name FROM pg_settings "
            "WHERE name IN ('fsync', 'synchronous_commit') AND setting = 'off'"
        )
        return [
            f"PostgreSQL can forget a held lock in a crash ({setting} is off). Set it to on."
            for (setting,) in switched_off.rows
        ]

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        arguments = {"connect_timeout": math.ceil(self.timeout), **given}
        for ours in "autocommit", "context", "prepare_threshold":
            arguments.pop(ours, None)
        try:
            make_conninfo(**arguments)
        except psycopg.ProgrammingError as error:
            raise TypeError(str(error).strip()) from None
        return arguments

    def _connect(self) -> _Connection:
        connection = _Connection.connect(autocommit=True, prepare_threshold=None, **self._arguments)
        connection.timeout = self.timeout
        return connection

    def _code(self, error: Exception) -> object:
        return getattr(error, "sqlstate", None)
