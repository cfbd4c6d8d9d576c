"""Turns a step into the arguments of ``step.lua``, and that script's reply into a `Reply`."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from celery_dlock.backends._contract import Name
from celery_dlock.backends._redis import scripts
from celery_dlock.backends._step import Found, Notify, Push, Put, Reply, Row, Step, is_index

#: Longer data bypasses JSON, and is stored apart from its row.
SHORT = 512
_DATA_AT: dict[type, int] = {kind: kind._fields.index("data") for kind in (Put, Push)}
_HEAD, _MANY = b"#+"
_NOTHING = Found()
#: Makes a named tuple in half the time.
_new = tuple.__new__
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(step: Step) -> tuple[list[Name], list[bytes]]:
    """The names in the order of their keys, and the arguments that follow the operation."""
    indexes: dict[Name, int] = {}
    lists: list[list[object]] = []
    index, args, with_long_data = indexes.setdefault, [b""], []
    for batch in step.batches:
        for some in batch:
            lists.append(encoded := [])
            for each in some:
                kind = type(each)
                fields: list[Any] = [*each, kind.__name__]
                if kind is Notify:
                    fields.insert(0, 0)
                else:
                    fields[0] = index(fields[0], len(indexes) + 1)
                    if (at := _DATA_AT.get(kind)) and len(fields[at]) > SHORT:
                        args.append(fields[at].encode())
                        fields[at] = len(args) + 1
                        with_long_data.append(fields[0])
                encoded.append(fields)
    reads = [
        (index(name, len(indexes) + 1), id, count, skip, when)
        for name, id, count, skip, when in step.reads
    ]
    args[0] = _dumps((lists, reads, with_long_data)).encode()
    return list(indexes), args


def decode(step: Step, reply: scripts.Reply) -> Reply:
    times, *parts = reply[0].split(b"\xff")
    now, *stamps = map(int, times.split())
    rest = iter(reply[1:])
    found: list[Found | None] = []
    rows: list[Row] = []
    for part in parts:
        if part == b"#" or not part:
            found.append(_NOTHING if part else None)
        elif part[0] == _HEAD:
            rows = [_row(member, rest) for member in next(rest)] if part[-1] == _MANY else []
            load = 0 if is_index(step.reads[len(found)].name) else int(part[1:].split()[0])
            found.append(_new(Found, (load, rows)))
        else:
            rows.append(_row(part, rest))
    if len(found) != len(step.reads):
        raise ValueError("a row has a byte that separates rows")
    return Reply(now, stamps, found)


def _row(member: bytes, long_data: Iterator[bytes]) -> Row:
    row, is_whole = _parsed(member)
    return (
        row
        if is_whole
        else _new(Row, (*row[:2], next(long_data).decode(errors="replace"), *row[3:]))
    )


@lru_cache(maxsize=128)  # Step after step reads the same holders, and the same front of a line.
def _parsed(member: bytes) -> tuple[Row, bool]:
    """The row, and whether it has its data."""
    start, fields, *short = member.decode().split("\0", 2)
    weight, stamp, since, renewed, owner = fields.split(" ", 4)
    tier, at = int(start[:17]), int(start[17:34])
    if start[0] == "-":
        tier = -tier - 2**53
    if start[17] == "-":
        at = -at - 2**53
    data, history = short[0] if short else "", (int(stamp), int(since), renewed == "1")
    return _new(Row, (start[34:], owner, data, int(weight), tier, at, *history)), bool(short)
