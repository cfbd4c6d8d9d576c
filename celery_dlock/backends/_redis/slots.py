"""Leads a call to the primary of its slot in a cluster, and follows redirections."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import redis
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, TryAgainError

from celery_dlock.backends._redis.discovery import Guides
from celery_dlock.backends._redis.options import Options, pop_replicas
from celery_dlock.backends._redis.server import FAILURES, Link, Part

#: redis-py 5 leaves the code in the message. Later releases turn it into a class.
_CODES: dict[type, str] = {MovedError: "MOVED", AskError: "ASK", TryAgainError: "TRYAGAIN"}
_PAUSE = 0.02
#: The first slot and the last, and their servers, of which the first is the primary.
_Shard = tuple[int, int, list[Link]]


class SlotRoute:
    def __init__(self, seeds: list[Options], tagged: Sequence[bytes], timeout: float) -> None:
        """``tagged`` has a key for each slot that will be used."""
        replicas = max(map(pop_replicas, seeds))
        self._options = seeds[0]
        self._slots = [key_slot(key) for key in tagged]
        self._timeout = timeout
        self._nodes = Guides(seeds, timeout)
        self._primaries: dict[int, Link] = {}
        self._link_to: Callable[[str, int], Link] = cache(
            lambda host, port: self._meet(self._options | {"host": host, "port": port}, replicas)
        )

    def script(
        self, keys: Sequence[bytes], args: Sequence[Part], hurry: float | None = None
    ) -> Any:
        """While the slot moves, several keys are waited for, or in a hurry `TryAgainError`."""
        deadline = time.monotonic() + (self._timeout if hurry is None else 0)
        while True:
            try:
                return self._follow(keys[0], lambda to, ask: to.script(keys, args, hurry, ask))
            except TryAgainError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_PAUSE)

    def each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Any]:
        shares: dict[Link, list[bytes]] = {}
        for key in keys:
            shares.setdefault(self.primary(key), []).append(key)
        replies: dict[bytes, Any] = {}
        for primary, share in shares.items():
            try:
                replies.update(zip(share, primary.each(command, share, *args), strict=True))
            except redis.ResponseError:
                replies |= {key: self._command(command, key, *args) for key in share}
            except FAILURES:
                self._forget(primary)
                raise
        return [replies[key] for key in keys]

    def servers(self, *, replicas: bool) -> list[Link]:
        shards = self._nodes.ask(self._shards)
        return list({link for *_, links in shards for link in links[: None if replicas else 1]})

    def primary(self, key: bytes) -> Link:
        slot, primaries = key_slot(key), self._primaries
        if slot not in primaries:
            primaries = self._primaries = {
                used: links[0]
                for first, last, links in self._nodes.ask(self._shards)
                for used in self._slots
                if first <= used <= last
            }
        if slot not in primaries:
            raise redis.ConnectionError(f"no node serves slot {slot}")
        return primaries[slot]

    def _command(self, command: str, key: bytes, *args: Part) -> Any:
        parts = (command, key, *args)
        return self._follow(key, lambda to, ask: to.pipeline([("ASKING",)] * ask + [parts])[-1])

    def _follow(self, key: bytes, call: Callable[[Link, bool], Any]) -> Any:
        link, asking = self.primary(key), False
        for _ in range(5):
            try:
                return call(link, asking)
            except FAILURES as error:
                match f"{_CODES.get(type(error), '')} {error}".split():
                    case ["MOVED", slot, address]:
                        link, asking = self._redirected(link, address), False
                        self._primaries[int(slot)] = link
                    case ["ASK", _, address]:
                        link, asking = self._redirected(link, address), True
                    case ["TRYAGAIN", *_]:
                        break
                    case _:
                        self._forget(link)
                        raise
        raise TryAgainError(f"slot {key_slot(key)} is being moved")

    def _forget(self, failed: Link) -> None:
        self._nodes.distrust(failed.address)
        self._primaries = {}

    def _shards(self, node: Link) -> list[_Shard]:
        return [
            (first, last, [self._near(node, (host or b"").decode(), port) for host, port, *_ in at])
            for first, last, *at in node.command("CLUSTER", "SLOTS")
        ]

    def _redirected(self, node: Link, address: str) -> Link:
        host, _, port = address.rpartition(":")
        return self._near(node, host, int(port))

    def _near(self, node: Link, host: str, port: int) -> Link:
        """A node that names no host means its own."""
        return self._link_to(host or node.address.rpartition(":")[0], port)

    def _meet(self, options: Options, replicas: int) -> Link:
        self._nodes.add([options])
        return Link(options, replicas)
