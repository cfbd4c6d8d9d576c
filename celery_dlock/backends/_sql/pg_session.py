"""A PostgreSQL session with timeouts. It keeps state on the server only if no pooler shares it."""

import re
import selectors
import time
from typing import TypeVar, cast

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._sql.statements import Result, Value

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"%\(\w+\)s")
#: A pooler makes up the process id that it tells a client, so behind one this sets nothing.
#: A plan is kept, so it must not count on a table being as small as it is now.
_SET_UP = """
SELECT set_config('statement_timeout', %s, false), set_config('enable_seqscan', 'off', false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('jit', 'off', false)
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
            f"SET LOCAL statement_timeout = {limit}; "
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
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
        if not self.direct:
            sql = self._settings + sql.replace("COMMIT; ", f"COMMIT; {self._settings}")
        elif values and "; " in sql:  # Planning these would take longer than running them.
            sql = "; ".join(map(self._prepare, sql.split("; ")))
        try:
            cursor = self._cursor.execute(sql, values)
        except psycopg.Error:
            if self.connection.info.transaction_status == TransactionStatus.INERROR:
                self.connection.rollback()
            raise
        changed = cursor.rowcount
        while cursor.nextset():
            if changed < 0:  # So far there were only statements such as BEGIN and SET.
                changed = cursor.rowcount
        rows = cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else ()
        return Result(rows, changed, bool(rows))

    def _prepare(self, statement: str) -> str:
        if statement not in self._prepared:
            name = f"dlock_{len(self._prepared)}"
            places = sorted(set(_PLACEHOLDER.findall(statement)))
            numbered = _PLACEHOLDER.sub(lambda place: f"${places.index(place[0]) + 1}", statement)
            self._cursor.execute(f"PREPARE {name} AS {numbered}")
            self._prepared[statement] = f"EXECUTE {name}({', '.join(places)})"
        return self._prepared[statement]

    def close(self) -> None:
        self.connection.close()
