"""How a lease is kept in a record's rows.

A running lease is one row. A minimum hold is a second row with the same owner, which stays when the
first is released. Both weigh what the lease counts for.
"""

import re
from collections.abc import Sequence

from celery_dlock.backends._contract import Name, Tenure
from celery_dlock.backends._record import StoredLease
from celery_dlock.backends._step import Change, Delete, Put, Row, micros
from celery_dlock.backends._swap import digest

_HOLD = "+hold"
#: An owner that starts with a tag has that tag as its row's id. So two owners with the same tag,
#: such as two deliveries of one message, can't both have a lease.
_TAGGED = re.compile(r"([0-9a-f]{24})~")
_PLAIN = re.compile(r"[ -~]{1,200}")


def tagged(tag: str, owner: str) -> str:
    return f"{tag}~{owner}" if tag else owner


def tag_of(owner: str) -> str:
    return found[1] if (found := _TAGGED.match(owner)) else ""


def as_stored(owner: str) -> str:
    """An owner may be a user's task id, which is any text."""
    return owner if _PLAIN.fullmatch(owner) else digest(owner)


def id_of(owner: str) -> str:
    return tag_of(owner) or owner


def hold_id_of(owner: str) -> str:
    return id_of(owner) + _HOLD


def put(
    name: Name, owner: str, info: str, ttl: float, hold: float = 0.0, weight: int = 1
) -> list[Change]:
    lease = Put(name, id_of(owner), owner, info, micros(ttl), weight=weight)
    return [lease, lease._replace(id=hold_id_of(owner), at=micros(hold))] if hold else [lease]


def delete(name: Name, owner: str, *, keep_hold: bool = False) -> list[Change]:
    lease = Delete(name, id_of(owner), owner)
    return [lease] if keep_hold else [lease, lease._replace(id=hold_id_of(owner))]


def tenures(rows: Sequence[Row], now: int) -> list[Tenure]:
    """Oldest first."""
    by_owner: dict[str, Tenure] = {}
    for row in sorted(rows, key=lambda row: (row.stamp, row.id)):
        left, runs = (row.at - now) / 1e6, not row.id.endswith(_HOLD)
        if lease := by_owner.get(row.owner):
            by_owner[row.owner] = lease._replace(remaining=max(left, lease.remaining))
        elif row.owner:
            id, since = row.id.removesuffix(_HOLD), row.since / 1e6
            tag = "" if id == row.owner else id
            by_owner[row.owner] = Tenure(row.owner, row.data, tag, since, left, runs, row.renewed)
    return list(by_owner.values())


def rows_of(lease: StoredLease, now: int) -> list[Row]:
    """A lease of an old record. ``now`` is in milliseconds, as the lease's times are."""
    owner, fence, since = as_stored(lease["owner"]), int(lease["fence"]), int(lease["since"] * 1000)
    row = Row("", owner, lease["info"], 1, 0, 0, fence, since, bool(lease.get("renewed")))
    ends = {(id := lease["tag"] or owner): lease["expires"], id + _HOLD: lease["hold"]}
    return [row._replace(id=id, at=int(end * 1000)) for id, end in ends.items() if end > now]


def is_hold(row: Row) -> bool:
    return row.id.endswith(_HOLD)
