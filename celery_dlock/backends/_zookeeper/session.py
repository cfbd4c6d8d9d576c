"""Opens a session with the first server that answers.

Kazoo tries one server after another, and waits several seconds for a silent one. So while an
attempt is slow, a further one starts beside it, on a server that has not been tried.
"""

import errno
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from kazoo.client import KazooClient
from kazoo.exceptions import ConnectionLoss
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.protocol.states import Callback

_Sockets = Sequence[socket.socket]

#: The longest wait for one server before the next is tried too.
_HEAD_START = 0.4

# Below this level kazoo logs every request, and with them the password.
_log = logging.getLogger("celery_dlock.kazoo")
_log.setLevel(logging.INFO)


def open_session(arguments: dict[str, object], timeout: float) -> "Session":
    deadline, changed = time.monotonic() + timeout, threading.Event()
    tried: dict[object, Session] = {}
    attempts: list[Session] = []
    try:
        while (left := deadline - time.monotonic()) > 0:
            if not any(attempt.has_ended for attempt in attempts):  # Or else no server is left.
                attempts.append(Session(arguments, tried, changed.set))
                attempts[-1].client.start_async()
            changed.wait(min(left, timeout / 5, _HEAD_START))
            changed.clear()
            for attempt in attempts:
                if attempt.client.connected:
                    attempts.remove(attempt)
                    return attempt
            if all(attempt.has_ended for attempt in attempts):
                raise ConnectionLoss("no server accepted a session")
        raise TimeoutError(f"no reply within {timeout:g} s")
    finally:
        for attempt in attempts:
            attempt.abandon()


class Session(SequentialThreadingHandler):  # type: ignore[misc]
    """One client, and the handler that runs its connection loop."""

    def __init__(
        self, arguments: dict[str, object], tried: "dict[object, Session]", tell: Callable[[], None]
    ) -> None:
        """``tried`` says which attempt has which address. ``tell`` is called on each change."""
        super().__init__()
        self._tried, self._tell = tried, tell
        self.has_ended = False
        ours = {"handler": self, "connection_retry": {"max_tries": 1}}
        self.client = KazooClient(**{"logger": _log, **arguments}, **ours)
        self.client.add_listener(lambda _: tell())

    def create_connection(self, address: object, **arguments: object) -> socket.socket:
        if self._tried.setdefault(address, self) is not self:
            raise OSError(errno.EALREADY, "this server is being tried already")
        return cast(socket.socket, super().create_connection(address=address, **arguments))

    def start(self) -> None:
        """Start no threads for watches, since kazoo would join them at exit."""

    def dispatch_callback(self, callback: Callback) -> None:
        callback.func(*callback.args)

    def spawn(self, loop: Callable[[], None]) -> object:
        def run() -> None:
            try:
                loop()
            finally:
                self.has_ended = True
                self._tell()
                self.client.close()

        return super().spawn(run)

    def select(
        self, readers: _Sockets, writers: _Sockets, others: _Sockets, timeout: float
    ) -> tuple[_Sockets, ...]:
        # Under eventlet this can return early with nothing ready. Kazoo would call that a timeout.
        deadline = time.monotonic() + timeout
        while True:
            ready: tuple[_Sockets, ...] = super().select(
                readers, writers, others, max(deadline - time.monotonic(), 0)
            )
            if any(ready) or time.monotonic() >= deadline:
                return ready

    def abandon(self) -> None:
        def stop() -> None:
            with suppress(AttributeError, OSError):  # The loop may have ended and closed it.
                self.client.stop()

        super().spawn(stop)  # In a thread, since stopping waits for the server.
