"""The few threads in which a process's coroutines talk to one store."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Backend
from celery_dlock.errors import BackendUnavailable

T = TypeVar("T")
_THREADS = 8
#: How many threads may sleep until a wake-up. Further waiters poll.
_LISTENERS = 8
#: A request is not made if it has queued for this long, behind one that the store did not answer.
_PATIENCE = 1.0


def _fail(outage: Exception) -> NoReturn:
    raise BackendUnavailable(*outage.args)


class Requests:
    """Each store has its own, so a silent one holds up no other."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "celery_dlock")
        self._listeners = ThreadPoolExecutor(_LISTENERS, "celery_dlock listener")
        self._free_listeners = threading.Semaphore(_LISTENERS)
        #: When a request last failed, and why.
        self._outage: tuple[float, Exception] | None = None

    async def make(self, request: Callable[[], T]) -> T:
        await finished(answer := self.submit(request))
        return answer.result()

    def submit(
        self, request: Callable[[], T], instead: Callable[[Exception], T] = _fail
    ) -> Future[T]:
        """``instead`` is called if the store is away. It must make no request."""
        run = partial(contextvars.copy_context().run, self._run, request, instead, time.monotonic())
        return self._threads.submit(run)

    def listen(self, sleep: Callable[[], object]) -> Future[object] | None:
        """``None`` if no thread is free."""
        if not self._free_listeners.acquire(blocking=False):
            return None
        ended = self._listeners.submit(sleep)
        ended.add_done_callback(lambda _: self._free_listeners.release())
        return ended

    def _run(self, request: Callable[[], T], instead: Callable[[Exception], T], asked: float) -> T:
        if (outage := self._outage) and outage[0] > asked + _PATIENCE:
            return instead(outage[1])
        try:
            answer = request()
        except BackendUnavailable as error:
            self._outage = time.monotonic(), error
            raise
        if isinstance(answer, BackendUnavailable):  # A release returns its error.
            self._outage = time.monotonic(), answer
        return answer


class _Inline(Requests):
    """For the fixture's store, which answers at once. With no threads, a test repeats exactly."""

    def submit(
        self, request: Callable[[], T], instead: Callable[[Exception], T] = _fail
    ) -> Future[T]:
        answer: Future[T] = Future()
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)
        return answer


def requests_for(backend: str | Backend | None) -> Requests:
    if runtime.overrides:
        return runtime.per_process("", _Inline)
    return runtime.per_process(str(backend), Requests)


async def finished(future: Future[Any], timeout: float | None = None) -> None:
    """Wait for a thread's work. Cancelling this wait does not cancel the work."""
    if not future.done():
        event = asyncio.Event()
        when_done(future, event.set)
        await set_within(event, timeout)


async def set_within(event: asyncio.Event, timeout: float | None) -> None:
    """Not with `asyncio.wait_for`, which can swallow a cancellation before Python 3.12."""
    timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()


def when_done(future: Future[Any], callback: Callable[[], object]) -> None:
    """Call it in this loop."""
    loop = asyncio.get_running_loop()

    def call(_: object) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(callback)

    future.add_done_callback(call)
