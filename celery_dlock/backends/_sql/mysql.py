"""MySQL and MariaDB through PyMySQL."""

import math
import posix
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pymysql  # type: ignore[import-untyped]
from pymysql.constants import CLIENT, ER  # type: ignore[import-untyped]

from celery_dlock._base.values import count, seconds, switch
from celery_dlock.backends._sql import mysql_alone, mysql_step
from celery_dlock.backends._sql.mysql_tls import with_tls
from celery_dlock.backends._sql.server import ServerBackend, T
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.backends._step import Alone, Reply, Step
from celery_dlock.backends._urls import malformed

#: Whatever the server or the user has set would change what our statements mean. By default a
#: statement waits for a locked table for a day or more, even if its client has left.
#: READ COMMITTED locks no gaps, so steps on different keys don't wait for each other.
_SET_UP = """
SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1, completion_type = 0,
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_safe_updates = 0,
    sql_auto_is_null = 0, timestamp = DEFAULT, time_zone = '+00:00',
    lock_wait_timeout = {wait}, innodb_lock_wait_timeout = {wait}, net_write_timeout = {wait},
    @wait = {wait}, @idle = @@wait_timeout;
SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT @@max_allowed_packet
"""
#: Room in a packet for the rest of a step that parks a message.
_OVERHEAD = 512 * 1024
_TIMEOUTS = ("connect_timeout", "read_timeout", "write_timeout")
#: Options that an application may have for its own client, and that don't apply here.
_IGNORED = ("cursorclass", "conv", "defer_connect", "sql_mode")
_PLACEHOLDER = re.compile(r":(\w+)")


class _Connection(pymysql.Connection):  # type: ignore[misc]
    #: Its user can call the procedure of ``mysql_alone.py``.
    has_procedure = False


class MySQLBackend(ServerBackend[_Connection]):
    _driver = "mysql+pymysql"
    # PyMySQL raises RuntimeError if a login method needs a package that is not installed.
    _errors = (pymysql.Error, OSError, RuntimeError)
    _schema = Path(__file__).with_name("mysql.sql")
    _missing = (ER.NO_SUCH_TABLE, ER.SP_DOES_NOT_EXIST)
    _denied = (ER.TABLEACCESS_DENIED_ERROR,)
    # A key is a duplicate if an old worker has inserted a record during the step.
    _rolled_back = (ER.LOCK_DEADLOCK, ER.LOCK_WAIT_TIMEOUT, ER.CHECKREAD, ER.DUP_ENTRY)
    _now = mysql_step.NOW
    _finds_old_waiters = "SHOW TABLES LIKE 'dlock_waiters'"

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

    def _connect(self) -> _Connection:
        connection = _Connection(**self._arguments)
        ((packet,),) = _query(connection, _SET_UP.format(wait=math.ceil(self.timeout)))[-1].rows
        # A message is stored in Base64, and must fit into one request.
        self.largest_message = min(ServerBackend.largest_message, (packet - _OVERHEAD) * 3 // 4)
        connection.has_procedure = _offers_procedure(connection)
        return connection

    def _is_open(self, connection: _Connection) -> bool:
        try:
            # The server sends nothing unasked, unless it closes. Eventlet would make os.read wait.
            posix.read(connection._sock.fileno(), 1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _send(self, connection: _Connection, sql: str, values: dict[str, Value]) -> Result:
        several = "; " in sql
        sql = _PLACEHOLDER.sub(lambda place: mysql_step.literal(values[place[1]]), sql)
        if several:
            return _locking(connection, mysql_step.transaction(sql))[1]  # After its SET.
        return _query(connection, sql)[0]

    def apply_alone(self, alone: Alone) -> int | Reply:
        program = mysql_alone.AloneProgram(self._layout, alone)

        def text(connection: _Connection) -> str:
            return program.text(has_procedure=connection.has_procedure)

        return self._carry_out(text, program.reply) or super().apply_alone(alone)

    def _try(self, step: Step) -> Reply | None:
        program = mysql_step.Program(self._layout, step)
        return self._carry_out(lambda _: program.text, program.reply)

    def _carry_out(self, text: Callable[[_Connection], str], read: Callable[[list[bytes]], T]) -> T:
        results = self._request(lambda connection: _locking(connection, text(connection)))
        try:
            return read([line for result in results for (line,) in result.rows])
        except TimeoutError as error:
            raise self.unavailable(error) from None

    def _create_tables(self, connection: _Connection) -> None:
        _query(connection, self._schema.read_text().strip())
        connection.has_procedure = _offers_procedure(connection)

    def _code(self, error: Exception) -> object:
        return error.args[0] if error.args else None


def _query(connection: _Connection, sql: str) -> Sequence[Result]:
    """One request, and the result of each of its statements."""
    cursor = connection.cursor()
    cursor.execute(sql)
    results = [Result(cursor.fetchall(), cursor.rowcount)]
    while cursor.nextset():
        results.append(Result(cursor.fetchall(), cursor.rowcount))
    return results


def _locking(connection: _Connection, sql: str) -> Sequence[Result]:
    """A request with a `mysql_step.transaction`, which must be ended if it fails."""
    try:
        return _query(connection, sql)
    except pymysql.Error:
        if connection.open:
            with suppress(pymysql.Error):
                _query(connection, f"ROLLBACK; {mysql_step.END}")
        raise


def _offers_procedure(connection: _Connection) -> bool:
    """Whether this user can call the procedure, after creating it if need be."""
    if (refusal := _refusal(connection, mysql_alone.TRY_OUT)) == ER.SP_DOES_NOT_EXIST:
        _refusal(connection, mysql_alone.CREATE)  # Another client may have been first.
        refusal = _refusal(connection, mysql_alone.TRY_OUT)
    return refusal is None


def _refusal(connection: _Connection, sql: str) -> object:
    """The server's error code, if the statement fails."""
    try:
        _query(connection, sql)
    except pymysql.Error as error:
        if not connection.open:
            raise
        return error.args[0]
    return None
