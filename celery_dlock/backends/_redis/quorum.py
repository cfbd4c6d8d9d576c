"""Runs one script on several independent servers at once.

The request is sent to all before any reply is read, so only connecting needs a thread.
"""

import _thread
import hashlib
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any

import redis

from celery_dlock._native import Pool
from celery_dlock.backends._redis.options import Options, address_of, connector
from celery_dlock.backends._redis.server import FAILURES, Part

#: Seconds spent on one server before turning to the next.
_GLANCE = 0.001
#: More unanswered requests than this could fill the socket's buffer, and then sending would block.
_MOST_OWED = 32
#: Yields whenever it would have to wait, and returns the reply.
_Exchange = Generator[None, None, Any]


class Quorum:
    def __init__(
        self, servers: Sequence[Options], majority: int, script: bytes, timeout: float
    ) -> None:
        self._majority = majority
        self._grace = timeout / 10
        self._sha = hashlib.sha1(script, usedforsecurity=False).hexdigest()
        ends = [(address_of(server), connector(server)) for server in servers]
        self._pool = Pool(lambda: [_Line(*end, script, timeout) for end in ends])

    def ask(
        self, keys: Sequence[bytes], args: Sequence[Part], deadline: float, *, patient: bool = False
    ) -> list[Any]:
        """The replies of a majority or more, else `redis.ConnectionError`.

        Once a majority has replied the others get a moment more. A server that misses it is late,
        and until it has caught up only a patient call gives it that moment.
        """
        lines = self._pool.take()
        command = ("EVALSHA", self._sha, len(keys), *keys, *args)
        waiting = deque((line, line.exchange(command)) for line in lines)
        replies: list[Any] = []
        failures: list[str] = []

        def advance() -> None:
            line, exchange = waiting.popleft()
            try:
                next(exchange)
                waiting.append((line, exchange))
            except StopIteration as done:
                replies.append(done.value)
            except FAILURES as error:
                failures.append(f"{line.address}: {error}")

        for _ in lines:
            advance()
        waiting = deque(sorted(waiting, key=lambda pair: pair[0].late))
        while len(replies) < self._majority <= len(replies) + len(waiting) and _before(deadline):
            advance()
        deadline = min(deadline, time.monotonic() + self._grace)
        while any(patient or not line.late for line, _ in waiting) and _before(deadline):
            advance()
        for line, _ in waiting:
            line.late = True
            failures.append(f"{line.address}: no reply in time")
        self._pool.give(lines)  # Not after an interruption, which may leave a reply half read.
        if len(replies) < self._majority:
            raise redis.ConnectionError(
                f"only {len(replies)} of {len(lines)} nodes answered ({'; '.join(failures)})"
            )
        return replies


def _before(deadline: float) -> bool:
    return time.monotonic() < deadline


class _Line:
    """A connection that is kept when a reply is late, so that a release follows its grant."""

    def __init__(
        self, address: str, connect: Callable[[], Any], script: bytes, timeout: float
    ) -> None:
        self.address = address
        self.late = False
        self._connection = connect()
        self._script = script
        self._timeout = timeout
        self._dialing = False
        #: Why the connection is not open.
        self._fault: Exception | None = redis.ConnectionError("not connected yet")
        #: When each unanswered request was sent.
        self._owed: deque[float] = deque()

    def exchange(self, command: Sequence[Part]) -> _Exchange:
        yield from self._await_dial()
        with suppress(*FAILURES):  # The server may have restarted since the last call.
            return (yield from self._talk(command))
        self._dialing = True
        # Green if the sockets are, since a green socket belongs to the thread that opened it.
        _thread.start_new_thread(self._dial, ())
        yield from self._await_dial()
        return (yield from self._talk(command))

    def _await_dial(self) -> _Exchange:
        while self._dialing:
            yield
            time.sleep(_GLANCE)

    def _dial(self) -> None:
        try:
            self._connection.disconnect()
            self._owed.clear()
            self._connection.send_command("SCRIPT", "LOAD", self._script)
            self._connection.read_response()
            self._fault = None
        except FAILURES as error:
            self._fault = error
        finally:
            self.late = isinstance(self._fault, redis.TimeoutError)
            self._dialing = False

    def _talk(self, command: Sequence[Part]) -> _Exchange:
        if self._fault:
            raise redis.ConnectionError(self._fault)
        try:
            while self._owed and self._replied(0):
                self._read()
            self._connection.send_command(*command)
            self._owed.append(time.monotonic())
            yield
            while self._owed:
                while not self._replied(_GLANCE):
                    yield
                reply = self._read()
        except FAILURES as error:
            self._fault = error
            raise
        return reply

    def _replied(self, within: float) -> bool:
        if self._connection.can_read(within):
            return True
        if len(self._owed) > _MOST_OWED or not _before(self._owed[0] + self._timeout):
            raise redis.TimeoutError("no reply in time")
        return False

    def _read(self) -> Any:
        self._owed.popleft()
        self.late = self.late and bool(self._owed)
        return self._connection.read_response()
