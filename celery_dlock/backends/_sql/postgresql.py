"""PostgreSQL through psycopg 3. PgBouncer may pool the sessions."""

import math
import os
from collections.abc import Sequence

import psycopg
from psycopg.conninfo import make_conninfo

from celery_dlock.backends._contract import Name
from celery_dlock.backends._sql.base import ANYONE_WAITS, DELETE
from celery_dlock.backends._sql.notifications import NotifyingWaitlist
from celery_dlock.backends._sql.pg_session import Session
from celery_dlock.backends._sql.server import ServerBackend, record_at
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.errors import BackendUnavailable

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


_INSERT = (
    "INSERT INTO dlock_leases (digest, scope, name, record, version, expires) "
    "SELECT :digest, :scope, :name, '', :version, 0 {} ON CONFLICT (digest) DO NOTHING; "
)
_INSERT_ANYWAY = _INSERT.format("")
_INSERT_FAIRLY = _INSERT.format(f"WHERE NOT EXISTS ({ANYONE_WAITS})")
#: As a statement of its own, it sees all that was committed before the insert.
_FILL = (
    f"UPDATE dlock_leases SET record = {record_at('clock', '/', 'CAST(:lease AS text)')}, "
    "expires = clock + :ttl FROM (SELECT {now} AS clock) AS store "
    "WHERE digest = :digest AND version = :version "
    "RETURNING clock, (SELECT record FROM dlock_leases WHERE digest = :also)"
)


class PostgreSQLBackend(ServerBackend[Session]):
    _driver = "postgresql+psycopg"
    _errors = (psycopg.Error, OSError)
    _no_table = "42P01"
    _rolled_back = ("40001", "40P01")
    _given_up = ("57014", "55P03")
    _now = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS bigint)"
    _delete_and_look = f"BEGIN; {DELETE}; COMMIT; {ANYONE_WAITS}"

    def __init__(self, url: str, prefix: str, **options: object) -> None:
        super().__init__(url, prefix, **options)
        self.waitlist = NotifyingWaitlist(self, self._connect)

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

    def _connect(self) -> Session:
        return Session(self._arguments, self.timeout)

    def _send(
        self, connection: Session, sql: str, values: dict[str, Value] | None = None
    ) -> Result:
        return connection.send(sql, values)

    def _insert_row(
        self, name: Name, fair: bool, values: dict[str, Value]
    ) -> tuple[int, str | None] | None:
        rows = self._run((_INSERT_FAIRLY if fair else _INSERT_ANYWAY) + _FILL, name, **values).rows
        return (rows[0][0], rows[0][1]) if rows else None

    def _code(self, error: Exception) -> object:
        return getattr(error, "sqlstate", None)
