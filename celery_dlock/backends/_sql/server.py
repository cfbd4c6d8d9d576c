"""Runs statements on a database server, in autocommit, over the library's own connections.

SQLAlchemy parses the URL and compiles the statements. Its pool is not used. That pool shares
green sockets between threads, and rolls back on connections that it collects, even in a fork.
"""

import json
import random
import re
import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Generic, Protocol, TypeVar

import sqlalchemy

from celery_dlock.backends._connections import Connections
from celery_dlock.backends._contract import Claim, Name
from celery_dlock.backends._optimistic import Inserted, OptimisticBackend
from celery_dlock.backends._record import FORMAT, Record, milliseconds
from celery_dlock.backends._sql.base import SQLBackend
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.backends._swap import Cell
from celery_dlock.backends._urls import malformed, scheme_of

_AT_SIGN_IN_PASSWORD = re.compile(r"[^:]*://[^:/]*:[^@]*@.*@")


class _Closable(Protocol):
    def close(self) -> None: ...


#: The driver's connection class.
C = TypeVar("C", bound=_Closable)


class ServerBackend(SQLBackend, OptimisticBackend, Generic[C]):
    #: SQLAlchemy's name for the dialect and the driver.
    _driver: str
    #: What the driver raises, and `OSError` for a timeout.
    _errors: tuple[type[Exception], ...]
    #: The error code for a missing table.
    _no_table: object
    #: The error codes for a statement that lost a race and was rolled back.
    _rolled_back: Sequence[object]
    #: The error codes for a statement that the server gave up, after which the session is usable.
    _given_up: Sequence[object] = ()
    #: Statements that delete a row, commit, and then select a waiter.
    _delete_and_look: str

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        dialect, arguments = _parse(url, self._driver)
        self._arguments = self._checked({**arguments, **options})
        self._compile = lru_cache(maxsize=64)(
            lambda sql: str(sqlalchemy.text(sql).compile(dialect=dialect))
        )
        self._pool = Connections(self._connect, self._close, self._errors)

    @abstractmethod
    def _checked(self, given: dict[str, object]) -> dict[str, object]:
        """The driver's arguments: those given, and ours. Raises `TypeError` for a wrong one."""

    @abstractmethod
    def _connect(self) -> C:
        """A connection in autocommit, on which every wait has a timeout."""

    @abstractmethod
    def _send(self, connection: C, sql: str, values: dict[str, Value] | None = None) -> Result:
        """Make one request. If it has to wait, the server too must give up on it.

        It may have several statements, with "; " between them. `Result.changed` is then about the
        first that reads or writes.
        """

    @abstractmethod
    def _schema(self) -> Sequence[str]:
        """The statements that create the tables. Many clients may run them at once."""

    @abstractmethod
    def _code(self, error: Exception) -> object:
        """The server's code for the error."""

    @abstractmethod
    def _insert_row(
        self, name: Name, fair: bool, values: dict[str, Value]
    ) -> tuple[int, str | None] | None:
        """Insert a row with a `record_at`. Return its fence, and the record of the row ``:also``.

        The fence must be a time from after the insert, since another client may have acquired and
        released the key after the statement began. So the row is inserted empty, and then filled.
        """

    def _insert(self, name: Name, claim: Claim, also: Name | None) -> Inserted | None:
        version = secrets.token_hex(16)
        values: dict[str, Value] = {
            "lease": json.dumps({"owner": claim.owner, "info": claim.info, "tag": claim.tag})[1:-1],
            "ttl": milliseconds(claim.ttl) * 1000,
            "version": version,
            "also": self._digest(*also) if also else None,
        }
        if not (inserted := self._insert_row(name, claim.fair, values)):
            return None
        fence, second = inserted
        return Inserted(fence, version, Cell(second, None, fence // 1000, 0) if second else None)

    def _save_and_look(self, name: Name, cell: Cell, record: Record) -> bool | None:
        if record.leases:
            return super()._save_and_look(name, cell, record)
        result = self._run(self._delete_and_look, name, was=cell.version)
        return result.found if result.changed == 1 else None

    def _execute(self, statement: str, values: dict[str, Value]) -> Result:
        # If a conditional write succeeded unseen, running it again would report a failure.
        repeatable = ":was" not in statement and ":lease" not in statement
        sql = self._compile(statement)
        while True:
            reused, started = False, time.monotonic()
            try:
                with self._pool.borrow(self.timeout) as borrowed:
                    reused, started = borrowed.used is not None, time.monotonic()
                    try:
                        return self._attempt(
                            borrowed.connection, sql, values, started + self.timeout
                        )
                    except self._errors as error:
                        if self._code(error) not in self._given_up:
                            raise
                        failure = self.unavailable(error)  # Renewal may need the connection.
                raise failure
            except self._errors as error:
                # A connection that the server has closed fails quickly. Then try another.
                quickly = time.monotonic() - started < self.timeout / 2
                if not (reused and repeatable and quickly):
                    raise self.unavailable(error) from None

    def _attempt(
        self, connection: C, sql: str, values: dict[str, Value], deadline: float
    ) -> Result:
        """Run the statement, and again for as long as the server says that it had no effect."""
        tables_made = False
        while True:
            try:
                return self._send(connection, sql, values)
            except self._errors as error:
                if self._code(error) == self._no_table and not tables_made:
                    for definition in self._schema():
                        self._send(connection, definition)
                    tables_made = True
                elif self._code(error) in self._rolled_back and time.monotonic() < deadline:
                    time.sleep(random.uniform(0, 0.002))
                else:
                    raise

    def _close(self, connection: C) -> None:
        with suppress(*self._errors):
            connection.close()


def record_at(now: str, divided_by: str, lease: str) -> str:
    """An SQL expression for a record with the one lease, acquired at ``now``."""
    since, expires = f"{now} {divided_by} 1000", f"({now} + :ttl) {divided_by} 1000"
    return (
        f"""CONCAT('{{"v": {FORMAT}, "fence": "', {now}, '", "leases": [{{', {lease}, """
        f"""', "fence": "', {now}, '", "since": ', {since}, ', "expires": ', {expires}, """
        """', "hold": 0}]}')"""
    )


def _parse(url: str, driver: str) -> tuple[sqlalchemy.Dialect, dict[str, object]]:
    example = f"{scheme_of(url)}://user:password@host/database"
    if _AT_SIGN_IN_PASSWORD.match(url):  # The rest of it would be shown as the host's name.
        raise malformed(url, "it has a second @", example)
    try:
        engine = sqlalchemy.create_engine(
            sqlalchemy.make_url(url).set(drivername=driver), paramstyle="pyformat"
        )
    except (ValueError, sqlalchemy.exc.ArgumentError):
        raise malformed(url, "its port or one of its options can't be read", example) from None
    return engine.dialect, dict(engine.dialect.create_connect_args(engine.url)[1])
