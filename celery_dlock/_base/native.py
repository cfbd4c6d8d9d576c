"""The operating system's threads, even where gevent or eventlet has replaced them.

A green thread runs only when the body yields, so it can't be trusted to renew a lease.
"""

import _thread
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def _original(name: str) -> Any:
    if "gevent.monkey" in sys.modules and sys.modules["gevent.monkey"].is_module_patched("_thread"):
        return sys.modules["gevent.monkey"].get_original("_thread", name)
    if "eventlet.patcher" in sys.modules:
        return getattr(sys.modules["eventlet.patcher"].original("_thread"), name)
    return getattr(_thread, name)


#: Never do I/O under one of these: it would stop every greenlet that wants it, and the hub too.
mutex: Callable[[], _thread.LockType] = _original("allocate_lock")
_start_new_thread = _original("start_new_thread")
Local = _original("_local")


def start_thread(run: Callable[[], object]) -> None:
    """Start a thread that does not keep the process alive."""
    _start_new_thread(run, ())


class WakeUp:
    """Wakes one sleeping thread. If none sleeps, the next `wait` returns at once."""

    def __init__(self) -> None:
        self._silent = mutex()
        self._silent.acquire()

    def send(self) -> None:
        with suppress(RuntimeError):
            self._silent.release()

    def wait(self, timeout: float) -> bool:
        return self._silent.acquire(timeout=max(timeout, 0))


class Pool(Generic[T]):
    """Idle connections, never shared between threads or carried across a fork.

    A green socket belongs to the thread that opened it. Put back only a connection that works.
    """

    def __init__(self, connect: Callable[[], T]) -> None:
        self._connect = connect
        self._local = Local()

    def borrow(self) -> T:
        # A parent's connections stay referenced: collecting one could close it for the parent.
        idle: list[T] | None = self._local.__dict__.get(os.getpid())
        return idle.pop() if idle else self._connect()

    def put_back(self, connection: T) -> None:
        self._local.__dict__.setdefault(os.getpid(), []).append(connection)
