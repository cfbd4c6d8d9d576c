"""Redis behind Sentinel."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import redis

from celery_dlock._values import count
from celery_dlock.backends._redis.discovery import Guides
from celery_dlock.backends._redis.options import (
    Options,
    completed,
    connector,
    each_server,
    pop_replicas,
)
from celery_dlock.backends._redis.server import FAILURES, Link, Part, Route
from celery_dlock.backends._redis.single import RedisBackend
from celery_dlock.errors import ConfigurationError

#: Seconds for which a Sentinel's word is taken. A deposed primary may not know that it is one.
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
        own = completed({**own, "protocol": 2}, timeout)
        self._sentinels = Guides(
            [own | {"host": server["host"], "port": server["port"]} for server in servers], timeout
        )
        replicas = pop_replicas(options)
        connector(options)  # Refuses a wrong option now.
        self._link_to: Callable[[bytes, bytes], Link] = cache(
            lambda host, port: Link(options | {"host": host.decode(), "port": int(port)}, replicas)
        )
        #: The primary, and until when it is taken to be that.
        self._known: tuple[Link, float] | None = None

    def script(
        self, keys: Sequence[bytes], args: Sequence[Part], hurry: float | None = None
    ) -> Any:
        return self._on_primary(lambda primary: primary.script(keys, args, hurry))

    def each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Any]:
        return list(self._on_primary(lambda primary: primary.each(command, keys, *args)))

    def servers(self, *, replicas: bool) -> list[Link]:
        listed = self._sentinels.ask(lambda one: self._listed(one, "REPLICAS")) if replicas else []
        return [self._primary(), *(self._link_to(x[b"ip"], x[b"port"]) for x in listed)]

    def _on_primary(self, call: Callable[[Link], Any]) -> Any:
        try:
            return call(self._primary())
        except FAILURES:
            self._known = None
            raise

    def _primary(self) -> Link:
        known = self._known
        if known is None or time.monotonic() > known[1]:
            known = self._known = self._sentinels.ask(self._locate)
        return known[0]

    def _locate(self, sentinel: Link) -> tuple[Link, float]:
        asked = time.monotonic()
        address = sentinel.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        if not address:
            raise redis.ResponseError(f"it knows no master_name {self._name!r}")
        peers = self._listed(sentinel, "SENTINELS")
        if len(peers) < self._least_peers:
            raise redis.ResponseError(f"it knows {len(peers)} peers, under min_other_sentinels")
        # One that is cut off with the old primary would go on naming it.
        if 2 * sum(b"s_down" in peer[b"flags"] for peer in peers) > len(peers):
            raise redis.ResponseError("it can't reach a majority of the Sentinels")
        return self._link_to(*address), asked + _TRUST

    def _listed(self, sentinel: Link, kind: str) -> list[dict[bytes, bytes]]:
        listed = sentinel.command("SENTINEL", kind, self._name)
        return [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in listed]
