"""Redis and Valkey: a lease operation is one run of ``leases.lua``."""

import json
from collections.abc import Sequence
from typing import Any

from celery_dlock.backends._contract import Answer, Claim, Name, Released, Tenure
from celery_dlock.backends._record import milliseconds, tenure
from celery_dlock.backends._redis.base import RELEASED, RedisFamily, parse, spell
from celery_dlock.backends._redis.options import Options, one_server, pop_replicas
from celery_dlock.backends._redis.server import FAILURES, Link, Part, Route
from celery_dlock.backends._waitlist import Entry, Waitlist

_WAITLIST_PARTS = (b"order", b"due", b"ids", b"data")


class RedisBackend(RedisFamily):
    """One primary has all that is kept about a key. Subclasses find that primary."""

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: Any) -> None:
        super().__init__(url, prefix, timeout=timeout)
        self._route = self._open(url, options)
        self.waitlist = _RedisWaitlist(self)

    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        owner, ttl, info, limit, hold, tag, replacing, fair = claim
        keys = self._keys(name)
        if also:
            keys += self._keys_of(Name(name.key, also))[:1]
        args: tuple[Part, ...] = (b"acquire", owner, milliseconds(ttl), info, tag)
        if limit > 1 or hold or replacing or fair:  # The usual call is spared these words.
            args += (limit, milliseconds(hold), replacing, +fair)
        reply = self._script(keys, args)
        if isinstance(reply, int):
            return Answer(reply)
        told = json.loads(reply)
        return Answer(
            fence=int(told["fence"]) if "fence" in told else None,
            holders=[tenure(lease, told["now"]) for lease in told.get("holders", ())],
            repeated="repeated" in told,
            also=[tenure(lease, told["now"]) for lease in told["also"]],
        )

    def renew(
        self, leases: Sequence[tuple[Name, str, float]], hurry: float
    ) -> Sequence[bool | None]:
        fences = self._script(*self._renewal(leases), min(hurry, self.timeout))
        return [bool(fence) for fence in fences]

    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        args = (b"release", owner, b"%d%d" % (keep_hold, unless_contested))
        bits: int = self._script(self._keys(name), args)
        return RELEASED[bits]

    def _open(self, url: str, given: Options) -> Route:
        options = one_server(url, self.timeout, given)
        replicas = pop_replicas(options)
        return Link(options, replicas)

    def _servers(self, *, replicas: bool) -> list[Link]:
        try:
            return self._route.servers(replicas=replicas)
        except FAILURES as error:
            raise self.unavailable(error) from None

    def _inspect(self, keys: Sequence[bytes]) -> list[list[Tenure]]:
        told = json.loads(self._script(keys, (b"inspect",)))
        return [[tenure(lease, told["now"]) for lease in leases] for leases in told["records"]]

    def _script(
        self, keys: Sequence[bytes], args: Sequence[Part], hurry: float | None = None
    ) -> Any:
        try:
            return self._route.script(keys, args, hurry)
        except FAILURES as error:
            raise self.unavailable(error) from None

    def _each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Any]:
        try:
            return self._route.each(command, keys, *args)
        except FAILURES as error:
            raise self.unavailable(error) from None


class _RedisWaitlist(Waitlist):
    def __init__(self, backend: RedisBackend) -> None:
        self._backend = backend
        self._lists = [root + b"waitlists" for root in backend._roots]

    def park(
        self, name: Name, id: str, data: bytes, *, due: float, room: int, rank: int | None = None
    ) -> bool:
        place = "" if rank is None else rank
        return bool(self._run(name, b"park", spell(name), id, data, milliseconds(due), room, place))

    def first(self, name: Name, count: int, skip: int = 0) -> list[Entry]:
        return self._entries(name, b"first", skip, skip + count - 1)

    def find(self, name: Name, id_prefix: str) -> list[Entry]:
        return self._entries(name, b"find", id_prefix)

    def due(self, name: Name, count: int) -> list[Entry]:
        return self._entries(name, b"due", count)

    def remove(self, name: Name, id: str) -> None:
        self._run(name, b"remove", spell(name), id)

    def length(self, name: Name) -> int:
        return self.lengths([name])[0]

    def lengths(self, names: Sequence[Name]) -> list[int]:
        keys = [self._backend._keys(name)[1] for name in names]
        batches = (keys[first : first + 1000] for first in range(0, len(keys), 1000))
        return [length for batch in batches for length in self._backend._each("ZCARD", batch)]

    def names(self, most: int | None = None) -> list[Name]:
        if most is None:
            sets = self._backend._each("SMEMBERS", self._lists)
        else:
            sets = self._backend._each("SRANDMEMBER", self._lists, most)
        return [parse(spelt) for members in sets for spelt in members][:most]

    def _entries(self, name: Name, *args: Part) -> list[Entry]:
        return [Entry(id.decode(), rank, data) for id, rank, data in self._run(name, *args)]

    def _run(self, name: Name, *args: Part) -> Any:
        root, spelt = self._backend._root(name), spell(name)
        keys = [b"%bwait-%b:%b" % (root, part, spelt) for part in _WAITLIST_PARTS]
        return self._backend._script([*keys, root + b"waitlists"], args)
