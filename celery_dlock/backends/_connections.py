"""A few connections that all threads of a process share, in the order in which they ask.

A server has only so many connections, and a lease must be renewed even if it has none left. So the
connection that acquired a lease stays open, and the thread that renews goes first.

Under gevent or eventlet a socket belongs to the real thread that opened it. Each real thread then
has its own few, and the one that renews must connect before a lease is acquired.

redis-py's pools can do neither. With one of them a lock's cycle also takes 13 to 31% longer
(redis-py 4.5 to 8.2), since they check the socket each time that it is taken.
"""

import _thread
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pkgutil import resolve_name
from typing import Generic, TypeVar
from weakref import WeakSet

from celery_dlock._base.native import Local, mutex

T = TypeVar("T")
_Errors = tuple[type[Exception], ...]

#: How many connections a process opens to one server. Renewal may open one more.
MOST = 4
#: Once the server has refused a further connection, make do with the others for this long.
_PAUSE = 5.0
#: How long renewal waits for an open connection. A full pooler would let a new one wait longer.
_PATIENCE = 0.1
_SEMAPHORES = {"gevent": "gevent.lock:Semaphore", "eventlet": "eventlet.semaphore:Semaphore"}

_goes_first = ContextVar("celery_dlock.goes_first", default=False)


def _socket_library() -> str:
    return socket.socket.__module__.partition(".")[0]


def is_green() -> bool:
    """Whether gevent or eventlet has replaced the threads or the sockets."""
    return _thread.allocate_lock is not mutex or _socket_library() in _SEMAPHORES


def sharer() -> tuple[int, int]:
    """Who may share a connection: the threads of a process, or else the greenlets of a thread."""
    return os.getpid(), threading.get_native_id() if is_green() else 0


def go_first() -> None:
    """From now on, this thread gets a connection before all others that wait for one."""
    _goes_first.set(True)


@contextmanager
def going_first() -> Iterator[None]:
    """The same, for a block."""
    before = _goes_first.set(True)
    try:
        yield
    finally:
        _goes_first.reset(before)


class Borrowed(Generic[T]):
    connection: T
    #: When it was last put back. ``None`` if it is new.
    used: float | None = None

    def __init__(self, pool: "_Pool[T]") -> None:
        self._pool = pool

    def put_back(self) -> None:
        pool = self._pool
        self.used = pool.answered = time.monotonic()
        pool.idle.append(self)
        if pool.line:
            pool.wake()

    def discard(self) -> None:
        """Close it. After a failure, a late reply would otherwise answer the next call."""
        try:
            self._pool.close(self.connection)
        finally:
            self._pool.forget(self)


class _Pool(Generic[T]):
    """Each step is one operation on a collection, so no interruption can leave a mutex locked."""

    def __init__(
        self, connect: Callable[[], T], close: Callable[[T], object], failures: _Errors, most: int
    ) -> None:
        self._connect, self.close, self._failures, self._most = connect, close, failures, most
        self.idle: list[Borrowed[T]] = []
        self.line: deque[threading.Semaphore] = deque()
        #: When a connection was last put back.
        self.answered = 0.0
        # Weak, so that a time limit which strikes between two steps uses up no place for good.
        self._places: WeakSet[Borrowed[T]] = WeakSet()
        self._open: WeakSet[Borrowed[T]] = WeakSet()
        self._full_until = 0.0

    def wait(self, timeout: float) -> Borrowed[T]:
        asked, first = time.monotonic(), _goes_first.get()
        while True:
            borrowed = self._wait_in_line(asked, timeout, first)
            if borrowed in self._open:
                return borrowed
            try:
                borrowed.connection = self._connect()
            except self._failures:
                self._full_until = time.monotonic() + _PAUSE
                self.forget(borrowed)
                if not (self.idle or (self._open and self._left(asked, timeout) > 0)):
                    raise
            except BaseException:
                self.forget(borrowed)
                raise
            else:
                self._open.add(borrowed)
                return borrowed

    def wake(self) -> None:
        with suppress(IndexError):
            self.line[0].release()

    def forget(self, borrowed: Borrowed[T]) -> None:
        self._open.discard(borrowed)
        self._places.discard(borrowed)
        self.wake()

    def _wait_in_line(self, asked: float, timeout: float, first: bool) -> Borrowed[T]:
        """An idle connection, or a place for a new one."""
        turn = resolve_name(_SEMAPHORES.get(_socket_library(), "threading:Semaphore"))(0)
        try:
            (self.line.appendleft if first else self.line.append)(turn)
            while True:
                if self.line[0] is turn:
                    with suppress(IndexError):
                        return self.idle.pop()
                    patient = first and time.monotonic() < asked + _PATIENCE
                    if self._may_open(self._most + first, patient):
                        self._places.add(place := Borrowed(self))
                        return place
                if (left := self._left(asked, timeout)) <= 0:
                    raise TimeoutError(f"all connections stayed busy for {timeout:g} s")
                turn.acquire(timeout=min(left, _PATIENCE if first else timeout))
        finally:
            with suppress(ValueError):
                self.line.remove(turn)
            self.wake()

    def _may_open(self, most: int, patient: bool) -> bool:
        if self._open and (patient or time.monotonic() < self._full_until):
            return False
        return len(self._places) < most

    def _left(self, asked: float, timeout: float) -> float:
        """A long line is no outage, so the wait goes on for as long as the store answers others."""
        return max(asked, self.answered) + timeout - time.monotonic()


class Connections(Generic[T]):
    def __init__(
        self,
        connect: Callable[[], T],
        close: Callable[[T], object],
        failures: _Errors,
        most: int = MOST,
    ) -> None:
        """``connect`` must raise one of ``failures`` if the server takes no further client."""
        self._new_pool = partial(_Pool[T], connect, close, failures, most)
        # A parent's pools stay referenced: collecting a connection could close it for the parent.
        self._of_process: dict[int, _Pool[T]] = {}
        self._of_thread = Local()

    def take(self, timeout: float) -> Borrowed[T]:
        """A connection, to put back or to discard. Raises `TimeoutError` if all stay busy."""
        known, place = self._of_thread.__dict__, (os.getpid(), socket.socket)
        pool: _Pool[T] | None = known.get(place)
        if pool is None:
            pool = self._new_pool()
            if not is_green():
                pool = self._of_process.setdefault(os.getpid(), pool)
            known[place] = pool
        if not pool.line:
            try:
                return pool.idle.pop()
            except IndexError:
                pass
        return pool.wait(timeout)

    @contextmanager
    def borrow(self, timeout: float) -> Iterator[Borrowed[T]]:
        """Use a connection. If the block raises, the connection is closed."""
        borrowed = self.take(timeout)
        try:
            yield borrowed
        except BaseException:
            borrowed.discard()
            raise
        borrowed.put_back()
