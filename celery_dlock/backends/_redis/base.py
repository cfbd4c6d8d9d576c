"""What every arrangement of Redis servers shares: the keys, and the look at each server."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from celery_dlock.backends._contract import Backend, Name, Released, Tenure
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._redis.server import FAILURES, Link, Part

T = TypeVar("T")

#: By the bits that the script returns.
RELEASED = [Released(bool(bits & 1), bool(bits & 2), bool(bits & 4)) for bits in range(8)]
_BATCH = 1000


def encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def spell(name: Name) -> bytes:
    return f"{name.facet}:{name.key}".encode(errors="surrogatepass")


def parse(spelt: bytes) -> Name:
    facet, _, key = spelt.decode(errors="surrogatepass").partition(":")
    return Name(key, facet)


class RedisFamily(Backend):
    """Stores a name at ``PREFIX:lease:FACET:KEY``, and its waitlist under ``PREFIX:wait-*``."""

    def __init__(self, url: str, prefix: str, *, timeout: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        self._roots = self._roots_for(encode(prefix))
        self._keys = lru_cache(maxsize=64)(self._keys_of)  # A release follows its acquire.

    @abstractmethod
    def _servers(self, *, replicas: bool) -> list[Link]: ...

    @abstractmethod
    def _inspect(self, keys: Sequence[bytes]) -> list[list[Tenure]]: ...

    def inspect(self, name: Name) -> list[Tenure]:
        return self._inspect(self._keys(name)[:1])[0]

    def scan(self) -> Iterator[tuple[Name, list[Tenure]]]:
        servers = self._servers(replicas=False)
        found = self._survey(servers, self._lease_keys, least=self._needed(len(servers)))
        keys = list(set().union(*found.values()))
        start = len(self._roots[0] + b"lease:")
        for first in range(0, len(keys), _BATCH):
            batch = keys[first : first + _BATCH]
            for key, tenures in zip(batch, self._inspect(batch), strict=True):
                if tenures:
                    yield parse(key[start:]), tenures

    def risks(self, *, parking: bool) -> list[str]:
        risks = []
        for address, info in self._survey(self._servers(replicas=True), _info, least=1).items():
            policy = info.get("maxmemory_policy", "noeviction")
            if policy != "noeviction":
                risks.append(
                    f"Redis at {address} may evict a held lock (maxmemory-policy is {policy}). "
                    "Set it to noeviction."
                )
            if parking and info.get("aof_enabled") == "0":
                risks.append(
                    f"Redis at {address} can lose parked messages when it restarts. "
                    "Set appendonly yes."
                )
        return risks

    def _roots_for(self, prefix: bytes) -> list[bytes]:
        """What a key can start with. All are equally long."""
        return [prefix + b":"]

    def _root(self, name: Name) -> bytes:
        return self._roots[0]

    def _needed(self, primaries: int) -> int:
        """How many primaries must be asked, to hear of every lease."""
        return primaries

    def _keys_of(self, name: Name) -> tuple[bytes, ...]:
        """Its record, and its waitlist's order."""
        root, spelt = self._root(name), spell(name)
        return root + b"lease:" + spelt, root + b"wait-order:" + spelt

    def _renewal(self, leases: Sequence[tuple[Name, str, float]]) -> tuple[list[bytes], list[Part]]:
        keys: list[bytes] = []
        args: list[Part] = [b"renew"]
        for name, owner, ttl in leases:
            keys.append(self._keys(name)[0])
            args += (owner, milliseconds(ttl))
        return keys, args

    def _survey(self, servers: list[Link], look: Callable[[Link], T], least: int) -> dict[str, T]:
        found = {}
        spare = len(servers) - least
        for server in servers:
            try:
                found[server.address] = look(server)
            except FAILURES as error:
                if (spare := spare - 1) < 0:
                    raise self.unavailable(error) from None
        return found

    def _lease_keys(self, server: Link) -> set[bytes]:
        starts = tuple(root + b"lease:" for root in self._roots)
        untagged = starts[0].partition(b"{")[0]
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", untagged) + b"*"
        keys: set[bytes] = set()
        cursor: Any = None
        while cursor != b"0":
            cursor, found = server.command("SCAN", cursor or 0, "MATCH", pattern, "COUNT", _BATCH)
            keys.update(key for key in found if key.startswith(starts))
        return keys


def _info(server: Link) -> dict[str, str]:
    # Hosted servers refuse CONFIG, but answer INFO.
    return dict(re.findall(r"(\w+):(\S*)", server.command("INFO").decode()))
