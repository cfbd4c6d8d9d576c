"""Turns a step into the arguments of ``step.lua``, and that script's reply into a `Reply`."""

import json
from collections.abc import Iterator, Sequence

from celery_dlock.backends._contract import Name
from celery_dlock.backends._redis import scripts
from celery_dlock.backends._step import Found, Notify, Push, Put, Reply, Row, Step, is_index

#: Longer data bypasses JSON, and is stored apart from its row.
SHORT = 512
_NOTHING = Found()
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(step: Step) -> tuple[list[Name], list[bytes]]:
    """The names in the order of their keys, and the arguments that follow the operation."""
    indexes: dict[Name, int] = {}
    index, args, batches = indexes.setdefault, [b""], []
    for guards, changes in step.batches:
        checks = [(type(x).__name__, index(x[0], len(indexes) + 1), *x[1:]) for x in guards]
        writes: list[Sequence[object]] = []
        for change in changes:
            if isinstance(change, Notify):
                writes.append(("Notify", 0, change.id))
                continue
            if isinstance(change, (Put, Push)) and len(change.data) > SHORT:
                args.append(change.data.encode())
                change = change._replace(data=len(args) + 1)  # type: ignore[arg-type]
            writes.append((type(change).__name__, index(change[0], len(indexes) + 1), *change[1:]))
        batches.append((checks, writes))
    reads = [(index(read[0], len(indexes) + 1), *read[1:]) for read in step.reads]
    args[0] = _dumps((batches, reads)).encode()
    return list(indexes), args


def decode(step: Step, reply: scripts.Reply) -> Reply:
    head, *parts = reply[0].split(b"\xff")
    now, *stamps = map(int, head.split())
    rest = iter(reply[1:])
    found: list[Found | None] = []
    for read, part in zip(step.reads, parts, strict=True):
        if not part or part == b"0\xfe":
            found.append(_NOTHING if part else None)
            continue
        load, *members = part.split(b"\xfe")
        if members == [b"+"]:
            members = next(rest)
        rows = [_row(member.decode(), rest) for member in members if member]
        found.append(Found(0 if is_index(read.name) else int(load), rows))
    return Reply(now, stamps, found)


def _row(member: str, long_data: Iterator[bytes]) -> Row:
    id, fields, *short = member[34:].split("\0", 2)
    weight, stamp, since, renewed, owner = fields.split(" ", 4)
    data = short[0] if short else next(long_data).decode(errors="replace")
    tier, at = _number(member[:17]), _number(member[17:34])
    return Row(id, owner, data, int(weight), tier, at, int(stamp), int(since), renewed == "1")


def _number(sortable: str) -> int:
    return int(sortable[1:]) - 2**53 if sortable[0] == "-" else int(sortable)
