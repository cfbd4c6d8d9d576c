"""A connection pool for each thread, with a limit on how many its greenlets use at once."""

import _thread
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from celery_dlock._native import Pool, mutex

T = TypeVar("T")

#: A thousand greenlets with a connection each would use up what a server allows.
MOST = 8


def sharer() -> tuple[int, int]:
    """Who may share a connection that a background thread reads: the threads of a process.

    Under gevent or eventlet that reader is a greenlet, which runs only in its own thread. Each
    thread then has its own connection.
    """
    green = _thread.allocate_lock is not mutex
    return os.getpid(), threading.get_native_id() if green else 0


class Connections(Generic[T]):
    def __init__(self, connect: Callable[[], T], close: Callable[[T], object]) -> None:
        self._idle = Pool(connect)
        self._close = close
        self._semaphores = Pool(lambda: threading.Semaphore(MOST))

    @contextmanager
    def borrow(self, timeout: float) -> Iterator[T]:
        """Use a connection. If the block raises, the connection is closed.

        Raises `TimeoutError` if all connections stay busy.
        """
        semaphore = self._semaphores.borrow()
        self._semaphores.put_back(semaphore)  # At once, so the thread's greenlets all share it.
        if not semaphore.acquire(timeout=timeout):
            raise TimeoutError(f"all {MOST} connections stayed busy for {timeout:g} s")
        try:
            connection = self._idle.borrow()
            try:
                yield connection
            except BaseException:
                self._close(connection)  # Otherwise a late reply would answer the next call.
                raise
            self._idle.put_back(connection)
        finally:
            semaphore.release()
