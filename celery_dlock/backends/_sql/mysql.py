"""MySQL and MariaDB through PyMySQL."""

import math
from collections.abc import Sequence

import pymysql  # type: ignore[import-untyped]
from pymysql.constants import CLIENT, ER  # type: ignore[import-untyped]

from celery_dlock._values import count, seconds, switch
from celery_dlock.backends._contract import Name
from celery_dlock.backends._sql.base import ANYONE_WAITS, DELETE
from celery_dlock.backends._sql.mysql_tls import with_tls
from celery_dlock.backends._sql.server import ServerBackend, record_at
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
#: Whatever the server or the user has set would change what our statements mean. SYSDATE is local
#: time, which is ambiguous for an hour each autumn. And by default a statement waits for a locked
#: table for a day or more, even if its client has left.
_SET_UP = """
SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1, completion_type = 0,
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_safe_updates = 0,
    sql_auto_is_null = 0, timestamp = DEFAULT, time_zone = '+00:00',
    lock_wait_timeout = %(wait)s, innodb_lock_wait_timeout = %(wait)s;
SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ
"""
_TIMEOUTS = ("connect_timeout", "read_timeout", "write_timeout")
#: Options that an application may have for its own client, and that don't apply here.
_IGNORED = ("cursorclass", "conv", "defer_connect", "sql_mode")
#: SYSDATE is the only clock that goes on during a statement.
_SYSDATE = "CAST(UNIX_TIMESTAMP(SYSDATE(6)) * 1000000 AS SIGNED)"


def _insert(condition: str) -> str:
    """The second row finds the first, and fills it. An assignment sees those before it."""
    row = "(:digest, :scope, :name, '', :version, {now} + 60000000)"
    record = record_at("(expires - :ttl)", "DIV", ":lease")
    return (
        f"INSERT INTO dlock_leases (digest, scope, name, record, version, expires) VALUES {row}, "
        "(:digest, '', '', '', '', 0) ON DUPLICATE KEY UPDATE "
        f"expires = IF({condition}, LAST_INSERT_ID({_SYSDATE}) + :ttl, expires), "
        f"record = IF({condition}, {record}, record)"
    )


_INSERT = _insert("version = :version")
#: In the INSERT itself, this subquery would lock out those who park until the commit.
_INSERT_FAIRLY = f"SELECT EXISTS ({ANYONE_WAITS}) INTO @dlock_waiting; " + _insert(
    "version = :version AND NOT @dlock_waiting"
)
#: With INTO the reply is only a count of rows, which PyMySQL reads much sooner than a table.
_PROBE = "; SELECT 1 INTO @dlock_found FROM {} WHERE digest = {} LIMIT 1"
_PROBE_ALSO = _PROBE.format("dlock_leases", ":also")
_READ_ALSO = "SELECT record FROM dlock_leases WHERE digest = :also"


class MySQLBackend(ServerBackend[pymysql.Connection]):
    _driver = "mysql+pymysql"
    # PyMySQL raises RuntimeError if a login method needs a package that is not installed.
    _errors = (pymysql.Error, OSError, RuntimeError)
    _no_table = ER.NO_SUCH_TABLE
    _rolled_back = (ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT, ER.CHECKREAD)
    _now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    _floor = _SYSDATE
    # Left to itself, MariaDB reads a range of digests from the start of the scope.
    _by_scope = "FORCE INDEX (dlock_waiters_scope)"
    _delete_and_look = DELETE + _PROBE.format("dlock_waiters", ":digest")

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
        arguments = {name: value for name, value in with_tls(given).items() if name not in _IGNORED}
        arguments |= {"autocommit": True, "use_unicode": True}
        for name in _TIMEOUTS:
            arguments[name] = seconds(name, arguments.get(name) or self.timeout)
        for name in arguments.keys() & {"local_infile", "binary_prefix", "compress"}:
            arguments[name] = switch(name, arguments[name] or False)
        if arguments.get("port"):
            arguments["port"] = count("port", arguments["port"], least=1, most=65535)
        flags = count("client_flag", arguments.get("client_flag", 0), least=0, most=2**32)
        arguments["client_flag"] = flags | CLIENT.MULTI_STATEMENTS
        if isinstance(password := arguments.get("password"), str):
            arguments["password"] = password.encode()  # PyMySQL would send Latin-1.
        try:
            pymysql.connect(**arguments, defer_connect=True)
        except (ValueError, OSError, NotImplementedError) as error:
            raise TypeError(error) from None
        return arguments

    def _connect(self) -> pymysql.Connection:
        connection = pymysql.connect(**self._arguments)
        self._send(connection, _SET_UP, {"wait": math.ceil(self.timeout)})
        return connection

    def _send(
        self, connection: pymysql.Connection, sql: str, values: dict[str, Value] | None = None
    ) -> Result:
        cursor = connection.cursor()
        cursor.execute(sql, values)
        rows, counts, insert_id = cursor.fetchall(), [cursor.rowcount], cursor.lastrowid
        while cursor.nextset():
            counts.append(cursor.rowcount)
            insert_id = insert_id or cursor.lastrowid
        return Result(rows, counts[0], counts[-1] > 0, insert_id or 0)

    def _insert_row(
        self, name: Name, fair: bool, values: dict[str, Value]
    ) -> tuple[int, str | None] | None:
        statement = (_INSERT_FAIRLY if fair else _INSERT) + (_PROBE_ALSO if values["also"] else "")
        result = self._run(statement, name, **values)
        if not result.insert_id:
            return None
        if values["also"] and result.found:
            for (record,) in self._run(_READ_ALSO, also=values["also"]).rows:
                return result.insert_id, record
        return result.insert_id, None

    def _schema(self) -> Sequence[str]:
        return _LEASES, _WAITERS

    def _code(self, error: Exception) -> object:
        return error.args[0] if error.args else None

    def _on_duplicate(self, key: str, overwrite: Sequence[str] = ()) -> str:
        changes = ", ".join(f"{column} = VALUES({column})" for column in overwrite)
        return f"ON DUPLICATE KEY UPDATE {changes or 'digest = digest'}"
