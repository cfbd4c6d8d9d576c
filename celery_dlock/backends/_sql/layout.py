"""Where a name is kept. A digest finds it, so no collation can merge two keys.

Its rows are in ``dlock_rows``. While it has any, it has a *head* in ``dlock_leases``, where
releases 0.1 and 0.2 kept the whole record. They can't read a head, and so they wait. The columns of
a head are:

* ``record``: JSON with the name's load, and the last stamp with which it was written.
  PostgreSQL adds where its rows begin.
* ``expires``: the name's *shelf*, a number so high that no old worker purges the head. The heads of
  one family have neighbouring shelves, so the table's only index lists them.

An index has no head. Times are Unix microseconds.
"""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import sha256
from json.encoder import encode_basestring_ascii as _quote
from typing import NamedTuple

from celery_dlock.backends._contract import Name
from celery_dlock.backends._record import load_json
from celery_dlock.backends._step import Delete, Put, Step, family_of, is_index, is_list
from celery_dlock.backends._swap import digest

#: A row of ``dlock_leases`` whose ``expires`` is below this is an old record.
FIRST_SHELF = 2**62
#: A shelf has these many bits for the prefix, the family and the name.
_PREFIX_BITS, _FAMILY_BITS, _NAME_BITS = 22, 16, 24

HEAD_COLUMNS = "dlock_leases (digest, scope, name, record, version, expires)"
#: ``place`` is the digest and the id. ``scope`` is NULL in a list, whose rows are never purged.
ROW_COLUMNS = (
    "dlock_rows (place, digest, scope, id, owner, weight, tier, at, stamp, since, renewed, data)"
)


class Place(NamedTuple):
    digest: str
    #: The name as JSON.
    text: str
    #: 0 for an index.
    shelf: int
    #: For the column ``scope`` of its rows.
    scope: int | None
    #: The number of its key's lock. An index has none.
    lock: int | None


class Layout:
    def __init__(self, prefix: str) -> None:
        self._prefix = _quote(prefix)
        #: For the column ``scope`` of a head.
        self.scope = digest(prefix)
        self.row_scope = _bits(self.scope, 63)
        # A release needs the same places as the acquire before it.
        self.place = lru_cache(maxsize=1024)(self._place)
        self.shelves = lru_cache(maxsize=256)(self._shelves)

    def locks(self, step: Step, places: Iterable[Place]) -> list[int]:
        """What a step locks: its keys, and the rows of indexes that it may change.

        All steps lock in the same order, so no two of them deadlock.
        """
        locks = {place.lock for place in places}
        if None in locks:
            for batch in step.batches:
                for each in batch.changes:
                    if isinstance(each, (Put, Delete)) and is_index(each.name):
                        locks.add(self._lock(f"{each.name.facet} {each.id}"))
        return sorted(lock for lock in locks if lock is not None)

    def _place(self, name: Name) -> Place:
        key, facet = _quote(name.key), _quote(name.facet)
        # The same as `digest`, without the cost of setting up a JSON encoder.
        its_digest = sha256(f"[{self._prefix}, {key}, {facet}]".encode()).hexdigest()
        text = f"[{key}, {facet}]"
        if is_index(name):
            return Place(its_digest, text, 0, None, None)
        shelf = self.shelves(family_of(name)).start + _bits(its_digest, _NAME_BITS)
        scope = None if is_list(name) else self.row_scope
        return Place(its_digest, text, shelf, scope, self._lock(key))

    def _lock(self, text: str) -> int:
        return int.from_bytes(sha256(f"{self._prefix}{text}".encode()).digest()[:8], "big") >> 1

    def _shelves(self, family: str | None) -> range:
        """Those of one family, or of the whole prefix. Others may share them by chance."""
        start = FIRST_SHELF + (_bits(self.scope, _PREFIX_BITS) << _FAMILY_BITS + _NAME_BITS)
        if family is None:
            return range(start, start + (1 << _FAMILY_BITS + _NAME_BITS))
        start += _bits(digest(family), _FAMILY_BITS) << _NAME_BITS
        return range(start, start + (1 << _NAME_BITS))


def dump_head(load: int, stamp: int) -> str:
    return json.dumps({"v": 2, "load": load, "stamp": stamp})


def load_head(text: str) -> Sequence[int]:
    """The load and the stamp. Raises `ValueError` if the head is damaged or of a later release."""
    match load_json(text):
        case {"v": 2, "load": int(load), "stamp": int(stamp)}:
            return load, stamp
        case {"v": int(version)} if version > 2:
            raise ValueError("its format is not known; upgrade celery-dlock")
    raise ValueError("it is not a lease record")


def _bits(hex_digits: str, count: int) -> int:
    return int(hex_digits[:16], 16) >> 64 - count
