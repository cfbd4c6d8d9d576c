"""A step as the arguments of the function in ``postgresql.sql``, and its result as a reply.

A name is its number among the step's names, from 1. A guard or a change is a JSON list of its
class's name and its fields.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import count

from celery_dlock.backends._contract import Name
from celery_dlock.backends._rows import is_wanted
from celery_dlock.backends._sql.layout import Layout, Place
from celery_dlock.backends._step import (
    Alone,
    Change,
    Found,
    Guard,
    Notify,
    Push,
    Put,
    Reply,
    Row,
    Step,
    is_index,
)

STATEMENT = "SELECT dlock_step_1($1, $2, $3, $4, $5, $6)"
ALONE = "SELECT dlock_alone_1($1, $2, $3, $4, $5, $6, $7, $8)"

_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Call:
    def __init__(self, layout: Layout, step: Step) -> None:
        self._reads = step.reads
        self._numbers = numbers = defaultdict[Name, int](count(1).__next__)
        batches = [[self._encode(x) for part in batch for x in part] for batch in step.batches]
        reads = [(numbers[read.name], *read[1:]) for read in step.reads]
        places = [layout.place(name) for name in numbers]
        locks = layout.locks(step, places)
        self.arguments = _arguments(layout, locks, places, _dump(batches), _dump(reads))

    def reply(self, result: bytes) -> Reply:
        now, stamps, loads, rows_read = json.loads(result)
        rows: dict[int, list[Row]] = {}
        for read, id, owner, data, *numbers in filter(None, rows_read or ()):
            rows.setdefault(read, []).append(Row(id, owner, _unescape(data), *numbers))
        found = [
            Found(0 if is_index(x.name) else loads[self._numbers[x.name] - 1], rows.get(n, []))
            if is_wanted(x, stamps)
            else None
            for n, x in enumerate(self._reads)
        ]
        return Reply(now, stamps or [], found)

    def _encode(self, each: Guard | Change) -> tuple[object, ...]:
        if isinstance(each, Notify):
            return "Notify", 0, each.id
        if isinstance(each, (Put, Push)) and ("\0" in each.data or "\1" in each.data):
            each = each._replace(data=escape(each.data))
        return type(each).__name__, self._numbers[each.name], *each[1:]


def arguments_of(layout: Layout, alone: Alone) -> list[bytes]:
    name, id, owner, others, data, micros = alone
    places = [layout.place(name), *map(layout.place, others)]
    return _arguments(layout, [places[0].lock], places, id, owner, escape(data), str(micros))


def _arguments(
    layout: Layout, locks: Iterable[object], places: list[Place], *rest: str
) -> list[bytes]:
    arguments = (
        "{" + ",".join(map(str, locks)) + "}",
        "{" + ",".join([place.digest for place in places]) + "}",
        layout.scope,
        _dump([place[1:4] for place in places]),
        *rest,
    )
    return [each.encode() for each in arguments]


def escape(data: str) -> str:
    """PostgreSQL's text can't hold a NUL."""
    return data.replace("\1", "\1\2").replace("\0", "\1\3")


def _unescape(stored: str) -> str:
    return stored.replace("\1\3", "\0").replace("\1\2", "\1")
