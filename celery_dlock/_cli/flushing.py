"""Empties waitlists. An entry is removed last, so an interruption loses nothing."""

import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import click
from celery import Celery

from celery_dlock._admin import survey
from celery_dlock._celery.app import runtime_of
from celery_dlock._cli import revoking
from celery_dlock._cli.terminal import say, warn
from celery_dlock._conditions import reservation
from celery_dlock._waitlist.dispatch import Dispatcher, Wake
from celery_dlock._waitlist.waiter import Waiter, read
from celery_dlock.backends import Backend, Name


class Flush:
    """Works from a snapshot, since a waiter whose key is still held parks again."""

    def __init__(
        self, app: Celery, backend: Backend, pattern: str, *, revoke: bool, any_broker: bool
    ) -> None:
        self._app, self._backend, self._revoke = app, backend, revoke
        self._publisher = runtime_of(app).publisher
        self.chosen: list[tuple[Name, str]] = []
        #: How many entries stay, by key and by the broker that they name, if they can be read.
        self._passed: Counter[tuple[str, str | None]] = Counter()
        self._refused = 0
        self._flushed: list[str] = []
        for name in survey.waitlists(backend, pattern):
            for parked in survey.parked(backend, name):
                if parked.broker and (any_broker or parked.broker in self._publisher.names):
                    self.chosen.append((name, parked.entry))
                else:
                    self._passed[name.key, parked.broker] += 1

    @property
    def left(self) -> int:
        return self._passed.total() + self._refused

    def preview(self) -> None:
        for key, count in Counter(name.key for name, _ in self.chosen).items():
            say(f"Key {key}: {count} waiting")
        for (key, broker), count in self._passed.items():
            if broker is None:
                warn(f"key {key} has {count} that can't be read: damaged, or from a later release.")
            else:
                warn(
                    f"key {key} has {count} parked from {broker}, but this app's broker is "
                    f"{self._publisher.broker}. If they are this app's, add --any-broker."
                )
        if not (self.chosen or self._passed):
            say("No such key has waiters.")

    def run(self) -> None:
        try:
            with click.progressbar(
                self.chosen, label="Flushing", show_pos=True, file=sys.stderr
            ) as bar:
                for name, entry_id in bar:
                    with _uninterrupted():
                        self._flush(name, entry_id)
        finally:
            verb = "Revoked" if self._revoke else "Sent"
            say(f"{verb} {len(self._flushed)} of {len(self.chosen)}.")
            if self._revoke and self._flushed:
                revoking.tell_monitors(self._app, self._flushed)

    def _flush(self, name: Name, entry_id: str) -> None:
        assert self._backend.waitlist is not None
        # It is read again because it may have been woken since the snapshot.
        for waiter in filter(None, map(read, self._backend.waitlist.find(name, entry_id))):
            self._evict(name, waiter)

    def _evict(self, name: Name, waiter: Waiter) -> None:
        info = waiter.info

        def publish(message: bytes, wake: Wake) -> None:
            try:
                if self._revoke:
                    revoking.revoke(self._app, waiter)
                    reservation.end(self._backend, name.key, info.task_id)
                else:
                    self._publisher.wake(message, wake)
            except ValueError as error:
                self._refused += 1
                warn(f"{info.task_name}[{info.task_id}] can't be flushed: {error}")
                raise
            self._flushed.append(info.task_id)

        Dispatcher(self._backend, lambda _: publish).evict(name, waiter.entry, "due")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, which could leave a waiter both sent and parked, or revoked and parked."""
    presses: list[int] = []

    def note(number: int, frame: object) -> None:
        if presses:  # The step hangs, and the operator insists.
            raise KeyboardInterrupt
        presses.append(number)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if presses:
        raise KeyboardInterrupt
