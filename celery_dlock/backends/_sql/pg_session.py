"""A PostgreSQL session with timeouts. It keeps state on the server only if no pooler shares it.

All values are bound. The server logs the text of a statement that fails, but not those.

Requests go to libpq, and not through the cursors of psycopg:

* Its pipeline writes each statement by itself. Behind a pooler, a client that froze before its
  COMMIT would keep the key locked. A lock cycle also takes 1.3 to 1.5 times as long that way.
* With no pooler, a cursor adds about a quarter to the client's time for a request.
* Its waiting has no timeout, and under eventlet it blocks the other greenlets.
"""

import re
import select
import selectors
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import psycopg
from psycopg.abc import PQGen
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.rows import TupleRow
from psycopg.waiting import Ready, Wait

from celery_dlock.backends._connections import is_green
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._sql.statements import Result, Value

T = TypeVar("T")
#: A statement, its values, and their types if the server can't tell them.
_Bound = tuple[bytes, Sequence[bytes], Sequence[int] | None]

_PLACEHOLDER = re.compile(r"(?<!:):(\w+)")
_TYPES = {kind: psycopg.postgres.types[name].oid for kind, name in [(int, "int8"), (str, "text")]}
#: A pooler makes up the process id that it tells a client, so behind one this sets nothing.
#: A large result is sent before the commit, so a client that stops reading must be cut off.
_SET_UP = """
SELECT set_config('statement_timeout', %(limit)s, false),
    set_config('tcp_user_timeout', %(silence)s, false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('jit', 'off', false), set_config('synchronous_commit', 'on', false)
WHERE pg_backend_pid() = %(pid)s
"""
_LONGEST = 2**31 - 1


class _Connection(psycopg.Connection[TupleRow]):
    timeout: float

    def wait(self, gen: PQGen[T], *_: object, **__: object) -> T:
        """Give up on a silent server, which psycopg never does, and let other greenlets run."""
        deadline = time.monotonic() + self.timeout
        try:
            events = next(gen)
            while ready := _ready(self.pgconn.socket, events, deadline - time.monotonic()):
                events = gen.send(ready)
            raise TimeoutError(f"no reply within {self.timeout:g} s")
        except StopIteration as finished:
            return cast(T, finished.value)


class Session:
    def __init__(self, arguments: dict[str, object], timeout: float) -> None:
        self.connection = _Connection.connect(autocommit=True, prepare_threshold=None, **arguments)  # type: ignore[arg-type]
        self.connection.timeout = timeout
        self._libpq = self.connection.pgconn
        # The server gives up a little before we do, so that its error tells the cause.
        limit = min(milliseconds(timeout * 0.9), _LONGEST)
        silence = min(milliseconds(max(timeout, 2.0)), _LONGEST)
        # These end with the transaction, so a pooler can't pass them on to another client.
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            f"SET LOCAL statement_timeout = {limit}",
            "SET LOCAL synchronous_commit = on",
        )
        self._prepared: dict[str, bytes] = {}
        values = {"limit": str(limit), "silence": str(silence), "pid": self._libpq.backend_pid}
        try:
            cursor = psycopg.ClientCursor(self.connection).execute(_SET_UP, values)
        except BaseException:
            self.close()
            raise
        #: No pooler is in between, so no other client uses the session.
        self.direct = cursor.rowcount == 1

    def is_open(self) -> bool:
        """Whether the server has not closed the connection, as far as is known without asking."""
        try:
            self._libpq.consume_input()  # The first read may get only the reason.
            self._libpq.consume_input()
        except psycopg.OperationalError:
            return False
        return True

    def call(self, statement: str, values: Sequence[bytes]) -> bytes | None:
        """The one value that a frequent statement selects."""
        libpq = self._libpq
        if not self.direct:
            return self._transaction([(statement.encode(), values, None)]).get_value(0, 0)
        if not (name := self._prepared.get(statement)):
            name = b"dlock_%d" % len(self._prepared)
            libpq.send_prepare(name, statement.encode())
            self._receive()
            self._prepared[statement] = name
        libpq.send_query_prepared(name, values)
        return self._receive()[0].get_value(0, 0)

    def send(self, sql: str, values: Mapping[str, Value]) -> Result:
        """Statements with ``:named`` values and "; " between them, as one transaction."""
        result = self._transaction([_bind(statement, values) for statement in sql.split("; ")])
        if not result.nfields:
            return Result((), result.command_tuples or 0)
        loader = Transformer(self.connection)
        loader.set_pgresult(result)
        return Result(loader.load_rows(0, result.ntuples, tuple), 0)

    def run_script(self, script: str) -> None:
        self._libpq.send_query("; ".join([*self._begin, script, "COMMIT"]).encode())
        self._receive()

    def close(self) -> None:
        self.connection.close()

    def _transaction(self, statements: Sequence[_Bound]) -> PGresult:
        """One request. Returns the result of the first statement."""
        libpq = self._libpq
        before, after = ((), ()) if self.direct else (self._begin, ["COMMIT"])
        libpq.enter_pipeline_mode()
        for setting in before:
            libpq.send_query_params(setting.encode(), None)
        for statement in statements:
            libpq.send_query_params(*statement)
        for ending in after:
            libpq.send_query_params(ending.encode(), None)
        libpq.pipeline_sync()
        return self._receive()[len(before)]

    def _receive(self) -> list[PGresult]:
        results = self.connection.wait(_results(self._libpq))
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                if self._libpq.transaction_status == TransactionStatus.INERROR:
                    self.connection.rollback()
                raise psycopg.errors.error_from_result(result)
        return results


def _ready(socket: int, events: Wait, seconds: float) -> int:
    """Those of the events that have come in time."""
    if events is Wait.R and not is_green():  # A selector takes three more system calls.
        poll = select.poll()
        poll.register(socket, select.POLLIN)
        return Ready.R if poll.poll(min(max(seconds * 1000, 0), _LONGEST)) else 0
    with selectors.DefaultSelector() as selector:
        selector.register(socket, events)
        return next((ready for _, ready in selector.select(seconds)), 0)


def _bind(statement: str, values: Mapping[str, Value]) -> _Bound:
    names = list(dict.fromkeys(_PLACEHOLDER.findall(statement)))
    numbered = _PLACEHOLDER.sub(lambda place: f"${names.index(place[1]) + 1}", statement)
    given = [values[name] for name in names]
    return numbered.encode(), [str(x).encode() for x in given], [_TYPES[type(x)] for x in given]


def _results(libpq: PGconn) -> PQGen[list[PGresult]]:
    """Send what is waiting to be sent, and read the result of each statement."""
    while libpq.flush():
        if (yield Wait.RW) & Ready.R:
            libpq.consume_input()
    results: list[PGresult] = []
    while libpq.status == ConnStatus.OK:
        while libpq.is_busy():
            yield Wait.R
            libpq.consume_input()
        if (result := libpq.get_result()) is None:
            if not libpq.pipeline_status:
                return results
        elif result.status == ExecStatus.PIPELINE_SYNC:
            libpq.exit_pipeline_mode()
            return results
        else:
            results.append(result)
    raise psycopg.OperationalError("the connection was lost")
