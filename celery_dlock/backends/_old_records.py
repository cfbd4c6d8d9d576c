"""Opens the records of releases 0.1 and 0.2, each when it is first met.

Most are converted at once. A key's own record stays as it is until its leases have ended, since an
old worker may still be renewing one. Until then the key counts as full.
"""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from celery_dlock.backends import _leases as leases
from celery_dlock.backends._contract import LOCK, UNLIMITED, Answer, Claim, Name, Released
from celery_dlock.backends._record import Record
from celery_dlock.backends._rows import is_wanted
from celery_dlock.backends._step import (
    Batch,
    Delete,
    Found,
    Has,
    Lacks,
    Notify,
    Put,
    Read,
    Reply,
    Row,
    Step,
    family_of,
    micros,
)
from celery_dlock.backends._swap import attempts
from celery_dlock.backends._version1 import OldData, OldRecord

if TYPE_CHECKING:
    from celery_dlock.backends._stepping import StepBackend

T = TypeVar("T")
#: The families whose leases a running task renews or changes.
_IN_USE = (LOCK, "workflow", "call", "holdings")
_RATE = "rate.next"
#: Has a row if a search of the whole store has lately found no old record.
_SEARCHED = Name("celery_dlock", "searched")
_SEARCH_INTERVAL = 3600.0


class StillOld(Exception):
    pass


class OldRecords:
    def __init__(self, backend: "StepBackend") -> None:
        self._backend = backend

    @property
    def _data(self) -> OldData:
        assert self._backend.old
        return self._backend.old

    def apply(self, step: Step, met: OldRecord, unless_old: Name | None = None) -> Reply:
        """Carry out a step that has met an old record."""
        kept: dict[Name, list[Row]] = {}
        seen = {met.name}
        tries = attempts(self._backend, met.name)
        while True:
            if rows := self._convert_unless_in_use(met):
                if met.name == unless_old:
                    raise StillOld
                kept[met.name] = rows
            try:
                return self._beside(step, kept)
            except OldRecord as record:
                if (met := record).name in seen:
                    next(tries)
                seen.add(met.name)

    def acquire(self, name: Name, claim: Claim) -> Answer | None:
        """``None`` if the record is no longer old."""
        return self._change(name, lambda record: record.acquire(claim, floor=0))

    def release(self, name: Name, owner: str, keep_hold: bool) -> Released | None:
        return self._change(
            name, lambda record: record.release(owner, keep_hold=keep_hold, unless_contested=False)
        )

    def renew(self, name: Name, owner: str, ttl: float) -> bool:
        return bool(self._change(name, lambda record: record.renew(owner, ttl)))

    def names(self, families: Collection[str] | None) -> set[Name]:
        """Convert every old record that may be, and return the names of the rest."""
        backend, kept, met = self._backend, set(), False
        if not backend.old or backend.apply(Step([Batch([Has(_SEARCHED, "none")])])).stamps[0]:
            return set()
        for record in self._data.records():
            met = True
            with backend._damage.skipping():
                kept |= {record.name} if self._convert_unless_in_use(record) else set()
        if not met and any(backend.names([LOCK, "@waiters"])):  # An unused store stays empty.
            note = Put(_SEARCHED, "none", "", "", micros(_SEARCH_INTERVAL))
            backend.apply(Step([Batch((), [note])]))
        return {name for name in kept if families is None or family_of(name) in families}

    def _convert_unless_in_use(self, old: OldRecord) -> list[Row]:
        """Returns its leases if it stays."""
        record = self._load(old)
        rows = [row for lease in record.leases for row in leases.rows_of(lease, record.now)]
        if rows and family_of(old.name) in _IN_USE:
            return sorted(rows, key=lambda row: row.at)
        if old.name.facet == _RATE:
            rows = [start for row in rows if (start := _as_start(row)).at > record.now * 1000][-1:]
        self._data.convert(old, rows)
        return []

    def _beside(self, step: Step, kept: dict[Name, list[Row]]) -> Reply:
        """Leave those names out. A batch that depends on one of them is not applied."""
        batches = [_without(batch, kept) for batch in step.batches]
        reply = self._backend._apply(Step(batches, [x for x in step.reads if x.name not in kept]))
        others = iter(reply.found)
        return reply._replace(
            found=[
                _found(read, kept[read.name], reply) if read.name in kept else next(others)
                for read in step.reads
            ]
        )

    def _change(self, name: Name, change: Callable[[Record], T]) -> T | None:
        for _ in attempts(self._backend, name):
            try:
                self._backend._apply(Step(reads=[Read(name)]))
                break
            except OldRecord as old:
                if not (record := self._load(old)).leases:
                    break
                answer = change(record)
                end = max(record.end, record.now + 1)
                if not record.changed or self._data.swap(old, record.dump(), end):
                    return answer
        return None

    def _load(self, old: OldRecord) -> Record:
        try:
            return Record.load(old.text, old.now, self._backend._lag)
        except ValueError as error:
            raise self._backend._damage.error(old.name, error) from None


def _as_start(lease: Row) -> Row:
    """A rate's next start was in the info of a lease. Now it is the end of the row ``start``."""
    at = lease.at  # If the info is damaged, nothing starts until the lease would have ended.
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        info = json.loads(lease.data)
        due = micros(float(info["at"])) if "at" in info else lease.since + micros(info["after"])
        at = min(at, due)
    return lease._replace(id="start", owner="", data="", weight=0, at=at)


def _without(batch: Batch, names: Collection[Name]) -> Batch:
    changes = [x for x in batch.changes if isinstance(x, Notify) or x.name not in names]
    needs_them = any(guard.name in names for guard in batch.guards) or any(
        not isinstance(change, Delete) for change in batch.changes if change not in changes
    )
    if needs_them:
        return Batch([Has(_SEARCHED, "never"), Lacks(_SEARCHED, "never")])
    return Batch(batch.guards, changes)


def _found(read: Read, rows: list[Row], reply: Reply) -> Found | None:
    if not is_wanted(read, reply.stamps):
        return None
    wanted = (
        [row for row in rows if row.id == read.id] if read.id else rows[read.skip :][: read.count]
    )
    return Found(UNLIMITED, wanted)
