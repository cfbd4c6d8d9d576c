"""Both contracts over two tables, in single statements that every SQL store here accepts.

Rows are found by a digest of the prefix and the name, so no collation can merge two keys.
Ranges of digests and ids need a binary collation: Danish, for one, sorts "aa" after "g".
Times are Unix microseconds.
"""

import json
import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from celery_dlock.backends._contract import Name
from celery_dlock.backends._swap import Cell, SwapBackend, digest
from celery_dlock.backends._waitlist import Entry, Waitlist

#: How many rows one statement may read or delete, so that it ends within the timeout.
_BATCH = 2000


class Result(NamedTuple):
    rows: Sequence[Sequence[Any]]
    changed: int


class SQLBackend(SwapBackend):
    #: The database's time, as an SQL expression.
    _now: str
    #: The same, but never from before the row was read: a fence may have been granted since.
    _floor = "{now}"

    def __init__(self, url: str, prefix: str, **options: Any) -> None:
        super().__init__(url, prefix, **options)
        self.waitlist = _SQLWaitlist(self)
        self._columns = f"record, version, {self._now}, {self._floor}"

    @abstractmethod
    def _execute(self, statement: str, values: dict[str, Any]) -> Result:
        """Run and commit one statement with ``:named`` values, making the tables if need be."""

    def _on_duplicate(self, key: str, overwrite: Sequence[str] = ()) -> str:
        """The end of an INSERT that overwrites these columns of a row that is there already."""
        changes = ", ".join(f"{column} = excluded.{column}" for column in overwrite)
        return f"ON CONFLICT ({key}) DO " + (f"UPDATE SET {changes}" if changes else "NOTHING")

    def _run(self, statement: str, name: Name | None = None, **values: Any) -> Result:
        values["scope"] = digest(self.prefix)
        if name:
            values.update(digest=digest(self.prefix, *name), name=json.dumps(name))
        return self._execute(statement.replace("{now}", self._now), values)

    def _read(self, name: Name) -> Cell | None:
        found = self._run(f"SELECT {self._columns} FROM dlock_leases WHERE digest = :digest", name)
        return _cell(*found.rows[0]) if found.rows else None

    def _create(self, name: Name) -> None:
        self._run(
            "INSERT INTO dlock_leases (digest, scope, name, record, version, expires) "
            "VALUES (:digest, :scope, :name, '', :version, {now} + 60000000) "
            + self._on_duplicate("digest"),
            name,
            version=secrets.token_hex(16),
        )

    def _swap(self, name: Name, cell: Cell, text: str, expires: int) -> bool:
        swapped = self._run(
            "UPDATE dlock_leases SET record = :record, version = :version, expires = :expires "
            "WHERE digest = :digest AND version = :was",
            name,
            record=text,
            version=secrets.token_hex(16),
            expires=expires * 1000,
            was=cell.version,
        )
        return swapped.changed == 1

    def _delete(self, name: Name, cell: Cell) -> bool:
        statement = "DELETE FROM dlock_leases WHERE digest = :digest AND version = :was"
        return self._run(statement, name, was=cell.version).changed == 1

    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        after = ""
        while rows := self._run(
            f"SELECT digest, name, {self._columns} FROM dlock_leases "
            f"WHERE scope = :scope AND digest > :after ORDER BY digest LIMIT {_BATCH}",
            after=after,
        ).rows:
            yield from ((Name(*json.loads(name)), _cell(*rest)) for _, name, *rest in rows)
            after = rows[-1][0]

    def purge(self) -> None:
        expired = _BATCH
        while expired == _BATCH:
            # A bare clock expression is evaluated for each row, which would rule out the index.
            ((expired, last),) = self._run(
                "SELECT COUNT(*), MAX(expires) FROM (SELECT expires FROM dlock_leases "
                f"WHERE expires < (SELECT {{now}}) ORDER BY expires LIMIT {_BATCH}) AS oldest"
            ).rows
            if expired:
                self._run("DELETE FROM dlock_leases WHERE expires <= :last", last=last)


def _cell(text: str, version: str, now: int, floor: int) -> Cell:
    return Cell(text, version, now=now // 1000, floor=floor)


class _SQLWaitlist(Waitlist):
    def __init__(self, backend: SQLBackend) -> None:
        self._run, self._prefix = backend._run, backend.prefix
        self._on_duplicate = backend._on_duplicate

    def park(
        self, name: Name, id: str, data: bytes, *, due: float, room: int, rank: int | None = None
    ) -> bool:
        if self.length(name) >= room:
            return False
        place = "{now}" if rank is None else ":place"
        self._run(
            "INSERT INTO dlock_waiters (digest, id, scope, name, place, due, data) "
            f"VALUES (:digest, :id, :scope, :name, {place}, {{now}} + :due, :data) "
            + self._on_duplicate("digest, id", ("place", "due", "data")),
            name,
            id=id,
            place=rank,
            due=int(due * 1e6),
            data=data,
        )
        return True

    def first(self, name: Name, count: int, skip: int = 0) -> list[Entry]:
        return self._select(
            "ORDER BY place, id LIMIT :most OFFSET :skip", name, most=count, skip=skip
        )

    def find(self, name: Name, id_prefix: str) -> list[Entry]:
        return self._select(
            "AND id >= :low AND id < :high", name, low=id_prefix, high=f"{id_prefix}g"
        )

    def due(self, name: Name, count: int) -> list[Entry]:
        return self._select("AND due <= (SELECT {now}) ORDER BY due LIMIT :most", name, most=count)

    def remove(self, name: Name, id: str) -> None:
        self._run("DELETE FROM dlock_waiters WHERE digest = :digest AND id = :id", name, id=id)

    def length(self, name: Name) -> int:
        counted = self._run("SELECT COUNT(*) FROM dlock_waiters WHERE digest = :digest", name)
        return int(counted.rows[0][0])

    def lengths(self, names: Sequence[Name]) -> list[int]:
        digests = [digest(self._prefix, *name) for name in names]
        counts: dict[str, int] = {}
        for first in range(0, len(digests), _BATCH):
            batch = "', '".join(digests[first : first + _BATCH])  # Hex digits only.
            found = self._run(
                "SELECT digest, COUNT(*) FROM dlock_waiters "
                f"WHERE digest IN ('{batch}') GROUP BY digest"
            )
            counts.update((each, count) for each, count in found.rows)
        return [counts.get(each, 0) for each in digests]

    def names(self, most: int | None = None) -> list[Name]:
        found = self._run(
            "SELECT (SELECT name FROM dlock_waiters WHERE digest = lists.digest ORDER BY id "
            "LIMIT 1) FROM (SELECT DISTINCT digest FROM dlock_waiters WHERE scope = :scope "
            "LIMIT :most) AS lists",
            most=most or 2**31 - 1,
        )
        return [Name(*json.loads(name)) for (name,) in found.rows]

    def _select(self, rest: str, name: Name, **values: Any) -> list[Entry]:
        statement = f"SELECT id, place, data FROM dlock_waiters WHERE digest = :digest {rest}"
        rows = self._run(statement, name, **values).rows
        return [Entry(id, place, bytes(data)) for id, place, data in rows]
