"""What the two tables' code needs from a database."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from celery_dlock.backends._contract import Name

#: How many rows one statement may read or delete, so that it ends within the timeout.
BATCH = 2000

Value = str | int | bytes | None


class Result(NamedTuple):
    rows: Sequence[Sequence[Any]]
    changed: int
    #: Whether the last of several statements found a row.
    found: bool = False
    #: MySQL only: what the statement gave to LAST_INSERT_ID.
    insert_id: int = 0


class Run(Protocol):
    def __call__(self, statement: str, name: Name | None = None, **values: Value) -> Result:
        """Run and commit one statement with ``:named`` values.

        ``{now}`` is the database's time, and ``:scope`` is the digest of the prefix. If a name
        is given, ``:digest`` and ``:name`` are its two stored forms. ``{by_scope}`` is a hint
        that may follow ``dlock_waiters``.
        """


class OnDuplicate(Protocol):
    def __call__(self, key: str, overwrite: Sequence[str] = ()) -> str:
        """The end of an INSERT that overwrites these columns if the row exists."""
