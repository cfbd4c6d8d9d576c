"""A PostgreSQL session with timeouts. It keeps state on the server only if no pooler shares it."""

import re
import selectors
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar, cast

import psycopg
from psycopg.abc import PQGen
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.rows import TupleRow
from psycopg.waiting import Ready, Wait

from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._sql.statements import Result, Value

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"%\((\w+)\)s")
_TYPES = {bytes: "bytea", bool: "bool", int: "int8", str: "text"}
#: A pooler makes up the process id that it tells a client, so behind one this sets nothing.
#: A plan is kept, so it must not count on a table being as small as it is now.
_SET_UP = """
SELECT set_config('statement_timeout', %s, false), set_config('enable_seqscan', 'off', false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('jit', 'off', false), set_config('synchronous_commit', 'on', false)
WHERE pg_backend_pid() = %s
"""


class _Connection(psycopg.Connection[TupleRow]):
    timeout: float

    def wait(self, gen: PQGen[T], *_: object, **__: object) -> T:
        """Give up on a silent server, which psycopg never does, and let other greenlets run."""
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
            return cast(T, finished.value)


class Session:
    def __init__(self, arguments: dict[str, object], timeout: float) -> None:
        self.connection = _Connection.connect(autocommit=True, prepare_threshold=None, **arguments)  # type: ignore[arg-type]
        self.connection.timeout = timeout
        # The server gives up a little before we do, so that its error tells the cause.
        limit = min(milliseconds(timeout * 0.9), 2**31 - 1)
        # These end with the transaction, so a pooler can't pass them on to another client.
        self._settings = (
            f"SET LOCAL statement_timeout = {limit}; SET LOCAL synchronous_commit = on; "
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        )
        self._prepared = {"BEGIN": "BEGIN", "COMMIT": "COMMIT"}
        # A client-side cursor can send several statements as one request.
        self._cursor = psycopg.ClientCursor(self.connection)
        try:
            self._cursor.execute(_SET_UP, (str(limit), self.connection.info.backend_pid))
        except BaseException:
            self.close()
            raise
        #: No pooler is in between, so no other client uses the session.
        self.direct = self._cursor.rowcount == 1

    def send(self, sql: str, values: dict[str, Value] | None) -> Result:
        """Make one request. Give a message as bytes, which never become part of a statement.

        The server logs the text of a statement that fails, but not the values bound to it.
        """
        try:
            if values and any(isinstance(value, bytes) for value in values.values()):
                return self._send_bound(sql.split("; "), values)
            return self._send_text(sql, values)
        except psycopg.Error:
            if self.connection.info.transaction_status == TransactionStatus.INERROR:
                self.connection.rollback()
            raise

    def _send_text(self, sql: str, values: dict[str, Value] | None) -> Result:
        if not self.direct:
            sql = f"{self._settings}; " + sql.replace("COMMIT; ", f"COMMIT; {self._settings}; ")
        elif values and "; " in sql:  # Planning these would take longer than running them.
            sql = "; ".join(map(self._prepare, sql.split("; ")))
        cursor = self._cursor.execute(sql, values)
        changed = cursor.rowcount
        while cursor.nextset():
            if changed < 0:  # So far there were only statements such as BEGIN and SET.
                changed = cursor.rowcount
        rows = cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else ()
        return Result(rows, changed, bool(rows))

    def _send_bound(self, statements: Sequence[str], values: Mapping[str, Value]) -> Result:
        # The pipeline of psycopg itself would wait for a silent server a second time as it ends.
        libpq, sent = self.connection.pgconn, list(self._with_settings(statements))
        libpq.enter_pipeline_mode()
        for statement in sent:
            _enqueue(libpq, statement, values)
        libpq.pipeline_sync()
        results = self.connection.wait(_results(libpq))
        libpq.exit_pipeline_mode()
        changed, rows = -1, []
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            if changed < 0 and result.command_tuples is not None:
                changed = result.command_tuples
            if result.nfields:
                loader = Transformer(self.connection)
                loader.set_pgresult(result)
                rows = loader.load_rows(0, result.ntuples, tuple)
        return Result(rows, changed, bool(rows))

    def _with_settings(self, statements: Sequence[str]) -> Iterator[str]:
        """Behind a pooler, start each transaction with the settings. They need a BEGIN here."""
        if self.direct:
            yield from statements
            return
        is_open = self.connection.info.transaction_status != TransactionStatus.IDLE
        must_commit = False
        for statement in statements:
            if not is_open:
                yield from ("BEGIN", *self._settings.split("; "))
                is_open = must_commit = True
            if statement != "BEGIN":
                yield statement
            if statement in ("BEGIN", "COMMIT"):
                is_open, must_commit = statement == "BEGIN", False
        if must_commit:
            yield "COMMIT"

    def _prepare(self, statement: str) -> str:
        if statement not in self._prepared:
            name = f"dlock_{len(self._prepared)}"
            numbered, names = _numbered(statement)
            self._cursor.execute(f"PREPARE {name} AS {numbered}")
            self._prepared[statement] = f"EXECUTE {name}({', '.join(f'%({x})s' for x in names)})"
        return self._prepared[statement]

    def close(self) -> None:
        self.connection.close()


def _numbered(statement: str) -> tuple[str, list[str]]:
    """The statement with the server's own placeholders, and the names of their values."""
    names = sorted(set(_PLACEHOLDER.findall(statement)))
    numbered = _PLACEHOLDER.sub(lambda place: f"${names.index(place[1]) + 1}", statement)
    return numbered.replace("%%", "%"), names


def _enqueue(libpq: PGconn, statement: str, values: Mapping[str, Value]) -> None:
    numbered, names = _numbered(statement)
    given = [values[name] for name in names]
    libpq.send_query_params(
        numbered.encode(),
        [x if x is None or isinstance(x, bytes) else str(x).encode() for x in given],
        [0 if x is None else psycopg.postgres.types[_TYPES[type(x)]].oid for x in given],
        [isinstance(x, bytes) for x in given],  # Whether it is in the binary format.
    )


def _results(libpq: PGconn) -> PQGen[list[PGresult]]:
    """Send what is in the pipeline, and read the result of each statement."""
    while libpq.flush():
        if (yield Wait.RW) & Ready.R:
            libpq.consume_input()
    results: list[PGresult] = []
    while libpq.status == ConnStatus.OK:
        while libpq.is_busy():
            yield Wait.R
            libpq.consume_input()
        if (result := libpq.get_result()) is not None:
            if result.status == ExecStatus.PIPELINE_SYNC:
                return results
            results.append(result)
    raise psycopg.OperationalError("the connection was lost")
