"""Redis behind Sentinel, which says which server is the primary.

redis-py's `Sentinel` is not used. It asks only when it connects, so it goes on writing to a
replaced primary, and it believes a Sentinel that is cut off from the others. Either can give a key
twice. With it a lock's cycle also takes 22 to 37% longer (redis-py 4.5 to 8.2).
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import redis

from celery_dlock._base.values import count
from celery_dlock.backends._redis.discovery import Discovery
from celery_dlock.backends._redis.errors import FAILURES
from celery_dlock.backends._redis.options import (
    Options,
    completed,
    connector,
    each_server,
    pop_replicas,
)
from celery_dlock.backends._redis.scripts import Call, Part, Reply
from celery_dlock.backends._redis.server import Route, Server
from celery_dlock.backends._redis.single import RedisBackend
from celery_dlock.errors import ConfigurationError

T = TypeVar("T")

#: Seconds before the Sentinels are asked again. A replaced primary may still accept writes.
_TRUST = 1.0


class SentinelBackend(RedisBackend):
    def _open(self, url: str, given: Options) -> Route:
        return _SentinelRoute(each_server(url, self.timeout, given, port=26379), self.timeout)


class _SentinelRoute:
    def __init__(self, servers: list[Options], timeout: float) -> None:
        # As in Celery, only the addresses are the Sentinels'. The rest is meant for the primary.
        options = dict(servers[0])
        self._name = options.pop("master_name", None)
        if not self._name or not isinstance(self._name, str):
            raise ConfigurationError(
                "sentinel:// needs the name that the Sentinels know the primary by. "
                "Set dlock_backend_options = {'master_name': 'mymaster'}"
            )
        others = options.pop("min_other_sentinels", 0)
        self._least_peers = count("min_other_sentinels", others, least=0, most=100)
        own = options.pop("sentinel_kwargs", None) or {}
        if not isinstance(own, Mapping):
            raise ConfigurationError("sentinel_kwargs must be a dict, such as {'password': '...'}")
        own = completed(own, timeout)
        self._sentinels = Discovery(
            [own | {"host": server["host"], "port": server["port"]} for server in servers], timeout
        )
        replicas = pop_replicas(options)
        connector(options)  # Refuses a wrong option now.
        self._server_at: Callable[[bytes, bytes], Server] = cache(
            lambda host, port: Server(
                options | {"host": host.decode(), "port": int(port)}, replicas
            )
        )
        #: The primary, and when to ask again.
        self._known: tuple[Server, float] | None = None

    def run(self, call: Call, hurry: float | None = None) -> Reply:
        return self._on_primary(lambda primary: primary.run(call, hurry))

    def each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Reply]:
        return self._on_primary(lambda primary: primary.each(command, keys, *args))

    def servers(self, *, replicas: bool) -> list[Server]:
        listed = self._sentinels.ask(self._replicas) if replicas else []
        return [self.primary(), *(self._server_at(x[b"ip"], x[b"port"]) for x in listed)]

    def _on_primary(self, call: Callable[[Server], T]) -> T:
        try:
            return call(self.primary())
        except FAILURES:
            self._known = None
            raise

    def primary(self, key: bytes = b"") -> Server:
        known = self._known
        if known is None or time.monotonic() > known[1]:
            known = self._known = self._sentinels.ask(self._locate)
        return known[0]

    def _locate(self, sentinel: Server) -> tuple[Server, float]:
        asked = time.monotonic()
        address = sentinel.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        if not address:
            raise redis.ResponseError(f"it knows no master_name {self._name!r}")
        peers = self._listed(sentinel, "SENTINELS")
        if len(peers) < self._least_peers:
            raise redis.ResponseError(f"it knows {len(peers)} peers, under min_other_sentinels")
        # A Sentinel that is cut off together with the old primary would go on naming it.
        if 2 * sum(b"s_down" in peer[b"flags"] for peer in peers) > len(peers):
            raise redis.ResponseError("it can't reach a majority of the Sentinels")
        return self._server_at(*address), asked + _TRUST

    def _replicas(self, sentinel: Server) -> list[dict[bytes, bytes]]:
        try:
            return self._listed(sentinel, "REPLICAS")
        except redis.exceptions.NoPermissionError:  # They are needed only to check their settings.
            return []

    def _listed(self, sentinel: Server, kind: str) -> list[dict[bytes, bytes]]:
        listed = sentinel.command("SENTINEL", kind, self._name)
        return [_as_dict(fields) for fields in listed]


def _as_dict(fields: dict[bytes, bytes] | list[bytes]) -> dict[bytes, bytes]:
    """A map comes as a dict in RESP3, and as a flat list in RESP2."""
    return fields if isinstance(fields, dict) else dict(zip(fields[::2], fields[1::2], strict=True))
