"""Waitlists on Redis. ``waitlist.lua`` has the other half."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from celery_dlock.backends._contract import Name
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._redis.base import BATCH
from celery_dlock.backends._redis.channel import Channel
from celery_dlock.backends._redis.keys import encode_name
from celery_dlock.backends._redis.scripts import WAITLIST, Call, Part, Reply
from celery_dlock.backends._swap import digest
from celery_dlock.backends._waitlist import Entry, Waitlist
from celery_dlock.backends._wake_ups import Sleep, WakeUps

if TYPE_CHECKING:
    from celery_dlock.backends._redis.single import RedisBackend


class RedisWaitlist(Waitlist):
    wake_ups = True

    def __init__(self, backend: "RedisBackend") -> None:
        self._backend = backend
        self._keys = backend._keys
        self._damage = backend._damage
        self._channel = Channel(backend, backend._route, self._keys.channel)
        self._wake_ups = WakeUps(self._channel.subscribe)

    def park(
        self, name: Name, id: str, data: bytes, *, due: float, room: int, rank: int | None = None
    ) -> bool:
        args = (encode_name(name), id, data, milliseconds(due), room, "" if rank is None else rank)
        return bool(self._run(name, b"park", *args))

    def first(self, name: Name, count: int, skip: int = 0) -> list[Entry]:
        return self._entries(name, b"first", skip, skip + count - 1)

    def find(self, name: Name, id_prefix: str) -> list[Entry]:
        return self._entries(name, b"find", id_prefix)

    def due(self, name: Name, count: int) -> list[Entry]:
        return self._entries(name, b"due", count)

    def remove(self, name: Name, id: str) -> None:
        self._run(name, b"remove", encode_name(name), id)

    def length(self, name: Name) -> int:
        return self._count([name])[0]

    def lengths(self, names: Sequence[Name]) -> list[int]:
        batches = (names[first : first + BATCH] for first in range(0, len(names), BATCH))
        return [n for batch in batches for n in self._damage.read_batch(self._count, batch, 0)]

    def names(self, most: int | None = None) -> list[Name]:
        def members(keys: Sequence[bytes]) -> list[list[bytes]]:
            about = f"the set {keys[0].decode(errors='replace')}"
            if most is None:
                return self._backend._each(about, "SMEMBERS", keys)
            return self._backend._each(about, "SRANDMEMBER", keys, most)

        sets: list[list[bytes]] = self._damage.read_batch(members, self._keys.waitlist_sets(), [])
        encoded = [member for found in sets for member in found]
        names = self._backend._decode_names(encoded)
        if most and len(names) < len(encoded):  # A damaged name must not hide the others.
            names = self.names()
        return names[:most]

    def notify(self, name: Name, id: str) -> None:
        self._channel.publish(digest(*name, id))

    def listen(self, name: Name, id: str) -> AbstractContextManager[Sleep]:
        return self._wake_ups.listen(digest(*name, id))

    def _count(self, names: Sequence[Name]) -> list[int]:
        keys = [self._keys.record_and_order(name)[1] for name in names]
        return self._backend._each(names[0], "ZCARD", keys)

    def _entries(self, name: Name, *args: Part) -> list[Entry]:
        try:
            return [Entry(id.decode(), rank, data) for id, rank, data in self._run(name, *args)]
        except UnicodeDecodeError:
            raise self._damage.error(name, "its waitlist has a damaged id") from None

    def _run(self, name: Name, *args: Part) -> Reply:
        return self._backend._run(name, Call(WAITLIST, self._keys.waitlist(name), args))
