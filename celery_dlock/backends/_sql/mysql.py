"""MySQL and MariaDB through PyMySQL."""

import math
from collections.abc import Sequence

import pymysql  # type: ignore[import-untyped]
from pymysql.constants import ER  # type: ignore[import-untyped]

from celery_dlock.backends._sql.server import ServerBackend
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.backends._urls import malformed

_LEASES = """
CREATE TABLE IF NOT EXISTS dlock_leases (
    digest  VARCHAR(64) PRIMARY KEY,
    scope   VARCHAR(64) NOT NULL,
    name    LONGTEXT NOT NULL,
    record  LONGTEXT NOT NULL,
    version VARCHAR(32) NOT NULL,
    expires BIGINT NOT NULL,
    INDEX dlock_leases_expires (expires)
) ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin;
"""
_WAITERS = """
CREATE TABLE IF NOT EXISTS dlock_waiters (
    digest VARCHAR(64) NOT NULL,
    id     VARCHAR(64) NOT NULL,
    scope  VARCHAR(64) NOT NULL,
    name   LONGTEXT NOT NULL,
    place  BIGINT NOT NULL,
    due    BIGINT NOT NULL,
    data   LONGBLOB NOT NULL,
    PRIMARY KEY (digest, id),
    INDEX dlock_waiters_place (digest, place, id),
    INDEX dlock_waiters_due (digest, due),
    INDEX dlock_waiters_scope (scope, digest)
) ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin;
"""


class MySQLBackend(ServerBackend[pymysql.Connection]):
    _driver = "mysql+pymysql"
    # PyMySQL raises RuntimeError if a login method needs a package that is not installed.
    _errors = (pymysql.Error, OSError, RuntimeError)
    _no_table = ER.NO_SUCH_TABLE
    _rolled_back = (ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT, ER.CHECKREAD)
    _now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    # SYSDATE is the only clock that goes on during a statement.
    _floor = "CAST(UNIX_TIMESTAMP(SYSDATE(6)) * 1000000 AS SIGNED)"

    def risks(self, *, parking: bool) -> list[str]:
        ((flush,),) = self._run("SELECT @@innodb_flush_log_at_trx_commit").rows
        risk = (
            "MySQL can forget a held lock in a crash "
            f"(innodb_flush_log_at_trx_commit is {flush}). Set it to 1."
        )
        return [risk] if flush in (0, 2) else []

    def _checked(self, given: dict[str, object]) -> dict[str, object]:
        if not given.keys() & {"database", "read_default_file"}:
            raise malformed(self._url, "it names no database", "mysql://user:password@host/name")
        bounds = dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), self.timeout)
        arguments = {**bounds, **given, "autocommit": True, "use_unicode": True}
        if isinstance(password := arguments.get("password"), str):
            arguments["password"] = password.encode()  # PyMySQL would send Latin-1.
        try:
            pymysql.connect(**arguments, defer_connect=True)
        except (ValueError, OSError, NotImplementedError) as error:
            raise TypeError(error) from None
        return arguments

    def _connect(self) -> pymysql.Connection:
        connection = pymysql.connect(**self._arguments)
        # SYSDATE is local time, which is ambiguous for an hour each autumn. And by default a
        # statement waits for a locked table for a day or more, even if its client has left.
        connection.cursor().execute(
            "SET time_zone = '+00:00', lock_wait_timeout = %(wait)s, "
            "innodb_lock_wait_timeout = %(wait)s",
            {"wait": math.ceil(self.timeout)},
        )
        return connection

    def _send(
        self, connection: pymysql.Connection, sql: str, values: dict[str, Value] | None = None
    ) -> Result:
        cursor = connection.cursor()
        cursor.execute(sql, values)
        return Result(cursor.fetchall(), cursor.rowcount)

    def _schema(self) -> Sequence[str]:
        return _LEASES, _WAITERS

    def _code(self, error: Exception) -> object:
        return error.args[0] if error.args else None

    def _on_duplicate(self, key: str, overwrite: Sequence[str] = ()) -> str:
        changes = ", ".join(f"{column} = VALUES({column})" for column in overwrite)
        return f"ON DUPLICATE KEY UPDATE {changes or 'digest = digest'}"
