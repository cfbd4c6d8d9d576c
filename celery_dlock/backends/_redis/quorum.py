"""Runs one script on several independent servers at once.

The request is sent to all before any reply is read, so only connecting needs a thread.
"""

import _thread
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence

import redis

from celery_dlock.backends._connections import Connections
from celery_dlock.backends._redis.errors import FAILURES, describe, why_unreadable
from celery_dlock.backends._redis.options import Connection, Options, address_of, connector
from celery_dlock.backends._redis.scripts import Call, Reply, Script
from celery_dlock.backends._redis.server import MOST

#: Seconds spent on one server before turning to the next.
_SLICE = 0.001
#: More unanswered requests than this could fill the socket's buffer, and then sending would block.
_MOST_UNANSWERED = 32
#: Yields whenever it would have to wait, and returns the reply.
_Request = Generator[None, None, object]


class Quorum:
    def __init__(self, servers: Sequence[Options], majority: int, timeout: float) -> None:
        self._majority = majority
        self._timeout, self._grace = timeout, timeout / 10
        nodes = [(address_of(server), connector(server)) for server in servers]
        self._pool = Connections(
            lambda: [_Node(*node, timeout) for node in nodes], list.clear, FAILURES, MOST
        )

    def ask(self, call: Call, deadline: float, *, patient: bool = False) -> list[Reply]:
        """Return the replies of a majority or more, or raise `redis.ConnectionError`.

        Once a majority has replied, the other nodes get a short grace time. A node that misses it
        is late. Until a late node has caught up, only a patient call gives it the grace time.
        """
        asked = time.monotonic()
        with self._pool.borrow(self._timeout) as borrowed:
            nodes = borrowed.connection
            deadline += time.monotonic() - asked  # The nodes are not to blame for that wait.
            poll = _Poll(nodes, call)
            while poll.may_reach(self._majority) and _before(deadline):
                poll.advance()
            deadline = min(deadline, time.monotonic() + self._grace)
            while any(patient or not node.late for node, _ in poll.pending) and _before(deadline):
                poll.advance()
            poll.end()
            if len(poll.replies) >= self._majority:
                return poll.replies
            reasons = "; ".join(poll.failures)
            failure = redis.ConnectionError(
                f"only {len(poll.replies)} of {len(nodes)} nodes answered ({reasons})"
            )
            if sum(node.is_open for node in nodes) < self._majority:
                raise failure  # This drops them, or a renewal would prefer them to those that work.
        raise failure


class _Poll:
    """One request to all nodes, and what they have answered so far."""

    def __init__(self, nodes: Sequence["_Node"], call: Call) -> None:
        self.replies: list[object] = []
        self.failures: list[str] = []
        self.pending = deque((node, node.request(call)) for node in nodes)
        for _ in nodes:
            self.advance()
        self.pending = deque(sorted(self.pending, key=lambda pair: pair[0].late))

    def may_reach(self, majority: int) -> bool:
        """Whether a majority has not replied yet, but still could."""
        return len(self.replies) < majority <= len(self.replies) + len(self.pending)

    def advance(self) -> None:
        """Let the next node's request go on until it would have to wait."""
        node, request = self.pending.popleft()
        try:
            next(request)
            self.pending.append((node, request))
        except StopIteration as done:
            self.replies.append(done.value)
        except FAILURES as error:
            self.failures.append(f"{node.address}: {describe(error)}")

    def end(self) -> None:
        for node, _ in self.pending:
            node.late = True
            self.failures.append(f"{node.address}: no reply in time")


def _before(deadline: float) -> bool:
    return time.monotonic() < deadline


class _Node:
    """The connection to one node.

    It stays open when a reply is late. A release then reaches the node after its acquire, never
    before it.
    """

    def __init__(self, address: str, connect: Callable[[], Connection], timeout: float) -> None:
        self.address = address
        self.late = False
        self._connection = connect()
        self._timeout = timeout
        self._connecting = False
        #: Why the connection is not open.
        self._fault: Exception | None = redis.ConnectionError("not connected yet")
        #: When each unanswered request was sent.
        self._unanswered: deque[float] = deque()

    @property
    def is_open(self) -> bool:
        return self._fault is None

    def request(self, call: Call) -> _Request:
        yield from self._await_connection()
        try:
            reply = yield from self._send(call)
        except FAILURES:  # The server may have restarted since the last call.
            self._connecting = True
            # A green thread if sockets are green, since such a socket belongs to its own thread.
            _thread.start_new_thread(self._connect, (call.script,))
            yield from self._await_connection()
            reply = yield from self._send(call)
        if isinstance(reply, redis.ResponseError):
            raise reply
        return reply

    def _await_connection(self) -> _Request:
        while self._connecting:
            yield
            time.sleep(_SLICE)
        return None

    def _connect(self, script: Script) -> None:
        try:
            self._connection.disconnect()
            self._unanswered.clear()
            self._connection.send_command("SCRIPT", "LOAD", script.text)
            self._connection.read_response()
            self._fault = None
        except FAILURES as error:
            self._fault = error
        finally:
            self.late = isinstance(self._fault, redis.TimeoutError)
            self._connecting = False

    def _send(self, call: Call) -> _Request:
        if self._fault:
            raise redis.ConnectionError(self._fault)
        try:
            while self._unanswered and self._replied(0):
                self._read()
            script, keys, args, _ = call
            self._connection.send_command("EVALSHA", script.sha, len(keys), *keys, *args)
            self._unanswered.append(time.monotonic())
            yield
            while self._unanswered:
                while not self._replied(_SLICE):
                    yield
                reply = self._read()
        except FAILURES as error:
            self._fault = error
            raise
        return reply

    def _replied(self, within: float) -> bool:
        if self._connection.can_read(within):
            return True
        overdue = not _before(self._unanswered[0] + self._timeout)
        if overdue or len(self._unanswered) > _MOST_UNANSWERED:
            raise redis.TimeoutError("no reply in time")
        return False

    def _read(self) -> object:
        """The next reply. An error about one key is returned, since the connection still works."""
        self._unanswered.popleft()
        self.late = self.late and bool(self._unanswered)
        try:
            return self._connection.read_response()
        except redis.ResponseError as error:
            if not why_unreadable(error):
                raise
            return error
