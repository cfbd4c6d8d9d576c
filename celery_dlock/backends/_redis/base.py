"""What the four Redis stores share: listing records, checking servers, and reporting errors."""

import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import redis

from celery_dlock.backends._contract import Backend, Name
from celery_dlock.backends._damage import Damage, logger
from celery_dlock.backends._redis.errors import FAILURES, why_unreadable, with_remedy
from celery_dlock.backends._redis.keys import Keys, decode_name
from celery_dlock.backends._redis.scripts import Part
from celery_dlock.backends._redis.server import Server
from celery_dlock.errors import BackendUnavailable

T = TypeVar("T")

#: How many keys one request may be about.
BATCH = 1000


class RedisBase(Backend):
    _layout = Keys
    #: How the names of the policies start that may evict the store's keys.
    _evicting: tuple[str, ...] = ("allkeys-",)

    def __init__(self, url: str, prefix: str, *, timeout: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        self._damage = Damage(url)
        self._keys = self._layout(prefix)

    @abstractmethod
    def _servers(self, *, replicas: bool) -> list[Server]: ...

    def risks(self, *, parking: bool) -> list[str]:
        risks = []
        for address, info in self._ask_each(
            self._servers(replicas=True), read_info, least=1
        ).items():
            policy = info.get("maxmemory_policy", "noeviction")
            if policy.startswith(self._evicting):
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

    def _json_names(self, *filters: str) -> list[Name]:
        """The names of the records that are JSON. ``filters`` are further arguments of SCAN."""
        servers = self._servers(replicas=False)
        scan = partial(self._scan_one, filters)
        found = self._ask_each(servers, scan, least=self._needed(len(servers)))
        return self._decode_names(list(set().union(*found.values())))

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

    def _scan_one(self, filters: Sequence[str], server: Server) -> set[bytes]:
        """The encoded names of the server's records."""
        names: set[bytes] = set()
        terms: list[Part] = ["MATCH", self._keys.json_pattern(), "COUNT", BATCH, *filters]
        cursor = b""
        while cursor != b"0":
            cursor, keys = server.command("SCAN", cursor or 0, *terms)
            names.update(filter(None, map(self._keys.name_in, keys)))
        return names


def read_info(server: Server) -> dict[str, str]:
    # Hosted servers refuse CONFIG, but most answer INFO.
    try:
        text = server.command("INFO").decode(errors="replace")
    except redis.ResponseError:
        logger.warning(
            "Redis at %s refuses INFO, so its settings were not checked. "
            "Make sure that maxmemory-policy does not evict locks, or allow INFO",
            server.address,
        )
        return {}
    return dict(re.findall(r"(\w+):(\S*)", text))
