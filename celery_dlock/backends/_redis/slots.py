"""Sends a call to the primary of its slot in a cluster, and follows redirections.

redis-py's `RedisCluster` is not used to find the primaries. It needs the permission to run
COMMAND, and takes over 10 ms to start, where one CLUSTER SLOTS takes 0.5 ms. It maps every slot
again after each failure, in the thread that renews the leases. With it a lock's cycle also takes 26
to 42% longer (redis-py 4.5 to 8.2).
"""

import time
from collections.abc import Callable, Sequence
from functools import cache

import redis
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, TryAgainError

from celery_dlock.backends._redis.discovery import Discovery
from celery_dlock.backends._redis.errors import FAILURES
from celery_dlock.backends._redis.options import Options, pop_replicas
from celery_dlock.backends._redis.scripts import Call, Part, Reply
from celery_dlock.backends._redis.server import Server

#: redis-py 5 leaves the code in the message. Later releases turn it into a class.
_CODES: dict[type, str] = {MovedError: "MOVED", AskError: "ASK", TryAgainError: "TRYAGAIN"}
_PAUSE = 0.02
#: The first slot and the last, and their servers, of which the first is the primary.
_Shard = tuple[int, int, list[Server]]


class SlotRoute:
    def __init__(self, seeds: list[Options], tagged: Sequence[bytes], timeout: float) -> None:
        """``tagged`` has a key for each slot that will be used."""
        replicas = max(map(pop_replicas, seeds))
        self._options = seeds[0]
        self._slots = [key_slot(key) for key in tagged]
        self._timeout = timeout
        self._nodes = Discovery(seeds, timeout)
        self._primaries: dict[int, Server] = {}
        self._server_at: Callable[[str, int], Server] = cache(
            lambda host, port: self._add_node(
                self._options | {"host": host, "port": port}, replicas
            )
        )

    def run(self, call: Call, hurry: float | None = None) -> Reply:
        """A call with several keys waits while their slot moves.

        With ``hurry`` it raises `TryAgainError` instead.
        """
        deadline = time.monotonic() + (self._timeout if hurry is None else 0)
        while True:
            try:
                return self._follow(call.keys[0], lambda to, asking: to.run(call, hurry, asking))
            except TryAgainError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_PAUSE)

    def each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Reply]:
        shares: dict[Server, list[bytes]] = {}
        for key in keys:
            shares.setdefault(self.primary(key), []).append(key)
        replies: dict[bytes, Reply] = {}
        for primary, share in shares.items():
            try:
                replies.update(zip(share, primary.each(command, share, *args), strict=True))
            except redis.ResponseError:
                replies |= {key: self._command(command, key, *args) for key in share}
            except FAILURES:
                self._forget(primary)
                raise
        return [replies[key] for key in keys]

    def servers(self, *, replicas: bool) -> list[Server]:
        shards = self._nodes.ask(self._shards)
        return list(
            {server for *_, servers in shards for server in servers[: None if replicas else 1]}
        )

    def primary(self, key: bytes) -> Server:
        slot, primaries = key_slot(key), self._primaries
        if slot not in primaries:
            primaries = self._primaries = {
                used: servers[0]
                for first, last, servers in self._nodes.ask(self._shards)
                for used in self._slots
                if first <= used <= last
            }
        if slot not in primaries:
            raise redis.ConnectionError(f"no node serves slot {slot}")
        return primaries[slot]

    def _command(self, command: str, key: bytes, *args: Part) -> Reply:
        parts = (command, key, *args)
        return self._follow(key, lambda to, ask: to.pipeline([("ASKING",)] * ask + [parts])[-1])

    def _follow(self, key: bytes, call: Callable[[Server, bool], Reply]) -> Reply:
        server, asking = self.primary(key), False
        for _ in range(5):
            try:
                return call(server, asking)
            except FAILURES as error:
                match f"{_CODES.get(type(error), '')} {error}".split():
                    case ["MOVED", slot, address]:
                        server, asking = self._redirected(server, address), False
                        self._primaries[int(slot)] = server
                    case ["ASK", _, address]:
                        server, asking = self._redirected(server, address), True
                    case ["TRYAGAIN", *_]:
                        break
                    case _:
                        self._forget(server)
                        raise
        raise TryAgainError(f"slot {key_slot(key)} is being moved")

    def _forget(self, failed: Server) -> None:
        self._nodes.note_failure(failed.address)
        self._primaries = {}

    def _shards(self, node: Server) -> list[_Shard]:
        return [
            (
                first,
                last,
                [self._resolve(node, (host or b"").decode(), port) for host, port, *_ in at],
            )
            for first, last, *at in node.command("CLUSTER", "SLOTS")
        ]

    def _redirected(self, node: Server, address: str) -> Server:
        host, _, port = address.rpartition(":")
        return self._resolve(node, host, int(port))

    def _resolve(self, node: Server, host: str, port: int) -> Server:
        """The server that a node refers to. An empty host stands for the node's own."""
        return self._server_at(host or node.address.rpartition(":")[0], port)

    def _add_node(self, options: Options, replicas: int) -> Server:
        self._nodes.add([options])
        return Server(options, replicas)
