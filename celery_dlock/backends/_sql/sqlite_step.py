"""Carries a step out in Python, inside a transaction that keeps all other writers away."""

import sqlite3
import time
from collections.abc import Sequence

from celery_dlock.backends._contract import Name
from celery_dlock.backends._rows import carry_out, find, is_wanted
from celery_dlock.backends._sql.base import Head, SQLBackend
from celery_dlock.backends._sql.layout import HEAD_COLUMNS, ROW_COLUMNS, dump_head
from celery_dlock.backends._step import Reply, Row, Step

#: In place of a row's data, which only a `Read` needs.
_UNREAD = "\N{HORIZONTAL ELLIPSIS}"
_SELECT = "SELECT id, owner, {}, weight, tier, at, stamp, since, renewed FROM dlock_rows"
_WITHOUT_DATA, _WITH_DATA = _SELECT.format(f"'{_UNREAD}'"), _SELECT.format("CAST(data AS TEXT)")


def apply(backend: SQLBackend, step: Step, connection: sqlite3.Connection) -> Reply:
    now = time.time_ns() // 1000
    tables = {name: _Rows(backend, connection, name, now) for name in set(step.names())}
    # A batch takes over a microsecond, so the clock has passed the stamps of earlier steps.
    stamp = max([now, *(rows.stamp + 1 for rows in tables.values())])
    stamps = carry_out(Step(step.batches), tables.__getitem__, now, stamp).stamps
    for rows in tables.values():
        rows.save_head(stamp + len(stamps))
        rows.select = _WITH_DATA
    found = [find(x, tables[x.name]) if is_wanted(x, stamps) else None for x in step.reads]
    return Reply(now, stamps, found)


class _Rows:
    """See `Rows`."""

    def __init__(
        self, backend: SQLBackend, connection: sqlite3.Connection, name: Name, now: int
    ) -> None:
        self._backend, self._execute, self._name = backend, connection.execute, name
        self._place = place = backend._layout.place(name)
        self.select, self.load, self.stamp = _WITHOUT_DATA, 0, 0
        self._now, self._changed, self._is_empty = now, False, False
        if not place.shelf:
            return
        statement = (
            "SELECT CAST(record AS TEXT), version, expires FROM dlock_leases WHERE digest = ?"
        )
        if not (head := self._execute(statement, [place.digest]).fetchone()):
            self._is_empty = True
            return
        self.load, self.stamp = backend._open_head(name, Head(*head), now)
        if place.scope is not None:
            for row in self._rows("WHERE digest = ? AND tier = 0 AND at <= ?", place.digest, now):
                self.delete(row.id)

    def get(self, id: str) -> Row | None:
        return next(iter(self._rows("WHERE place = ?", self._place.digest + id)), None)

    def front(self, count: int, skip: int) -> Sequence[Row]:
        rest = "WHERE digest = ? ORDER BY tier, at, id LIMIT ? OFFSET ?"
        return self._rows(rest, self._place.digest, count, skip)

    def put(self, row: Row) -> None:
        if self._place.scope is not None and row.at <= self._now:
            self.delete(row.id)
            return
        digest, old = self._place.digest, self.get(row.id)
        if self._is_empty:  # Rows are left if someone has deleted the head by hand.
            self._execute("DELETE FROM dlock_rows WHERE digest = ?", [digest])
        if row.data == _UNREAD:
            statement = "UPDATE dlock_rows SET weight = ?, at = ?, renewed = ? WHERE place = ?"
            self._execute(statement, [row.weight, row.at, row.renewed, digest + row.id])
        else:
            self._execute(
                f"REPLACE INTO {ROW_COLUMNS} VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [digest + row.id, digest, self._place.scope, row.id, row.owner, *row[3:], row.data],
            )
        gain = row.weight - (old.weight if old else 0)
        self.load += gain
        self._changed |= bool(gain) or row.data != _UNREAD
        self._is_empty = False

    def delete(self, id: str) -> None:
        if row := self.get(id):
            self._execute("DELETE FROM dlock_rows WHERE place = ?", [self._place.digest + id])
            self.load -= row.weight
            self._changed = True

    def save_head(self, stamp: int) -> None:
        digest, text, shelf, *_ = self._place
        if self._is_empty or not shelf:
            return
        if not self.front(1, 0):
            self._execute("DELETE FROM dlock_leases WHERE digest = ?", [digest])
            self.load = 0
        elif self._changed:
            self._execute(
                f"INSERT INTO {HEAD_COLUMNS} VALUES (?, ?, ?, ?, '', ?) "
                "ON CONFLICT (digest) DO UPDATE SET record = excluded.record",
                [digest, self._backend._layout.scope, text, dump_head(self.load, stamp), shelf],
            )

    def _rows(self, rest: str, *values: object) -> list[Row]:
        found = [] if self._is_empty else self._execute(f"{self.select} {rest}", values).fetchall()
        # SQLite lets a column hold a value of any type.
        if not all(isinstance(number, int) for row in found for number in row[3:]):
            raise self._backend._damage.error(self._name, "one of its rows is damaged")
        return [Row._make((*row[:8], bool(row[8]))) for row in found]
