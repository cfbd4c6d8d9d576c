"""Sends commands to one Redis server. Each call is one attempt, with a timeout."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import redis

from celery_dlock.backends._connections import Borrowed, Connections
from celery_dlock.backends._record import milliseconds
from celery_dlock.backends._redis.errors import FAILURES
from celery_dlock.backends._redis.options import Connection, Options, address_of, connector
from celery_dlock.backends._redis.scripts import Call, Part, Reply

#: After this many idle seconds a connection is checked, since the server may have closed it.
_IDLE = 0.05
#: Twice as many as to a database, since a connection costs Redis little.
MOST = 8
_SHORT = 512
_LENGTHS = [b"$%d" % size for size in range(_SHORT)]


class Route(Protocol):
    """Sends a call to the primary that has its keys."""

    def run(self, call: Call, hurry: float | None = None) -> Reply:
        """Run a script. ``hurry`` is a shorter timeout for its reply."""

    def each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Reply]:
        """Run the command once for each key, and return the replies in that order."""

    def primary(self, key: bytes) -> "Server":
        """The server that has the key."""

    def servers(self, *, replicas: bool) -> "list[Server]":
        """The primaries, and the replicas too if asked for."""


class Server:
    """Uses redis-py's connections, but not its client.

    The client's pool shares connections between threads. Under gevent or eventlet a socket belongs
    to one thread, and leases are renewed from another.
    """

    def __init__(self, options: Options, replicas: int = 0) -> None:
        self.options = options
        self.address = address_of(options)
        self._replicas = replicas
        self._timeout: float = options["socket_timeout"]
        self._pool = Connections(partial(_connect, connector(options)), _close, FAILURES, MOST)

    def command(self, *parts: Part) -> Reply:
        return self.pipeline([parts])[0]

    def pipeline(self, commands: Sequence[Sequence[Part]]) -> list[Reply]:
        connection = (borrowed := self._borrow()).connection
        try:
            connection.send_packed_command(connection.pack_commands(commands))
            replies = [connection.read_response() for _ in commands]
        except redis.exceptions.NoScriptError:  # Only a single command asks for a script.
            borrowed.put_back()
            raise
        except BaseException:
            borrowed.discard()
            raise
        borrowed.put_back()
        return replies

    def run(self, call: Call, hurry: float | None = None, asking: bool = False) -> Reply:
        """``asking`` is for a cluster node that is still importing the slot."""
        script, keys, args, needs_replicas = call
        connection = (borrowed := self._borrow()).connection
        try:
            if asking:  # ASKING covers only the next command, so that one must not fail.
                _request(connection, hurry, [b"ASKING"])
                reply = _request(connection, hurry, _in_full(call))
            else:
                try:
                    reply = _request(
                        connection, hurry, [b"EVALSHA", script.sha, len(keys), *keys, *args]
                    )
                except redis.exceptions.NoScriptError:
                    reply = _request(connection, hurry, _in_full(call))
            if self._replicas and needs_replicas and needs_replicas(reply):
                self._await_replicas(connection, hurry)
        except BaseException:
            borrowed.discard()
            raise
        borrowed.put_back()
        return reply

    def each(self, command: str, keys: Sequence[bytes], *args: Part) -> list[Reply]:
        return self.pipeline([(command, key, *args) for key in keys])

    def primary(self, key: bytes) -> "Server":
        return self

    def servers(self, *, replicas: bool) -> "list[Server]":
        return [self]

    def _await_replicas(self, connection: Connection, hurry: float | None) -> None:
        # WAIT covers only the writes of its own connection. A timeout of 0 would mean for ever.
        limit = max(milliseconds(min(hurry or self._timeout, self._timeout) / 2), 1)
        reached = _request(connection, hurry, [b"WAIT", self._replicas, limit])
        if reached < self._replicas:
            raise redis.TimeoutError(f"the write reached {reached} of {self._replicas} replicas")

    def _borrow(self) -> Borrowed[Connection]:
        borrowed = self._pool.take(self._timeout)
        if borrowed.used is not None and time.monotonic() - borrowed.used > _IDLE:
            _drop_if_closed(borrowed.connection)
        return borrowed


def _connect(new_connection: Callable[[], Connection]) -> Connection:
    connection = new_connection()
    try:
        connection.connect()
    except BaseException:
        connection.disconnect()
        raise
    return connection


def _close(connection: Connection) -> None:
    connection.disconnect()


def _drop_if_closed(connection: Connection) -> None:
    try:
        stale = connection.can_read()
    except redis.ConnectionError:
        stale = True
    if stale:
        connection.disconnect()


def _in_full(call: Call) -> list[Part]:
    return [b"EVAL", call.script.text, len(call.keys), *call.keys, *call.args]


def _request(connection: Connection, hurry: float | None, parts: Sequence[Part]) -> Reply:
    connection.send_packed_command([_packed(parts)])
    if hurry is not None and not connection.can_read(hurry):
        raise redis.TimeoutError(f"no reply within {hurry:.2g} s")
    return connection.read_response()


def _packed(parts: Sequence[Part]) -> bytes:
    """Several times as fast as redis-py, which shows in the cost of a lock."""
    lines = [b"*%d" % len(parts)]
    for part in parts:
        word = part if type(part) is bytes else str(part).encode()
        lines.append(_LENGTHS[size] if (size := len(word)) < _SHORT else b"$%d" % size)
        lines.append(word)
    lines.append(b"")
    return b"\r\n".join(lines)
