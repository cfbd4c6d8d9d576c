"""The data of releases 0.1 and 0.2. ``old.lua`` has the other half."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from celery_dlock.backends._contract import Name
from celery_dlock.backends._record import Record
from celery_dlock.backends._redis.keys import encode_name
from celery_dlock.backends._redis.scripts import OLD, UPKEEP, Call, Part, Reply
from celery_dlock.backends._step import Row
from celery_dlock.backends._version1 import OldData, OldEntry, OldRecord

if TYPE_CHECKING:
    from celery_dlock.backends._redis.single import RedisBackend


def old_record(name: Name, text: bytes, now: int) -> OldRecord:
    # An empty text would count as a record without leases, which no release has stored here.
    return OldRecord(name, text.decode(errors="replace") or " ", now, version=text)


class RedisOldData(OldData):
    def __init__(self, backend: "RedisBackend") -> None:
        self._backend, self._keys = backend, backend._keys

    def records(self) -> Iterator[OldRecord]:
        for name in self._backend._json_names("TYPE", "string"):
            call = Call(OLD, [self._keys.json_record(name)], [b"read"])
            now, text = self._backend._run(name, call)
            if text:
                yield old_record(name, text, now)

    def swap(self, record: OldRecord, text: str, expires: int) -> bool:
        args = (b"swap", _as_stored(record), text, max(expires - record.now, 0) + 1)
        call = Call(OLD, [self._keys.json_record(record.name)], args, bool)
        return bool(self._backend._run(record.name, call))

    def convert(self, record: OldRecord, rows: Sequence[Row]) -> None:
        self._store(record, rows, replacing=_as_stored(record))

    def lists(self) -> list[Name]:
        def members(keys: Sequence[bytes]) -> list[list[bytes]]:
            about = f"the set {keys[0].decode(errors='replace')}"
            return self._backend._each(about, "SMEMBERS", keys)

        keys = [root + b"waitlists" for root in self._keys.json_roots]
        sets: list[list[bytes]] = self._backend._damage.read_batch(members, keys, [])
        return self._backend._decode_names([member for found in sets for member in found])

    def entries(self, name: Name, count: int, skip: int = 0) -> list[OldEntry]:
        found = self._on_list(name, b"entries", skip, skip + count - 1) if count else []
        try:
            return [OldEntry(id.decode(), rank, data) for id, rank, data in found]
        except UnicodeDecodeError:
            raise self._backend._damage.error(name, "its waitlist has a damaged id") from None

    def remove(self, name: Name, ids: Sequence[str]) -> None:
        self._on_list(name, b"remove", encode_name(name), *ids)

    def _store(self, record: OldRecord, rows: Sequence[Row], replacing: bytes) -> None:
        keys = [self._keys.of(record.name), *self._backend._shared_keys]
        fence = Record.load(record.text, record.now).fence
        args = (b"convert", replacing, fence, json.dumps(rows))
        self._backend._run(record.name, Call(UPKEEP, keys, args))

    def _on_list(self, name: Name, *args: Part) -> Reply:
        root, encoded = self._keys.json_root(name), encode_name(name)
        keys = [b"%bwait-%b:%b" % (root, x, encoded) for x in (b"order", b"due", b"ids", b"data")]
        keys += [root + b"waitlists", root + b"wait-schedule"]
        return self._backend._run(name, Call(OLD, keys, args))


def _as_stored(record: OldRecord) -> bytes:
    assert isinstance(record.version, bytes)
    return record.version
