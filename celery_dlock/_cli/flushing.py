"""Empties waitlists. An entry is removed last, so an interruption loses nothing."""

import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import click
from celery import Celery

from celery_dlock._admin.facts import Waiting
from celery_dlock._admin.survey import Survey, matching
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.results import Results
from celery_dlock._cli import ordered, revoking
from celery_dlock._cli.terminal import say, warn
from celery_dlock._conditions import reservation
from celery_dlock._store import Store
from celery_dlock._waitlist.dispatch import ASIDE, Dispatcher, Wake, waitlist_of
from celery_dlock._waitlist.waiter import Waiter, read
from celery_dlock.backends import Name


class Flush:
    """Works from a snapshot, since a waiter whose key is still held parks again."""

    def __init__(
        self, app: Celery, store: Store, pattern: str, *, revoke: bool, any_broker: bool
    ) -> None:
        self._app, self._store, self._revoke, self._any_broker = app, store, revoke, any_broker
        self._publisher, self._survey = runtime_of(app).publisher, Survey(store)
        #: No worker of the app reads this store, so even an ordered call has to leave it.
        self._is_left_behind = not runtime_of(app).is_own(store)
        self.chosen: list[tuple[Name, str]] = []
        #: How many entries stay, by key and by the broker that they name, if they can be read.
        self._passed: Counter[tuple[str, str | None]] = Counter()
        #: How many have nothing to flush, by key and reason.
        self._spared: Counter[tuple[str, str]] = Counter()
        self._refused = 0
        self._flushed: list[str] = []
        #: The lines that a waiter has left for good.
        self._changed: set[Name] = set()
        seen = set()
        for key in matching(pattern, filter(None, self._survey.lines)):
            for waiter in (*self._survey.waiters(key), *self._survey.entries(Name(key, ASIDE))):
                if waiter.id not in seen:
                    seen.add(waiter.id)
                    self._sort(key, waiter)

    @property
    def left(self) -> int:
        return self._passed.total() + self._refused

    def preview(self) -> None:
        for key, count in Counter(name.key for name, _ in self.chosen).items():
            say(f"Key {key}: {count} waiting")
        for (key, reason), count in self._spared.items():
            say(f"Key {key}: {count} left alone, as {reason}")
        for (key, broker), count in self._passed.items():
            if broker is None:
                warn(f"key {key} has {count} that can't be read: damaged, or from a later release.")
            else:
                warn(
                    f"key {key} has {count} parked from {broker}, but this app's broker is "
                    f"{self._publisher.broker}. If they are this app's, add --any-broker."
                )
        if not (self.chosen or self._passed or self._spared):
            say("No such key has waiters.")

    def run(self) -> None:
        # From the back, or a worker could wake the next call just before it is revoked.
        chosen = self.chosen[::-1] if self._revoke else self.chosen
        try:
            with click.progressbar(chosen, label="Flushing", show_pos=True, file=sys.stderr) as bar:
                for name, entry_id in bar:
                    with _uninterrupted():
                        self._flush(name, entry_id)
        finally:
            verb = "Revoked" if self._revoke else "Sent"
            say(f"{verb} {len(self._flushed)} of {len(self.chosen)}.")
            if self._revoke and self._flushed:
                revoking.tell_monitors(self._app, self._flushed)
        for name in sorted(self._changed):
            self._store.line.wake(name)

    @cached_property
    def _reserved(self) -> dict[str | None, str]:
        """Keys by task id. A call that waits for a need is not in the line of its own key."""
        reservations = ((key, self._survey.reservation(key)) for key in self._survey.leases)
        return {holder.task_id: key for key, holder in reservations if holder}

    def _sort(self, key: str, waiter: Waiting) -> None:
        if reason := self._why_spared(waiter):
            self._spared[key, reason] += 1
        elif waiter.broker and (self._any_broker or waiter.broker in self._publisher.names):
            self.chosen.append((Name(key, waiter.line), waiter.entry))
        else:
            self._passed[key, waiter.broker] += 1

    def _why_spared(self, waiter: Waiting) -> str:
        if waiter.state == "blocking" or waiter.broker == "":
            return "a Lock or a direct call waits in its own process"
        if waiter.state == "running":
            return "an ordered call is in line while it runs"
        keeps_place = (
            waiter.is_ordered and not self._revoke and waiter.broker in self._publisher.names
        )
        if (
            keeps_place
            and not self._is_left_behind
            and ordered.still_is(self._app, str(waiter.task_name))
        ):
            return "an ordered call starts only in its turn"
        return ""

    def _flush(self, name: Name, entry_id: str) -> None:
        # It is read again because it may have been woken since the snapshot.
        for entry in waitlist_of(self._store.backend).find(name, entry_id)[:1]:
            if not (waiter := read(entry, name.key)):
                continue
            if waiter.info.stays:
                self._evict_ordered(name, waiter)
            else:
                self._evict(name, waiter)

    def _evict_ordered(self, name: Name, waiter: Waiter) -> None:
        before = len(self._flushed)
        with ordered.kept_from_starting(self._store, waiter.info) as is_kept:
            if is_kept:
                self._evict(name, waiter)
            if len(self._flushed) > before:
                ordered.remove(self._store, waiter.info)

    def _evict(self, name: Name, waiter: Waiter) -> None:
        info = waiter.info

        def publish(message: bytes, wake: Wake) -> None:
            try:
                if self._revoke:
                    self._end(waiter)
                else:
                    self._publisher.wake(message, wake)
            except ValueError as error:
                self._refused += 1
                warn(f"{info.task_name}[{info.task_id}] can't be flushed: {error}")
                raise
            self._flushed.append(info.task_id)

        Dispatcher(self._store.backend, lambda _: publish).evict(name, waiter.entry, "due")

    def _end(self, waiter: Waiter) -> None:
        info = waiter.info
        revoking.revoke(self._app, waiter)
        if info.stays:
            ordered.mark_done(self._store, waiter, Results(self._app.Task()).marker_lifetime)
        if key := self._reserved.get(info.task_id):
            reservation.end(self._store.backend, key, info.task_id)
        self._changed |= {need.name for need in info.needs}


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
