"""Runs statements on a database server, in autocommit, over connections of our own.

SQLAlchemy reads the URL and spells the statements. Its pool is left out: it shares connections
between threads, and rolls back on those that it collects, even in a forked child.
"""

import random
import re
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy

from celery_dlock.backends._connections import Connections
from celery_dlock.backends._sql.base import Result, SQLBackend
from celery_dlock.backends._urls import malformed, scheme_of

_AT_SIGN_IN_PASSWORD = re.compile(r"[^:]*://[^:/]*:[^@]*@.*@")


@dataclass
class _Link:
    connection: Any
    #: It has answered before, so the server may have closed it since.
    used: bool = False


class DatabaseBackend(SQLBackend):
    #: SQLAlchemy's name for the dialect and the driver.
    _driver: str
    #: What the driver raises, and `OSError` for a timeout.
    _errors: tuple[type[Exception], ...]
    #: The codes for a missing table, and for a statement that lost a race and was rolled back.
    _no_table: object
    _rolled_back: Sequence[object]
    #: Statements that make the tables, however many clients run them at once.
    _schema: Sequence[str]

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: Any) -> None:
        super().__init__(url, prefix, timeout=timeout)
        dialect, arguments = _parse(url, self._driver)
        self._arguments = self._checked({**arguments, **options})
        self._spell = cache(lambda sql: str(sqlalchemy.text(sql).compile(dialect=dialect)))
        self._links = Connections(lambda: _Link(self._connect()), self._close)

    @abstractmethod
    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """The driver's arguments: those given, and ours. Raises `TypeError` for a wrong one."""

    @abstractmethod
    def _connect(self) -> Any:
        """A DB-API connection in autocommit, on which every wait has a bound."""

    @abstractmethod
    def _code(self, error: Exception) -> object: ...

    def _execute(self, statement: str, values: dict[str, Any]) -> Result:
        # A second compare-and-swap would report the success of the first as a failure.
        repeatable = ":was" not in statement
        deadline = time.monotonic() + self.timeout
        while True:
            stale = False
            try:
                with self._links.borrow(self.timeout) as link:
                    stale, link.used = link.used, True
                    return self._insist(link.connection, self._spell(statement), values, deadline)
            except self._errors as error:
                if not (stale and repeatable) or time.monotonic() > deadline:
                    raise self.unavailable(error) from None

    def _insist(self, connection: Any, sql: str, values: dict[str, Any], deadline: float) -> Result:
        """Run the statement again for as long as the server says that it had no effect."""
        tables_made = False
        while True:
            cursor = connection.cursor()
            try:
                cursor.execute(sql, values)
                return Result(cursor.fetchall() if cursor.description else (), cursor.rowcount)
            except self._errors as error:
                if self._code(error) == self._no_table and not tables_made:
                    for definition in self._schema:
                        cursor.execute(definition)
                    tables_made = True
                elif self._code(error) in self._rolled_back and time.monotonic() < deadline:
                    time.sleep(random.uniform(0, 0.002))
                else:
                    raise

    def _close(self, link: _Link) -> None:
        with suppress(*self._errors):
            link.connection.close()


def _parse(url: str, driver: str) -> tuple[sqlalchemy.Dialect, dict[str, Any]]:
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
