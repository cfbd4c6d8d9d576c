"""Sends commands to one Redis server, each as one bounded attempt."""

import hashlib
import time
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Protocol

import redis

from celery_dlock._native import Pool
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._redis.options import Options, address_of, connector

Part = bytes | str | int
SCRIPT = files(__package__).joinpath("leases.lua").read_bytes()
#: What a call to a server raises.
FAILURES = (redis.RedisError, OSError)

_BY_TEXT = (b"EVAL", SCRIPT)
_BY_SHA = (b"EVALSHA", hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest().encode())
#: After this many idle seconds a connection is checked, since the server may have closed it.
_IDLE = 0.05
#: The operations that count only once the replicas have them.
_REPLICATED = (b"acquire", b"renew", b"park")


class Route(Protocol):
    """Leads a call to the primary that has its keys."""

    def script(
        self, keys: Sequence[bytes], args: Sequence[Part], hurry: float | None = None
    ) -> Any: ...

    def each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Any]:
        """The replies to one command for each key, in their order."""

    def servers(self, *, replicas: bool) -> "list[Link]": ...


class Link:
    """The client's own pool and retries would cost more than the script does."""

    def __init__(self, options: Options, replicas: int = 0) -> None:
        connect = connector(options)
        self.address = address_of(options)
        self._replicas = replicas
        self._timeout: float = options["socket_timeout"]
        self._pool: Pool[tuple[Any, float]] = Pool(lambda: (connect(), float("inf")))

    def command(self, *parts: Part) -> Any:
        return self.pipeline([parts])[0]

    def pipeline(self, commands: Sequence[Sequence[Part]]) -> list[Any]:
        connection = self._take()
        try:
            connection.send_packed_command(connection.pack_commands(commands))
            replies = [connection.read_response() for _ in commands]
        except BaseException:
            connection.disconnect()  # A reply may be on its way, and must not answer the next call.
            raise
        self._pool.give((connection, time.monotonic()))
        return replies

    def script(
        self,
        keys: Sequence[bytes],
        args: Sequence[Part],
        hurry: float | None = None,
        asking: bool = False,
    ) -> Any:
        connection, call = self._take(), (len(keys), *keys, *args)
        try:
            if asking:  # The node is importing the slot. ASKING covers only the next command.
                _exchange(connection, ("ASKING",), hurry)
            try:
                reply = _exchange(connection, (_BY_TEXT if asking else _BY_SHA) + call, hurry)
            except redis.exceptions.NoScriptError:
                reply = _exchange(connection, _BY_TEXT + call, hurry)
            if self._replicas and args[0] in _REPLICATED:
                self._await_replicas(connection, hurry)
        except BaseException:
            connection.disconnect()
            raise
        self._pool.give((connection, time.monotonic()))
        return reply

    def each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Any]:
        return self.pipeline([(command, key, *args) for key in keys])

    def servers(self, *, replicas: bool) -> "list[Link]":
        return [self]

    def _await_replicas(self, connection: Any, hurry: float | None) -> None:
        # WAIT speaks only for the writes of its own connection, and takes 0 to mean for ever.
        patience = max(milliseconds(min(hurry or self._timeout, self._timeout) / 2), 1)
        reached = _exchange(connection, ("WAIT", self._replicas, patience), hurry)
        if reached < self._replicas:
            raise redis.TimeoutError(f"the write reached {reached} of {self._replicas} replicas")

    def _take(self) -> Any:
        connection, used = self._pool.take()
        if time.monotonic() - used > _IDLE:
            _drop_if_closed(connection)
        return connection


def _drop_if_closed(connection: Any) -> None:
    try:
        stale = connection.can_read()
    except redis.ConnectionError:
        stale = True
    if stale:
        connection.disconnect()


def _exchange(connection: Any, parts: Sequence[Part], hurry: float | None) -> Any:
    # `send_command` takes longer to pack a command than Redis takes to run it.
    fields: list[Part] = [len(parts)]
    for part in parts:
        word = part if type(part) is bytes else str(part).encode()
        fields += (len(word), word)
    packed = (b"*%d\r\n" + b"$%d\r\n%b\r\n" * len(parts)) % tuple(fields)
    connection.send_packed_command((packed,), check_health=False)
    if hurry is not None and not connection.can_read(hurry):
        raise redis.TimeoutError(f"no reply within {hurry:.2g} s")
    return connection.read_response()
