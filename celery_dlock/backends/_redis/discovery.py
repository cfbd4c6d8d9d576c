"""Asks Sentinels, or the nodes of a cluster, where a primary is."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import redis

from celery_dlock.backends._redis.errors import FAILURES
from celery_dlock.backends._redis.options import TIMEOUTS, Options, address_of
from celery_dlock.backends._redis.server import Server

T = TypeVar("T")


class Discovery:
    """A set of servers, any of which can answer. The one that failed last is asked last."""

    def __init__(self, servers: Iterable[Options], timeout: float) -> None:
        self._timeout = timeout
        self._servers: dict[str, Server] = {}
        self._failed: dict[str, float] = {}
        self.add(servers)

    def add(self, servers: Iterable[Options]) -> None:
        for server in servers:
            if address_of(server) not in self._servers:
                # A silent server must leave time to ask the others.
                brief = {option: min(server[option], self._timeout / 3) for option in TIMEOUTS}
                self._servers[address_of(server)] = Server(server | brief)

    def note_failure(self, address: str) -> None:
        self._failed[address] = time.monotonic()

    def ask(self, question: Callable[[Server], T]) -> T:
        """Ask one server after another, and return the first answer."""
        deadline = time.monotonic() + self._timeout
        reasons = []
        for address in sorted(self._servers, key=lambda address: self._failed.get(address, 0)):
            try:
                return question(self._servers[address])
            except FAILURES as error:
                self.note_failure(address)
                reasons.append(f"{address}: {error}")
            if time.monotonic() > deadline:
                break
        raise redis.ConnectionError(f"no primary was found ({'; '.join(reasons)})")
