"""Passes a store's notifications on to the listeners of this process.

However many listen, a process has one subscription to all notifications under its prefix. A thread
reads it, and ends soon after the last listener has left.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from celery_dlock.backends._connections import sharer
from celery_dlock.errors import BackendUnavailable

Sleep = Callable[[float], object]

#: The longest sleep where notifications don't work.
_POLL = 0.05
#: How long one read waits. The thread ends after such a read if no one listens.
_READ = 5.0
#: A connection can die in silence, and permissions can change. So subscribe anew this often.
RESUBSCRIBE = 60.0
_BUCKETS = 1024


class Refused(Exception):
    """The store works, but this client can't get notifications from it."""


class Subscription(Protocol):
    """It is in force once it is made. Making it and reading it raise `BackendUnavailable`."""

    def read(self, timeout: float) -> Iterable[str]:
        """Wait for notifications, and return their topics."""

    def close(self) -> None: ...


class Listeners:
    """Who listens for which topic. Each step is one operation on a dict, so it needs no mutex."""

    def __init__(self) -> None:
        self._topics: dict[threading.Event, str] = {}
        #: The same by a hash of the topic, so that a notification does not go through them all.
        self._buckets: dict[int, dict[threading.Event, str]] = {}

    def __bool__(self) -> bool:
        return bool(self._topics)

    @contextmanager
    def listen(self, topic: str) -> Iterator[Sleep]:
        notified = threading.Event()

        def sleep(seconds: float) -> None:
            if notified.wait(min(seconds, threading.TIMEOUT_MAX)):
                notified.clear()

        bucket = self._buckets.setdefault(hash(topic) % _BUCKETS, {})
        self._topics[notified] = bucket[notified] = topic
        try:
            yield sleep
        finally:
            del self._topics[notified], bucket[notified]

    def wake(self, topics: Iterable[str] | None = None) -> None:
        """Wake those who listen for these topics, or else all."""
        for topic in set(self._topics.copy().values()) if topics is None else topics:
            for notified, its in self._buckets.get(hash(topic) % _BUCKETS, {}).copy().items():
                if its == topic:
                    notified.set()


class WakeUps:
    def __init__(self, subscribe: Callable[[], Subscription]) -> None:
        self._subscribe = subscribe
        self._readers: dict[tuple[int, int], _Reader] = {}

    def listen(self, topic: str) -> AbstractContextManager[Sleep]:
        return self._readers.setdefault(sharer(), _Reader(self._subscribe)).listen(topic)


class _Reader:
    def __init__(self, subscribe: Callable[[], Subscription]) -> None:
        self._subscribe = subscribe
        self._listeners = Listeners()
        self._running = threading.Lock()
        self._pid = os.getpid()
        self._refused_until = 0.0
        #: Why the last attempt to subscribe failed.
        self._failure = ""

    @contextmanager
    def listen(self, topic: str) -> Iterator[Sleep]:
        with self._listeners.listen(topic) as wait:

            def sleep(seconds: float) -> None:
                if time.monotonic() < self._refused_until:
                    time.sleep(max(min(seconds, _POLL), 0))
                    return
                self._start()
                wait(seconds)
                if failure := self._failure:
                    raise BackendUnavailable(failure)

            yield sleep

    def _start(self) -> None:
        if self._running.acquire(blocking=False):
            self._failure = ""
            threading.Thread(target=self._run, name="dlock-wake-ups", daemon=True).start()

    def _run(self) -> None:
        try:
            self._read(self._subscribe())
        except Refused:
            self._refused_until = time.monotonic() + RESUBSCRIBE
        except BackendUnavailable as error:
            self._failure = str(error)
        finally:
            self._running.release()
            self._listeners.wake()  # The next one to sleep starts another thread.

    def _read(self, subscription: Subscription) -> None:
        self._listeners.wake()  # They may have missed a notification before now.
        ends = time.monotonic() + RESUBSCRIBE
        try:
            # A greenlet lives on in a forked child, where the connection is the parent's.
            while self._pid == os.getpid() and time.monotonic() < ends:
                self._listeners.wake(subscription.read(_READ))
                if not self._listeners:
                    break
        except BackendUnavailable:
            time.sleep(_POLL)  # Only a failure to subscribe again is an outage.
        finally:
            if self._pid == os.getpid():
                subscription.close()
