"""Sends requests to ZooKeeper through kazoo, with a timeout on every wait.

No lease depends on a session. So a client that fails is replaced, not reconnected.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast
from urllib.parse import unquote

from kazoo.client import KazooClient
from kazoo.exceptions import (
    AuthFailedError,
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
from kazoo.hosts import collect_hosts
from kazoo.interfaces import IAsyncResult
from kazoo.protocol.states import WatchedEvent
from kazoo.security import CREATOR_ALL_ACL, OPEN_ACL_UNSAFE

from celery_dlock._base.values import switch
from celery_dlock.backends._connections import sharer
from celery_dlock.backends._contract import Backend
from celery_dlock.backends._urls import malformed
from celery_dlock.backends._zookeeper.session import Session, open_session
from celery_dlock.errors import BackendUnavailable

#: Starts some requests on a client, and returns their pending results.
Requests = Callable[[KazooClient], list[IAsyncResult]]

#: How many reads are sent at once. A few hundred would block in kazoo, with no timeout.
BATCH = 100
#: What the steps of a transaction answer when it has lost a race.
_LOST_RACE = (BadVersionError, NodeExistsError, NoNodeError, NotEmptyError)

_NOT_AUTHORIZED = (
    "Not authorized ({}). Check the user and the password. Nodes that were created with an earlier "
    "password stay closed to a new one until their ACLs are changed"
)
_SWITCHES = ("use_ssl", "verify_certs", "check_hostname", "randomize_hosts", "read_only")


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


def _completed(given: dict[str, object]) -> dict[str, object]:
    """Kazoo takes any text for true, and ignores the files for TLS unless it is turned on."""
    switches = {
        name: switch(name, given[name]) for name in _SWITCHES if given.get(name) is not None
    }
    names_files = any(given.get(name) for name in ("ca", "certfile", "keyfile"))
    return {"use_ssl": names_files} | {n: v for n, v in given.items() if v is not None} | switches


def _forbidden(backend: Backend, error: Exception) -> Forbidden:
    return Forbidden(str(backend.unavailable(_NOT_AUTHORIZED.format(type(error).__name__))))


def failure_in(results: Sequence[object], backend: Backend) -> Exception | None:
    """Why a transaction lost a race, if it did. Raises if it failed for another reason."""
    for result in results:
        if isinstance(result, _LOST_RACE):
            return cast(Exception, result)
        if isinstance(result, NoAuthError):
            raise _forbidden(backend, result)
        if isinstance(result, Exception) and not isinstance(result, RolledBackError):
            raise backend.unavailable(result)
    return None


class Client:
    """Keeps the sessions. Its methods raise `BackendUnavailable`."""

    def __init__(self, backend: Backend, arguments: dict[str, object], chroot: str) -> None:
        self._backend, self._arguments = backend, _completed(arguments)
        self._timeout, self._above_chroot = backend.timeout, chroot.rpartition("/")[0]
        self._sessions: dict[tuple[int, int], Session] = {}
        self._opening: dict[tuple[int, int], threading.Lock] = {}
        self._events: dict[tuple[int, int], queue.Queue[WatchedEvent]] = {}
        try:
            Session(self._arguments, {}, lambda: None)  # Opens nothing, but checks the options.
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

    def ensure(self, path: str) -> None:
        """Create a node and its parents. Those above the chroot are for other applications too."""
        if above := self._above_chroot:
            self.ask(lambda client: [client.ensure_path_async(above, OPEN_ACL_UNSAFE)])
        self.ask(lambda client: [client.ensure_path_async(path)])

    def events(self) -> queue.Queue[WatchedEvent]:
        """Where watches report. Kazoo keeps each distinct callback, so there is only one."""
        return self._events.setdefault(sharer(), queue.Queue())

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (NoAuthError, AuthFailedError) as error:
            raise _forbidden(self._backend, error) from None
        except (KazooException, TimeoutError) as error:
            raise self._backend.unavailable(error) from None

    def _send(self, requests: Requests) -> list[Any]:
        session = self._sessions.get(sharer()) or self._open()
        try:
            if not session.client.connected:
                raise ConnectionLoss("the session has ended")
            return [self._result(pending) for pending in requests(session.client)]
        except (ConnectionLoss, SessionExpiredError, TimeoutError):
            self._discard(session)
            raise

    def _open(self) -> Session:
        asked, opening = time.monotonic(), self._opening.setdefault(sharer(), threading.Lock())
        if not opening.acquire(timeout=self._timeout):
            raise TimeoutError(f"no reply within {self._timeout:g} s")
        try:
            if not (session := self._sessions.get(sharer())):
                left = round(asked + self._timeout - time.monotonic(), 2)
                session = self._sessions[sharer()] = open_session(self._arguments, left)
            return session
        finally:
            opening.release()

    def _discard(self, session: Session) -> None:
        # Another thread may have replaced it already.
        if self._sessions.get(sharer()) is session and (gone := self._sessions.pop(sharer(), None)):
            gone.abandon()

    def _result(self, pending: IAsyncResult) -> Any:
        if not pending.wait(self._timeout):
            raise TimeoutError(f"no reply within {self._timeout:g} s")
        with suppress(NoNodeError, NodeExistsError, NotEmptyError):
            return pending.get()
