"""The servers that can tell where a primary is: Sentinels, or the nodes of a cluster."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import redis

from celery_dlock.backends._redis.options import Options, address_of
from celery_dlock.backends._redis.server import FAILURES, Link

T = TypeVar("T")
_BOUNDS = ("socket_timeout", "socket_connect_timeout")


class Guides:
    def __init__(self, servers: Iterable[Options], timeout: float) -> None:
        self._timeout = timeout
        self._links: dict[str, Link] = {}
        self._failed: dict[str, float] = {}
        self.add(servers)

    def add(self, servers: Iterable[Options]) -> None:
        for server in servers:
            if address_of(server) not in self._links:
                # A silent guide must leave time to ask others.
                brief = {bound: min(server[bound], self._timeout / 3) for bound in _BOUNDS}
                self._links[address_of(server)] = Link(server | brief)

    def distrust(self, address: str) -> None:
        """Ask this one last."""
        self._failed[address] = time.monotonic()

    def ask(self, question: Callable[[Link], T]) -> T:
        """The first answer that any gives."""
        deadline = time.monotonic() + self._timeout
        reasons = []
        for address in sorted(self._links, key=lambda address: self._failed.get(address, 0)):
            try:
                return question(self._links[address])
            except FAILURES as error:
                self.distrust(address)
                reasons.append(f"{address}: {error}")
            if time.monotonic() > deadline:
                break
        raise redis.ConnectionError(f"no primary was found ({'; '.join(reasons)})")
