"""Carries a step out in Python, for a store that can keep other steps away meanwhile.

This is also the exact meaning of each guard and change. A store that does the same in Lua or SQL is
tested against it.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from celery_dlock.backends._contract import Name
from celery_dlock.backends._step import (
    Change,
    Delete,
    EndsWithin,
    Extend,
    First,
    Found,
    Guard,
    Has,
    Lacks,
    Load,
    Notify,
    Push,
    Put,
    Read,
    Reply,
    Row,
    Spend,
    Step,
    is_index,
)


class Rows(Protocol):
    """The rows of one name, without those that have ended."""

    @property
    def load(self) -> int: ...

    def get(self, id: str) -> Row | None: ...

    def front(self, count: int, skip: int) -> Sequence[Row]: ...

    def put(self, row: Row) -> None: ...

    def delete(self, id: str) -> None: ...


RowsOf = Callable[[Name], Rows]


def carry_out(step: Step, rows_of: RowsOf, now: int, stamp: int) -> Reply:
    """The first batch has this stamp, and each further one the next."""
    stamps = []
    for its_stamp, (guards, changes) in enumerate(step.batches, stamp):
        applies = all(holds(guard, rows_of(guard.name), now) for guard in guards)
        for change in changes if applies else ():
            if not isinstance(change, Notify):
                change_rows(change, rows_of(change.name), now, its_stamp)
        stamps.append(its_stamp if applies else 0)
    found = [find(x, rows_of(x.name)) if is_wanted(x, stamps) else None for x in step.reads]
    return Reply(now, stamps, found)


def notified(step: Step, reply: Reply) -> list[str]:
    applied = (batch for batch, stamp in zip(step.batches, reply.stamps, strict=True) if stamp)
    return [each.id for batch in applied for each in batch.changes if isinstance(each, Notify)]


def is_wanted(read: Read, stamps: Sequence[int]) -> bool:
    return not read.when or bool(stamps[abs(read.when) - 1]) == (read.when > 0)


def holds(guard: Guard, rows: Rows, now: int) -> bool:
    match guard:
        case Has(_, id, owner):
            return _owned(rows, id, owner) is not None
        case Lacks(_, id):
            return rows.get(id) is None
        case Load(_, least, most):
            return least <= rows.load <= most
        case First(_, id, skip):
            return id == next((row.id for row in rows.front(1, skip)), "")
        case EndsWithin(_, id, micros):
            return (row := rows.get(id)) is None or row.at <= now + micros


def find(read: Read, rows: Rows) -> Found:
    load = 0 if is_index(read.name) else rows.load
    if read.id:
        return Found(load, [row] if (row := rows.get(read.id)) else [])
    return Found(load, rows.front(read.count, read.skip) if read.count else [])


def change_rows(change: Change, rows: Rows, now: int, stamp: int) -> None:
    match change:
        case Put(_, id, owner, data, at, base, weight, tier):
            at += {"now": now, "stamp": stamp, "zero": 0}[base]
            old = rows.get(id)
            lasting = old[6:] if old and old.owner == owner else (stamp, now, False)
            rows.put(Row(id, owner, data, weight, tier, at, *lasting))
        case Delete(_, id, owner):
            if _owned(rows, id, owner):
                rows.delete(id)
        case Extend(_, id, owner, micros, renews):
            if row := _owned(rows, id, owner):
                rows.put(row._replace(at=max(row.at, now + micros), renewed=row.renewed or renews))
        case Push(_, id, data, micros, lead):
            row = rows.get(id) or Row(id, "", "", 0, 0, 0, stamp, now)
            rows.put(row._replace(data=data, at=max(row.at, now + lead) + micros))
        case Spend(_, weight, micros, grain):
            end = (now // grain + 1) * grain
            row = rows.get(str(end)) or Row(str(end), "", "", 0, 0, 0, stamp, now)
            rows.put(row._replace(weight=row.weight + weight, at=max(row.at, end + micros)))


def _owned(rows: Rows, id: str, owner: str) -> Row | None:
    row = rows.get(id)
    return row if row and owner in ("", row.owner) else None
