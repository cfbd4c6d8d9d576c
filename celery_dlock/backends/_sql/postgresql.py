"""PostgreSQL through psycopg 3. PgBouncer may pool the sessions."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.errors import InvalidParameterValue, InvalidTextRepresentation

from celery_dlock.backends._sql import pg_step
from celery_dlock.backends._sql.notifications import Subscription
from celery_dlock.backends._sql.pg_session import Session
from celery_dlock.backends._sql.server import ServerBackend
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.backends._step import Alone, Reply, Step
from celery_dlock.backends._wake_ups import WakeUps

#: The schemas that have a lease table, whether or not this role may use them.
_SCHEMAS = """
SELECT nspname FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace
WHERE relname = 'dlock_leases' AND relkind IN ('r', 'p') AND relpersistence <> 't' ORDER BY 1
"""
_MAY_READ_THE_CATALOG = """
SELECT has_table_privilege('pg_catalog.pg_class', 'SELECT')
    AND has_table_privilege('pg_catalog.pg_namespace', 'SELECT')
"""
_REMEDY = (
    "To share locks, give all roles access to one pair of tables, and put its schema on their "
    "search_path. To keep locks apart, add ?options=-csearch_path=SCHEMA to the URL"
)
_REFUSE_A_SECOND_TABLE = f"""
DO $$ DECLARE schemas name[] := ARRAY({_SCHEMAS}); BEGIN
IF to_regclass('dlock_leases') IS NULL AND cardinality(schemas) > 0
    AND current_schema() <> ALL (schemas) THEN
    RAISE 'dlock_leases exists in the schema %. A second one in % would not exclude its holders',
        array_to_string(schemas, ', '), current_schema() USING HINT = '{_REMEDY}';
END IF; END $$;
"""
#: IF NOT EXISTS fails when two clients race, so they take turns.
_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('celery_dlock'));"


class PostgreSQLBackend(ServerBackend[Session]):
    wake_ups = True
    _driver = "postgresql+psycopg"
    _schema = Path(__file__).with_name("postgresql.sql")
    _errors = (psycopg.Error, OSError)
    _missing = ("42P01", "42704", "42883")
    _denied = ("42501",)
    # The last is a duplicate key: an old worker has inserted a record during the step.
    _rolled_back = ("40001", "40P01", "23505")
    _given_up = ("57014", "55P03")
    _now = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS bigint)"
    _finds_old_waiters = "SELECT 1 WHERE to_regclass('dlock_waiters') IS NOT NULL"

    def __init__(self, url: str, prefix: str, **options: object) -> None:
        super().__init__(url, prefix, **options)
        channel = f"dlock_{self._layout.scope[:32]}"
        self._wake_ups = WakeUps(lambda: Subscription(self, self._connect, channel))

    def listen(self, id: str) -> AbstractContextManager[Callable[[float], object]]:
        return self._wake_ups.listen(id)

    def risks(self, *, parking: bool) -> list[str]:
        risks = []
        if self._run("SELECT current_setting('fsync')").rows[0][0] == "off":
            risks.append(
                "PostgreSQL can forget a held lock in a crash (fsync is off). Set it to on."
            )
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
        if not self._run(_MAY_READ_THE_CATALOG).rows[0][0]:
            return ""
        schemas = [schema for (schema,) in self._run(_SCHEMAS).rows]
        return ", ".join(schemas) if len(schemas) > 1 else ""

    def _schema_is_chosen(self) -> bool:
        return "search_path" in str(self._arguments.get("options", os.environ.get("PGOPTIONS")))

    def _create_tables(self, connection: Session) -> None:
        # By default each role creates tables in its own schema, if it has one.
        check = "" if self._schema_is_chosen() else _REFUSE_A_SECOND_TABLE
        connection.run_script(_ONE_AT_A_TIME + check + self._schema.read_text())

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

    def _connect(self) -> Session:
        return Session(self._arguments, self.timeout)

    def _is_open(self, connection: Session) -> bool:
        return connection.is_open()

    def _send(self, connection: Session, sql: str, values: dict[str, Value]) -> Result:
        return connection.send(sql, values)

    def apply_alone(self, alone: Alone) -> int | Reply:
        if not (result := self._call(pg_step.ALONE, pg_step.arguments_of(self._layout, alone))):
            return super().apply_alone(alone)  # Nothing has changed, and this tells why.
        if result.isdigit():
            return int(result)
        reply = pg_step.Call(self._layout, alone.step).reply(result)
        return reply.stamps[0] or reply

    def _try(self, step: Step) -> Reply | None:
        call = pg_step.Call(self._layout, step)
        result = self._call(pg_step.STATEMENT, call.arguments)
        return call.reply(result) if result else None

    def _call(self, statement: str, arguments: list[bytes]) -> bytes | None:
        def send(session: Session) -> bytes | None:
            try:
                return session.call(statement, arguments)
            except (InvalidParameterValue, InvalidTextRepresentation):  # A head is damaged.
                return None

        return self._request(send)

    def _stored(self, data: str) -> str:
        return pg_step.escape(data)

    def _code(self, error: Exception) -> object:
        return getattr(error, "sqlstate", None)
