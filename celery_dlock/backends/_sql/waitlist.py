"""Waitlists as rows of ``dlock_waiters``. The column ``place`` holds an entry's rank."""

from collections.abc import Sequence
from contextlib import suppress

from celery_dlock.backends._contract import Name
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._record import load_json, load_name
from celery_dlock.backends._sql.schedule import COLUMNS, Schedule
from celery_dlock.backends._sql.statements import BATCH, OnDuplicate, Run, Value
from celery_dlock.backends._swap import digest
from celery_dlock.backends._waitlist import Entry, Waitlist


class SQLWaitlist(Waitlist):
    def __init__(self, prefix: str, run: Run, on_duplicate: OnDuplicate, damage: Damage) -> None:
        self._prefix = prefix
        self._run = run
        self._on_duplicate = on_duplicate
        self._damage = damage
        self.schedule = Schedule(prefix, run, on_duplicate)
        #: Of the last call of `neglected`.
        self._token = -1

    def park(
        self, name: Name, id: str, data: bytes, *, due: float, room: int, rank: int | None = None
    ) -> bool:
        ((length, last, now),) = self._run(
            "SELECT COUNT(*), MAX(place), {now} FROM dlock_waiters WHERE digest = :digest", name
        ).rows
        if length >= room:
            return False
        if rank is None:  # It goes last even if the clock has gone back.
            rank = max(now, last + 1) if isinstance(last, int) else now
        self._run(
            f"INSERT INTO {COLUMNS} VALUES {Schedule.row()}, "
            "(:digest, :id, :scope, :name, :place, {now} + :due, :data) "
            + self._on_duplicate("digest, id", ("place", "due", "data")),
            name,
            schedule=self.schedule.digest,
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
        for first in range(0, len(digests), BATCH):
            batch = "', '".join(digests[first : first + BATCH])  # Hex digits only.
            found = self._run(
                "SELECT digest, COUNT(*) FROM dlock_waiters "
                f"WHERE digest IN ('{batch}') GROUP BY digest"
            )
            counts.update((each, count) for each, count in found.rows)
        return [counts.get(each, 0) for each in digests]

    def names(self, most: int | None = None) -> list[Name]:
        found = self._run(
            "SELECT digest, (SELECT name FROM dlock_waiters WHERE digest = lists.digest "
            "ORDER BY id LIMIT 1) FROM (SELECT DISTINCT digest FROM dlock_waiters "
            "WHERE scope = :scope LIMIT :most) AS lists",
            most=most or 2**31 - 1,
        )
        parsed = (self._parse(*row) or self._recover(row[0]) for row in found.rows)
        names = [name for name in parsed if name]
        if most and len(names) < len(found.rows):  # A damaged list must not hide the others.
            return self.names()[:most]
        return names

    def neglected(self, most: int) -> list[Name]:
        self._token, found = self.schedule.claim(min(most, BATCH))
        return list(filter(None, (self._parse(*row) or self._recover(row[0]) for row in found)))

    def postpone(self, name: Name, seconds: float) -> None:
        self.schedule.postpone(name, seconds, self._token)

    def _parse(self, list_digest: str, stored: str) -> Name | None:
        with suppress(ValueError):
            name = load_name(load_json(stored))
            if digest(self._prefix, *name) == list_digest:
                return name
        return None

    def _recover(self, list_digest: str) -> Name | None:
        """Each row of a list has the list's name, so look for one in which it is intact."""
        where = f"a row of dlock_waiters with the digest {list_digest}"
        self._damage.log(self._damage.error(where, "its name is damaged"))
        statement = "SELECT DISTINCT name FROM dlock_waiters WHERE digest = :list"
        names = (
            self._parse(list_digest, *row) for row in self._run(statement, list=list_digest).rows
        )
        return next(filter(None, names), None)

    def _select(self, rest: str, name: Name, **values: Value) -> list[Entry]:
        statement = f"SELECT id, place, data FROM dlock_waiters WHERE digest = :digest {rest}"
        return [_entry(*row) for row in self._run(statement, name, **values).rows]


def _entry(id: str, rank: object, data: object) -> Entry:
    # SQLite lets a column hold a value of any type. The caller sets aside what it can't read.
    return Entry(
        id,
        rank if isinstance(rank, int) else 0,
        data if isinstance(data, bytes) else str(data).encode(),
    )
