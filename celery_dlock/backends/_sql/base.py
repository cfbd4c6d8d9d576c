"""Leases as rows of ``dlock_leases``, in single statements that all the SQL stores accept.

A row is found by a digest of the prefix and the name, so no collation can merge two keys.
Ranges of digests and ids need a binary collation: Danish, for example, sorts "aa" after "g".
Times are Unix microseconds.
"""

import json
import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from celery_dlock.backends._contract import Name, Released
from celery_dlock.backends._record import Record, load_json, load_name
from celery_dlock.backends._sql.renewal import RENEWAL_BATCH, listed, swap_all
from celery_dlock.backends._sql.statements import BATCH, Result, Value
from celery_dlock.backends._sql.waitlist import SQLWaitlist
from celery_dlock.backends._swap import Cell, SwapBackend, digest
from celery_dlock.errors import BackendUnavailable

ANYONE_WAITS = "SELECT 1 FROM dlock_waiters WHERE digest = :digest LIMIT 1"
DELETE = "DELETE FROM dlock_leases WHERE digest = :digest AND version = :was"


class SQLBackend(SwapBackend):
    waitlist: SQLWaitlist
    #: The database's time, as an SQL expression.
    _now: str
    #: The lowest next fence. It must be a time from after the row was read, since another client
    #: may have acquired the key after the statement began.
    _floor = "{now}"
    #: A hint to use the index on the scope and the digest of ``dlock_waiters``.
    _by_scope = ""

    def __init__(self, url: str, prefix: str, **options: object) -> None:
        super().__init__(url, prefix, **options)
        self.waitlist = SQLWaitlist(prefix, self._run, self._on_duplicate, self._damage)
        self._scope = digest(prefix)
        # A release needs the same digest as the acquire before it.
        self._digest = lru_cache(maxsize=64)(partial(digest, prefix))
        self._columns = f"record, version, {self._now}, {self._floor}"

    @abstractmethod
    def _execute(self, statement: str, values: dict[str, Value]) -> Result:
        """Run and commit one statement with ``:named`` values, and create missing tables."""

    def renew(
        self, leases: Sequence[tuple[Name, str, float]], hurry: float
    ) -> Sequence[bool | None]:
        answers: list[bool | None] = []
        try:
            for first in range(0, len(leases), RENEWAL_BATCH):
                answers += self._renew_batch(leases[first : first + RENEWAL_BATCH], hurry)
        except BackendUnavailable:
            if not answers:
                raise
        return answers + [None] * (len(leases) - len(answers))

    def _renew_batch(
        self, leases: Sequence[tuple[Name, str, float]], hurry: float
    ) -> Sequence[bool | None]:
        if len(leases) == 1:
            return super().renew(leases, hurry)
        digests = [digest(self.prefix, *name) for name, _, _ in leases]
        cells = self._read_all(digests)
        answers: list[bool | None] = [None] * len(leases)
        records: dict[str, Record] = {}
        for index, (row, (name, owner, ttl)) in enumerate(zip(digests, leases, strict=True)):
            with self._damage.skipping():
                record = records.get(row) or self._load(name, cells.get(row))
                answers[index] = record.renew(owner, ttl)
                if record.changed:
                    records[row] = record
        with suppress(BackendUnavailable):
            if not records or swap_all(self._run, records, [cells[x].version for x in records]):
                return answers
        return super().renew(leases, hurry)  # A row has changed, or another session has locked it.

    def _read_all(self, digests: Sequence[str]) -> dict[str, Cell]:
        values: dict[str, Value] = {}
        among = ", ".join(listed(values, "digest", digests))
        statement = f"SELECT digest, {self._columns} FROM dlock_leases WHERE digest IN ({among})"
        return {row: _cell(*rest) for row, *rest in self._run(statement, None, **values).rows}

    def _waiting(self, name: Name) -> bool:
        return bool(self._run(ANYONE_WAITS, name).rows)

    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        released = super().release(
            name, owner, keep_hold=keep_hold, unless_contested=unless_contested
        )
        if released.waiting:
            # If this fails, the list gets its look when the lease would have expired.
            with suppress(BackendUnavailable):
                self.waitlist.schedule.advance(name)
        return released

    def _on_duplicate(self, key: str, overwrite: Sequence[str] = ()) -> str:
        changes = ", ".join(f"{column} = excluded.{column}" for column in overwrite)
        return f"ON CONFLICT ({key}) DO " + (f"UPDATE SET {changes}" if changes else "NOTHING")

    def _run(self, statement: str, name: Name | None = None, **values: Value) -> Result:
        values["scope"] = self._scope
        if name:
            values.update(digest=self._digest(*name), name=json.dumps(name))
        statement = statement.replace("{now}", self._now).replace("{by_scope}", self._by_scope)
        return self._execute(statement, values)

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
        return self._run(DELETE, name, was=cell.version).changed == 1

    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        after = ""
        while rows := self._run(
            f"SELECT digest, name, {self._columns} FROM dlock_leases "
            f"WHERE scope = :scope AND digest > :after ORDER BY digest LIMIT {BATCH}",
            after=after,
        ).rows:
            for row_digest, name, *rest in rows:
                with self._damage.skipping():
                    yield self._name_of(row_digest, name), _cell(*rest)
            after = rows[-1][0]

    def _name_of(self, row_digest: str, stored: str) -> Name:
        try:
            return load_name(load_json(stored))
        except ValueError:
            where = f"the row of dlock_leases with the digest {row_digest}"
            raise self._damage.error(where, "its name is damaged") from None

    def purge(self) -> None:
        self.waitlist.schedule.purge()
        expired = BATCH
        while expired == BATCH:
            # A bare clock expression is evaluated for each row, which would rule out the index.
            ((expired, last),) = self._run(
                "SELECT COUNT(*), MAX(expires) FROM (SELECT expires FROM dlock_leases "
                f"WHERE expires < (SELECT {{now}}) ORDER BY expires LIMIT {BATCH}) AS oldest"
            ).rows
            if expired:
                self._run("DELETE FROM dlock_leases WHERE expires <= :last", last=last)


def _cell(text: str, version: str, now: int, floor: int) -> Cell:
    return Cell(text, version, now=now // 1000, floor=floor)
