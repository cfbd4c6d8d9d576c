"""PostgreSQL through psycopg 3. No state is kept in a session, so PgBouncer may pool them."""

import math
import os
import selectors
import time
from collections.abc import Sequence
from typing import TypeVar, cast

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import make_conninfo
from psycopg.rows import TupleRow

from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._sql.notifications import NotifyingWaitlist
from celery_dlock.backends._sql.server import ServerBackend
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.errors import BackendUnavailable

T = TypeVar("T")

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
#: The schemas that have a lease table, whether or not this role may use them.
_SCHEMAS = """
SELECT nspname FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace
WHERE relname = 'dlock_leases' AND relkind IN ('r', 'p') AND relpersistence <> 't' ORDER BY 1
"""
_REMEDY = (
    "To share locks, give all roles access to one pair of tables, and put its schema on their "
    "search_path. To keep locks apart, add ?options=-csearch_path=SCHEMA to the URL"
)
_REFUSE_A_SECOND_TABLE = f"""
DO $$ DECLARE schemas name[] := ARRAY({_SCHEMAS}); BEGIN
IF cardinality(schemas) > 0 AND current_schema() <> ALL (schemas) THEN
    RAISE 'dlock_leases exists in the schema %. A second one in % would not exclude its holders',
        array_to_string(schemas, ', '), current_schema() USING HINT = '{_REMEDY}';
END IF; END $$;
"""
#: IF NOT EXISTS fails when two clients race, so they take turns.
_ONE_AT_A_TIME = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock(hashtext('celery_dlock'));
"""


class _Connection(psycopg.Connection[TupleRow]):
    """Gives up on a silent server, which psycopg never does, and lets other greenlets run."""

    timeout: float

    def wait(self, gen: PQGen[T], *_: object, **__: object) -> T:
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


class PostgreSQLBackend(ServerBackend[_Connection]):
    _driver = "postgresql+psycopg"
    _errors = (psycopg.Error, OSError)
    _no_table = "42P01"
    _rolled_back = ("40001", "40P01")
    _now = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS bigint)"

    def __init__(self, url: str, prefix: str, **options: object) -> None:
        super().__init__(url, prefix, **options)
        self.waitlist = NotifyingWaitlist(self, self._connect)

    def risks(self, *, parking: bool) -> list[str]:
        risks = [
            f"PostgreSQL can forget a held lock in a crash ({setting} is off). Set it to on."
            for setting in ("fsync", "synchronous_commit")
            if self._run("SELECT current_setting(:setting)", setting=setting).rows[0][0] == "off"
        ]
        if schemas := self._rival_schemas():
            risks.append(
                f"PostgreSQL has a table dlock_leases in each of the schemas {schemas}. "
                f"Roles that use different ones do not exclude each other. {_REMEDY}."
            )
        return risks

    def _rival_schemas(self) -> str:
        """The schemas that have a lease table, if there are several and the user chose none."""
        if self._schema_is_chosen():
            return ""
        try:
            schemas = [schema for (schema,) in self._run(_SCHEMAS).rows]
        except BackendUnavailable as error:
            if "InsufficientPrivilege" not in str(error):
                raise
            return ""
        return ", ".join(schemas) if len(schemas) > 1 else ""

    def _schema_is_chosen(self) -> bool:
        return "search_path" in str(self._arguments.get("options", os.environ.get("PGOPTIONS")))

    def _schema(self) -> Sequence[str]:
        # By default each role creates tables in its own schema, if it has one.
        check = "" if self._schema_is_chosen() else _REFUSE_A_SECOND_TABLE
        return [_ONE_AT_A_TIME + check + _TABLES]  # One string is one transaction.

    def _checked(self, given: dict[str, object]) -> dict[str, object]:
        # Without an encoding, psycopg would return bytes for the text of an SQL_ASCII database.
        arguments = {"connect_timeout": math.ceil(self.timeout), **given, "client_encoding": "UTF8"}
        for ours in "autocommit", "context", "prepare_threshold":
            arguments.pop(ours, None)
        try:
            make_conninfo(**arguments)  # type: ignore[arg-type]
        except psycopg.ProgrammingError as error:
            raise TypeError(str(error).strip()) from None
        return arguments

    def _connect(self) -> _Connection:
        connection = _Connection.connect(autocommit=True, prepare_threshold=None, **self._arguments)  # type: ignore[arg-type]
        connection.timeout = self.timeout
        return connection

    def _send(
        self, connection: _Connection, sql: str, values: dict[str, Value] | None = None
    ) -> Result:
        # SET LOCAL ends with the transaction, so PgBouncer can't pass it on to another client.
        # A client-side cursor sends both statements as one request, which is one transaction.
        # The server gives up a little before we do, so that its error tells the cause.
        limit = min(milliseconds(self.timeout * 0.9), 2**31 - 1)
        cursor = psycopg.ClientCursor(connection)
        cursor.execute(f"SET LOCAL statement_timeout = {limit}; {sql}", values)
        cursor.nextset()
        return Result(cursor.fetchall() if cursor.description else (), cursor.rowcount)

    def _code(self, error: Exception) -> object:
        return getattr(error, "sqlstate", None)
