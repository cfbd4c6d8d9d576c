"""What releases 0.1 and 0.2 stored: records in ``dlock_leases``, and lists in ``dlock_waiters``.

A record's ``version`` is new after each write, so a statement can depend on what was read.
"""

import secrets
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from celery_dlock.backends._contract import Name
from celery_dlock.backends._sql.layout import FIRST_SHELF, ROW_COLUMNS, dump_head
from celery_dlock.backends._sql.statements import BATCH, Value
from celery_dlock.backends._step import Row
from celery_dlock.backends._swap import digest
from celery_dlock.backends._version1 import OldData, OldEntry, OldRecord

if TYPE_CHECKING:
    from celery_dlock.backends._sql.base import SQLBackend

_AS_READ = "WHERE digest = :digest AND version = :was"
_SWAP = f"UPDATE dlock_leases SET record = :record, version = :version, expires = :end {_AS_READ}"
_OF_THE_NEW_HEAD = "FROM dlock_leases WHERE digest = :digest AND version = :version"


class OldTables(OldData):
    def __init__(self, backend: "SQLBackend") -> None:
        self._backend, self._run, self._place = backend, backend._run, backend._layout.place
        self._has_waiters = False

    def records(self) -> Iterator[OldRecord]:
        found = self._backend._leases_within(range(FIRST_SHELF))
        for its_digest, text, record, version, _, now in found:
            with self._backend._damage.skipping():
                name = self._backend._name_of(its_digest, text)
                yield OldRecord(name, record, now // 1000, version)

    def swap(self, record: OldRecord, text: str, expires: int) -> bool:
        return self._run(_SWAP, **self._values(record), record=text, end=expires * 1000).changed > 0

    def convert(self, record: OldRecord, rows: Sequence[Row]) -> None:
        place, values = self._place(record.name), self._values(record)
        if not rows:
            self._run(f"DELETE FROM dlock_leases {_AS_READ}", **values)
            return
        statements = [
            _SWAP,
            f"DELETE FROM dlock_rows WHERE digest = (SELECT digest {_OF_THE_NEW_HEAD})",
        ]
        for n, row in enumerate(rows):
            values |= {f"place{n}": place.digest + row.id, f"id{n}": row.id, f"owner{n}": row.owner}
            values[f"data{n}"] = self._backend._stored(row.data)
            statements.append(
                f"INSERT INTO {ROW_COLUMNS} SELECT :place{n}, digest, {place.scope}, :id{n}, "
                f":owner{n}, {row.weight}, 0, {row.at}, {row.stamp}, {row.since}, {row.renewed}, "
                f":data{n} {_OF_THE_NEW_HEAD}"
            )
        head = dump_head(sum(row.weight for row in rows), max(row.stamp for row in rows))
        self._run("; ".join(statements), **values, record=head, end=place.shelf)

    def lists(self) -> list[Name]:
        # The table is created only by an old worker, and may be dropped once it is empty.
        had_waiters, self._has_waiters = self._has_waiters, False
        if not (had_waiters or self._run(self._backend._finds_old_waiters).rows):
            return []
        names: list[Name] = []
        after = ""
        while found := self._run(
            "SELECT digest, (SELECT name FROM dlock_waiters WHERE digest = lists.digest "
            "ORDER BY id LIMIT 1) FROM (SELECT DISTINCT digest FROM dlock_waiters WHERE "
            f"scope = :scope AND digest > :after ORDER BY digest LIMIT {BATCH}) AS lists",
            after=after,
        ).rows:
            names += filter(None, (self._name_of_list(*row) for row in found))
            after = max(row[0] for row in found)
        self._has_waiters = True
        return names

    def _name_of_list(self, its_digest: str, text: str | None) -> Name | None:
        """Each row has its list's name, so one intact row is enough."""

        def texts() -> Iterator[str]:
            yield from [text] if text else ()
            statement = "SELECT DISTINCT name FROM dlock_waiters WHERE digest = :digest"
            yield from (each for (each,) in self._run(statement, digest=its_digest).rows)

        for each in texts():
            with self._backend._damage.skipping():
                return self._backend._name_of(its_digest, each, "dlock_waiters")
        return None

    def entries(self, name: Name, count: int, skip: int = 0) -> list[OldEntry]:
        found = self._run(
            "SELECT id, place, data FROM dlock_waiters WHERE digest = :digest "
            "ORDER BY place, id LIMIT :count OFFSET :skip",
            digest=self._place(name).digest,
            count=count,
            skip=skip,
        )
        return [_entry(*row) for row in found.rows]

    def remove(self, name: Name, ids: Sequence[str]) -> None:
        if not ids:
            return
        values: dict[str, Value] = {f"id{n}": id for n, id in enumerate(ids)}
        self._run(
            f"DELETE FROM dlock_waiters WHERE digest = :digest AND id IN (:{', :'.join(values)}); "
            # Release 0.2 had a row for each list, with the time of its next look.
            "DELETE FROM dlock_waiters WHERE digest = :schedule AND id = :digest",
            digest=self._place(name).digest,
            schedule=digest(self._backend.prefix, "schedule"),
            **values,
        )

    def purge(self) -> None:
        """Delete the records whose leases have all ended."""
        expired = BATCH
        while expired == BATCH:
            ((expired, last),) = self._run(
                "SELECT COUNT(*), MAX(expires) FROM (SELECT expires FROM dlock_leases "
                f"WHERE expires < (SELECT {{now}}) ORDER BY expires LIMIT {BATCH}) AS oldest"
            ).rows
            if expired:
                self._run("DELETE FROM dlock_leases WHERE expires <= :last", last=last)

    def _values(self, record: OldRecord) -> dict[str, Value]:
        its_digest = self._place(record.name).digest
        return {"digest": its_digest, "was": str(record.version), "version": secrets.token_hex(16)}


def _entry(id: str, rank: object, data: object) -> OldEntry:
    # SQLite lets a column hold a value of any type. The caller sets aside what it can't read.
    return OldEntry(
        id,
        rank if isinstance(rank, int) else 0,
        data if isinstance(data, bytes) else str(data).encode(),
    )
