"""Waitlists on Redis. ``waitlist.lua`` has the other half."""

import math
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import TYPE_CHECKING

from celery_dlock.backends._contract import Name
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._redis.base import BATCH
from celery_dlock.backends._redis.channel import Channel
from celery_dlock.backends._redis.keys import SCHEDULE, encode_name
from celery_dlock.backends._redis.scripts import WAITLIST, Call, Part, Reply
from celery_dlock.backends._swap import digest
from celery_dlock.backends._waitlist import SCANNED, SPOT_CHECKS, Entry, Waitlist
from celery_dlock.backends._wake_ups import Sleep, WakeUps

if TYPE_CHECKING:
    from celery_dlock.backends._redis.single import RedisBackend


class RedisWaitlist(Waitlist):
    wake_ups = True

    def __init__(self, backend: "RedisBackend") -> None:
        self._backend = backend
        self._keys = backend._keys
        self._damage = backend._damage
        #: The score in the schedule of each list that the last `neglected` returned.
        self._seen: dict[Name, int] = {}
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

    def neglected(self, most: int) -> list[Name]:
        roots = random.sample(self._keys.roots, len(self._keys.roots))
        seen: dict[Name, int] = {}
        for index, root in enumerate(roots):
            # In a cluster, each bucket gets an equal share of what is left.
            if share := math.ceil((most - len(seen)) / (len(roots) - index)):
                with self._damage.skipping():
                    seen |= self._neglected_in(root, share, SPOT_CHECKS if index == 0 else 0)
        self._seen = seen
        names = list(seen)
        lengths = self.lengths(names)
        for name, length in zip(names, lengths, strict=True):
            if not length:  # An earlier release has emptied it. This takes it off the schedule.
                with self._damage.skipping():
                    self.postpone(name, 0)
        return list(compress(names, lengths))

    def postpone(self, name: Name, seconds: float) -> None:
        self._run(name, b"postpone", self._seen.get(name, -1), milliseconds(seconds))

    def notify(self, name: Name, id: str) -> None:
        self._channel.publish(digest(*name, id))

    def listen(self, name: Name, id: str) -> AbstractContextManager[Sleep]:
        return self._wake_ups.listen(digest(*name, id))

    def _neglected_in(self, root: bytes, most: int, spot_checks: int) -> dict[Name, int]:
        keys, stem = (root + b"waitlists", root + SCHEDULE), root + b"wait-order:"
        args = (b"neglected", stem, most, SCANNED // len(self._keys.roots), spot_checks)
        about = f"the key {keys[1].decode(errors='replace')}"
        score, found = self._backend._run(about, Call(WAITLIST, keys, args))
        names = self._backend._decode_names([key.removeprefix(stem) for key in found])
        return dict.fromkeys(names, score)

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
