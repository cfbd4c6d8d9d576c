"""Sends requests to ZooKeeper through kazoo, with a timeout on every wait.

No lease depends on a session. So a client that fails is replaced, not reconnected.
"""

import _thread
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from kazoo.client import KazooClient
from kazoo.exceptions import ConnectionLoss, KazooException, NoNodeError, SessionExpiredError
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.hosts import collect_hosts
from kazoo.interfaces import IAsyncResult
from kazoo.security import CREATOR_ALL_ACL

from celery_dlock._native import mutex
from celery_dlock.backends._urls import malformed

#: Starts some requests on a client, and returns their pending results.
Requests = Callable[[KazooClient], list[IAsyncResult]]
_Sockets = Sequence[socket.socket]

# Below this level kazoo logs every request, and with them the password.
_log = logging.getLogger("celery_dlock.kazoo")
_log.setLevel(logging.INFO)


def parse(url: str) -> tuple[dict[str, object], str]:
    """Kazoo's arguments, and the path under which all nodes go."""
    example = "zookeeper://user:password@a:2181,b:2181/chroot"
    credentials, _, place = url.partition("://")[2].rpartition("@")
    if "?" in place:
        raise malformed(url, "options go in dlock_backend_options", example)
    try:
        _, chroot = collect_hosts(place)
    except ValueError:
        raise malformed(url, "a host is missing, or a port is no number", example) from None
    arguments: dict[str, object] = {"hosts": place.partition("/")[0]}
    if credentials:
        if ":" not in credentials:
            raise malformed(url, "it has a user but no password", example)
        arguments.update(auth_data=[("digest", unquote(credentials))], default_acl=CREATOR_ALL_ACL)
    return arguments, unquote(chroot or "").rstrip("/")


class _Session(SequentialThreadingHandler):  # type: ignore[misc]
    """One client, and the handler that runs its connection loop."""

    def __init__(self, arguments: dict[str, object]) -> None:
        super().__init__()
        #: Set once the client is connected, or has tried every server.
        self.settled = threading.Event()
        ours = {"handler": self, "connection_retry": {"max_tries": 1}}
        self.client = KazooClient(**{"logger": _log, **arguments}, **ours)
        self.client.add_listener(lambda _: self.settled.set())

    def start(self) -> None:
        """Start no threads for watches: there are none, and kazoo would join them at exit."""

    def spawn(self, loop: Callable[[], None]) -> object:
        def run() -> None:
            try:
                loop()
            finally:
                self.settled.set()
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


def _user() -> tuple[int, int]:
    """Who may share a session: the threads of a process.

    Under gevent or eventlet the session's loop is a greenlet, which runs only in its own thread.
    Each thread then has its own session.
    """
    green = _thread.allocate_lock is not mutex
    return os.getpid(), threading.get_native_id() if green else 0


class Client:
    """Keeps the sessions. Its methods raise `KazooException` or `TimeoutError`."""

    def __init__(self, arguments: dict[str, object], timeout: float) -> None:
        self._arguments = arguments
        self._timeout = timeout
        self._sessions: dict[tuple[int, int], _Session] = {}
        try:
            _Session(arguments)  # Opens nothing, but refuses a wrong option now.
        except KazooException as error:
            raise TypeError(error) from None

    def ask(self, requests: Requests) -> list[Any]:
        """Like `send`, for requests that may be repeated if the session has gone stale."""
        try:
            return self.send(requests)
        except (ConnectionLoss, SessionExpiredError):
            return self.send(requests)

    def send(self, requests: Requests) -> list[Any]:
        """The results in order, with ``None`` for a node that does not exist."""
        session = self._sessions.get(_user()) or self._open()
        try:
            self._wait(session.settled)
            if not session.client.connected:
                raise ConnectionLoss("no server accepted a session")
            return [self._result(pending) for pending in requests(session.client)]
        except (ConnectionLoss, SessionExpiredError, TimeoutError):
            self._discard(session)
            raise

    def _open(self) -> _Session:
        new = _Session(self._arguments)
        session = self._sessions.setdefault(_user(), new)
        if session is new:
            session.client.start_async()
        return session

    def _discard(self, session: _Session) -> None:
        # Another thread may have replaced it already.
        if self._sessions.get(_user()) is session and (gone := self._sessions.pop(_user(), None)):
            gone.abandon()

    def _result(self, pending: IAsyncResult) -> Any:
        self._wait(pending)
        with suppress(NoNodeError):
            return pending.get()

    def _wait(self, event: threading.Event | IAsyncResult) -> None:
        if not event.wait(self._timeout):
            raise TimeoutError(f"no reply within {self._timeout:g} s")
