"""What the four Redis stores share: listing records, checking servers, and reporting errors."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

import redis

from celery_dlock.backends._contract import Backend, Name, Tenure
from celery_dlock.backends._damage import Damage, logger
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._redis.errors import FAILURES, why_unreadable, with_remedy
from celery_dlock.backends._redis.keys import Keys, decode_name
from celery_dlock.backends._redis.scripts import Call, Part, Renewal, Script
from celery_dlock.backends._redis.server import Server
from celery_dlock.errors import BackendUnavailable

T = TypeVar("T")
#: A name, an owner and a TTL.
Renewable = tuple[Name, str, float]

#: How many keys one request may be about.
BATCH = 1000


class RedisBase(Backend):
    _layout = Keys

    def __init__(self, url: str, prefix: str, *, timeout: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        self._damage = Damage(url)
        self._keys = self._layout(prefix)
        # A release needs the same keys as the acquire before it.
        self._record_and_order = lru_cache(maxsize=64)(self._keys.record_and_order)

    @abstractmethod
    def _servers(self, *, replicas: bool) -> list[Server]: ...

    @abstractmethod
    def _inspect(self, names: Sequence[Name]) -> list[list[Tenure]]:
        """The leases of each name. An error names the first of them."""

    def inspect(self, name: Name) -> list[Tenure]:
        return self._inspect([name])[0]

    def scan(self) -> Iterator[tuple[Name, list[Tenure]]]:
        servers = self._servers(replicas=False)
        found = self._ask_each(servers, self._scan_one, least=self._needed(len(servers)))
        names = self._decode_names(list(set().union(*found.values())))
        for first in range(0, len(names), BATCH):
            batch = names[first : first + BATCH]
            leases: list[list[Tenure]] = self._damage.read_batch(self._inspect, batch, [])
            yield from (pair for pair in zip(batch, leases, strict=True) if pair[1])

    def risks(self, *, parking: bool) -> list[str]:
        risks = []
        for address, info in self._ask_each(self._servers(replicas=True), _info, least=1).items():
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

    def _needed(self, primaries: int) -> int:
        """How many primaries must answer for a scan to find every lease."""
        return primaries

    def _failure(self, error: Exception, about: Name | str | None = None) -> BackendUnavailable:
        """The exception to raise for an error of redis-py's."""
        if about and (reason := why_unreadable(error)):
            return self._damage.error(about, reason)
        return self.unavailable(with_remedy(error, self.prefix))

    def _decode_names(self, encoded: Sequence[bytes]) -> list[Name]:
        """The names, without those that are damaged."""
        names = []
        for each in encoded:
            try:
                names.append(decode_name(each))
            except ValueError:
                self._damage.log(self._damage.error(repr(each), "its name is damaged"))
        return names

    def _renewal(self, script: Script, leases: Sequence[Renewable]) -> Call:
        args: list[Part] = [b"renew"]
        for _, owner, ttl in leases:
            args += (owner, milliseconds(ttl))
        return Call(script, [self._keys.record(name) for name, _, _ in leases], args)

    def _renewed_fence(self, name: Name, renewal: Renewal) -> bytes | None:
        """Empty if the lease was not running. ``None`` if its record can't be read."""
        if isinstance(renewal, list):
            self._damage.log(self._damage.error(name, renewal[0].decode()))
            return None
        return renewal

    def _ask_each(
        self, servers: list[Server], ask: Callable[[Server], T], least: int
    ) -> dict[str, T]:
        """The answers by address. Raises if fewer than ``least`` servers give one."""
        answers = {}
        spare = len(servers) - least
        for server in servers:
            try:
                answers[server.address] = ask(server)
            except FAILURES as error:
                if (spare := spare - 1) < 0:
                    raise self._failure(error) from None
        return answers

    def _scan_one(self, server: Server) -> set[bytes]:
        """The encoded names of the server's records."""
        names: set[bytes] = set()
        cursor, pattern = b"", self._keys.pattern()
        while cursor != b"0":
            cursor, keys = server.command("SCAN", cursor or 0, "MATCH", pattern, "COUNT", BATCH)
            names.update(filter(None, map(self._keys.name_in, keys)))
        return names


def _info(server: Server) -> dict[str, str]:
    # Hosted servers refuse CONFIG, but most answer INFO.
    try:
        text = server.command("INFO").decode(errors="replace")
    except redis.ResponseError:
        logger.warning(
            "Redis at %s refuses INFO, so its settings were not checked. "
            "Make sure that maxmemory-policy is noeviction, or allow INFO",
            server.address,
        )
        return {}
    return dict(re.findall(r"(\w+):(\S*)", text))
