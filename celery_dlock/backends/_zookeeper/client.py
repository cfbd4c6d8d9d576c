"""Sends requests to ZooKeeper through kazoo, with a timeout on every wait.

No lease depends on a session. So a client that fails is replaced, not reconnected.
"""

import logging
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast
from urllib.parse import unquote

from kazoo.client import KazooClient
from kazoo.exceptions import (
    BadVersionError,
    ConnectionLoss,
    KazooException,
    NoAuthError,
    NodeExistsError,
    NoNodeError,
    NotEmptyError,
    RolledBackError,
    SessionExpiredError,
)
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.hosts import collect_hosts
from kazoo.interfaces import IAsyncResult
from kazoo.protocol.states import Callback, WatchedEvent
from kazoo.security import CREATOR_ALL_ACL

from celery_dlock.backends._connections import sharer
from celery_dlock.backends._contract import Backend
from celery_dlock.backends._urls import malformed
from celery_dlock.errors import BackendUnavailable

#: Starts some requests on a client, and returns their pending results.
Requests = Callable[[KazooClient], list[IAsyncResult]]
_Sockets = Sequence[socket.socket]

#: How many reads are sent at once. A few hundred would block in kazoo, with no timeout.
BATCH = 100
#: What the steps of a transaction answer when it has lost a race.
_LOST_RACE = (BadVersionError, NodeExistsError, NoNodeError, NotEmptyError)

# Below this level kazoo logs every request, and with them the password.
_log = logging.getLogger("celery_dlock.kazoo")
_log.setLevel(logging.INFO)


class Forbidden(BackendUnavailable):
    """The user has no access to a node."""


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
        """Start no threads for watches, since kazoo would join them at exit."""

    def dispatch_callback(self, callback: Callback) -> None:
        callback.func(*callback.args)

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


def failure_in(results: Sequence[object], backend: Backend) -> Exception | None:
    """Why a transaction lost a race, if it did. Raises if it failed for another reason."""
    for result in results:
        if isinstance(result, _LOST_RACE):
            return cast(Exception, result)
        if isinstance(result, Exception) and not isinstance(result, RolledBackError):
            raise backend.unavailable(result)
    return None


class Client:
    """Keeps the sessions. Its methods raise `BackendUnavailable`."""

    def __init__(self, backend: Backend, arguments: dict[str, object]) -> None:
        self._arguments = arguments
        self._unavailable, self._timeout = backend.unavailable, backend.timeout
        self._sessions: dict[tuple[int, int], _Session] = {}
        self._events: dict[tuple[int, int], queue.Queue[WatchedEvent]] = {}
        try:
            _Session(arguments)  # Opens nothing, but refuses a wrong option now.
        except KazooException as error:
            raise TypeError(error) from None

    def send(self, requests: Requests) -> list[Any]:
        """The results in order. A node that is missing, or is in the way, gives ``None``."""
        with self._failing():
            return self._send(requests)

    def ask(self, requests: Requests) -> list[Any]:
        """Like `send`, for requests that may be repeated if the session has gone stale."""
        with self._failing():
            try:
                return self._send(requests)
            except (ConnectionLoss, SessionExpiredError):
                return self._send(requests)

    def read_each(
        self, read: Callable[[KazooClient, str], IAsyncResult], paths: Sequence[str]
    ) -> list[Any]:
        """Read nodes from a server that has caught up with the leader."""

        def requests(batch: Sequence[str], client: KazooClient) -> list[IAsyncResult]:
            return [client.sync_async("/"), *(read(client, path) for path in batch)]

        batches = (paths[at : at + BATCH] for at in range(0, len(paths), BATCH))
        return [result for batch in batches for result in self.ask(partial(requests, batch))[1:]]

    def events(self) -> queue.Queue[WatchedEvent]:
        """Where watches report. Kazoo keeps each distinct callback, so there is only one."""
        return self._events.setdefault(sharer(), queue.Queue())

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except NoAuthError as error:
            raise Forbidden(str(self._unavailable(error))) from None
        except (KazooException, TimeoutError) as error:
            raise self._unavailable(error) from None

    def _send(self, requests: Requests) -> list[Any]:
        session = self._sessions.get(sharer()) or self._open()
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
        session = self._sessions.setdefault(sharer(), new)
        if session is new:
            session.client.start_async()
        return session

    def _discard(self, session: _Session) -> None:
        # Another thread may have replaced it already.
        if self._sessions.get(sharer()) is session and (gone := self._sessions.pop(sharer(), None)):
            gone.abandon()

    def _result(self, pending: IAsyncResult) -> Any:
        self._wait(pending)
        with suppress(NoNodeError, NodeExistsError, NotEmptyError):
            return pending.get()

    def _wait(self, event: threading.Event | IAsyncResult) -> None:
        if not event.wait(self._timeout):
            raise TimeoutError(f"no reply within {self._timeout:g} s")
