"""Makes requests to a database server, over the library's own connections.

SQLAlchemy only parses the URL. Its pool shares green sockets between threads, and rolls back on
connections that it collects, even in a fork.
"""

import random
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import sqlalchemy

from celery_dlock.backends._connections import Connections
from celery_dlock.backends._sql.base import Head, SQLBackend
from celery_dlock.backends._sql.statements import Result, Value
from celery_dlock.backends._step import Reply, Step
from celery_dlock.backends._swap import attempts
from celery_dlock.backends._urls import malformed, scheme_of

_AT_SIGN_IN_PASSWORD = re.compile(r"[^:]*://[^:/]*:[^@]*@.*@")


class _Closable(Protocol):
    def close(self) -> None: ...


#: The driver's connection class.
C = TypeVar("C", bound=_Closable)
T = TypeVar("T")


class ServerBackend(SQLBackend, Generic[C]):
    #: SQLAlchemy's name for the dialect and the driver.
    _driver: str
    #: The file that creates the tables.
    _schema: Path
    #: What the driver raises, and `OSError` for a timeout.
    _errors: tuple[type[Exception], ...]
    #: The error codes for a missing table or function.
    _missing: Sequence[object]
    #: The error codes for a missing permission.
    _denied: Sequence[object]
    #: The error codes for a request that lost a race and was rolled back.
    _rolled_back: Sequence[object]
    #: The error codes for a request that the server gave up, after which the session is usable.
    _given_up: Sequence[object] = ()

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        self._arguments = self._checked({**_parse(url, self._driver), **options})
        self._pool = Connections(self._connect, self._close, self._errors)

    @abstractmethod
    def _checked(self, given: dict[str, object]) -> dict[str, object]:
        """The driver's arguments: those given, and ours. Raises `TypeError` for a wrong one."""

    @abstractmethod
    def _connect(self) -> C:
        """A connection in autocommit, on which every wait has a timeout, on the server too."""

    @abstractmethod
    def _is_open(self, connection: C) -> bool:
        """``False`` if the server has closed it. This sends nothing."""

    @abstractmethod
    def _send(self, connection: C, sql: str, values: dict[str, Value]) -> Result:
        """See `_execute`."""

    @abstractmethod
    def _try(self, step: Step) -> Reply | None:
        """``None`` if nothing was done, as a name has something else in place of a head."""

    @abstractmethod
    def _create_tables(self, connection: C) -> None:
        """Many clients may do so at once."""

    @abstractmethod
    def _code(self, error: Exception) -> object:
        """The server's code for the error."""

    def _apply(self, step: Step) -> Reply:
        tries = None
        while not (reply := self._try(step)):
            names = {self._layout.place(name).digest: name for name in step.names()}
            among = "', '".join(names)
            for digest, now, *head in self._run(
                "SELECT digest, {now}, record, version, expires FROM dlock_leases "
                f"WHERE digest IN ('{among}')"
            ).rows:
                self._open_head(names[digest], Head(*head), now)
            # Nothing was raised, so another client has converted or deleted it meanwhile.
            next(tries := tries or attempts(self, next(step.names())))
        return reply

    def _execute(self, statement: str, values: dict[str, Value]) -> Result:
        return self._request(lambda connection: self._send(connection, statement, values))

    def _request(self, send: Callable[[C], T]) -> T:
        """A request that may have reached the server is never sent again."""
        try:
            while True:
                borrowed, usable = self._pool.take(self.timeout), False
                try:
                    if borrowed.used is None or self._is_open(borrowed.connection):
                        result, usable = self._attempt(borrowed.connection, send), True
                        return result
                except self._errors as error:
                    usable = self._code(error) in self._given_up  # Renewal may need it.
                    raise
                finally:
                    (borrowed.put_back if usable else borrowed.discard)()
        except self._errors as error:
            if self._code(error) not in self._denied:
                raise self.unavailable(error) from None
            raise self.unavailable(
                f"{str(error).splitlines()[0]}. As an administrator, run {self._schema}, and grant "
                "this user SELECT, INSERT, UPDATE and DELETE on dlock_leases and dlock_rows"
            ) from None

    def _attempt(self, connection: C, send: Callable[[C], T]) -> T:
        """Send the request, and again for as long as the server says that it had no effect."""
        deadline, tables_made = time.monotonic() + self.timeout, False
        while True:
            try:
                return send(connection)
            except self._errors as error:
                if self._code(error) in self._missing and not tables_made:
                    self._create_tables(connection)
                    tables_made = True
                elif self._code(error) in self._rolled_back and time.monotonic() < deadline:
                    time.sleep(random.uniform(0, 0.002))
                else:
                    raise

    def _close(self, connection: C) -> None:
        with suppress(*self._errors):
            connection.close()


def _parse(url: str, driver: str) -> dict[str, object]:
    example = f"{scheme_of(url)}://user:password@host/database"
    if _AT_SIGN_IN_PASSWORD.match(url):  # The rest of it would be shown as the host's name.
        raise malformed(url, "it has a second @", example)
    try:
        engine = sqlalchemy.create_engine(sqlalchemy.make_url(url).set(drivername=driver))
    except (ValueError, sqlalchemy.exc.ArgumentError):
        raise malformed(url, "its port or one of its options can't be read", example) from None
    return dict(engine.dialect.create_connect_args(engine.url)[1])
