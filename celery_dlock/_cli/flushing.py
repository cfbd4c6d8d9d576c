"""Takes waiting calls out of the store.

Each first leaves its line, so that no worker wakes it, and is removed only once it has been sent or
revoked. If the command is killed in between, the sweep sends it to a worker.
"""

import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import time

import click

from celery_dlock._admin.facts import Waiting
from celery_dlock._admin.lists import keys_of
from celery_dlock._admin.survey import Survey
from celery_dlock._admission import changes, transitions
from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.couriers import Wake
from celery_dlock._admission.waiter import UNSTAMPED, Waiter
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._celery.results import Results
from celery_dlock._cli import revoking
from celery_dlock._cli.choosing import TRIES, Choice, Unstarted, read_again
from celery_dlock._cli.terminal import say, warn
from celery_dlock._conditions import reservation
from celery_dlock._core import markers
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._step import Batch
from celery_dlock.errors import BackendUnavailable

#: How long the sweep leaves a waiter to this command.
_PATIENCE = 30.0


class Flush:
    """Works from a snapshot, since a waiter whose key is still held parks again."""

    def __init__(self, survey: Survey, choice: Choice, *, revoke: bool, any_broker: bool) -> None:
        self._app, self._store, self._is_ours = survey.app, survey.store, survey.is_ours
        self._revoke, self._publisher = revoke, runtime_of(survey.app).publisher
        self.chosen: list[Waiter] = []
        self._counts: Counter[str] = Counter()
        #: How many entries stay, by key and by the broker that they name, if they can be read.
        self._passed: Counter[tuple[str, str | None]] = Counter()
        #: How many have nothing to flush, by key and reason.
        self._spared: Counter[tuple[str, str]] = Counter()
        self._refused = 0
        self._flushed: list[str] = []
        self._changed: set[Name] = set()
        for who in choice.among(survey):
            key = next(iter(choice.keys(keys_of(who))), str(who.task_name))
            if reason := self._why_spared(who):
                self._spared[key, reason] += 1
            elif who.stored and (any_broker or survey.is_ours(who.broker)):
                self.chosen.append(who.stored)
                self._counts[key] += 1
            else:
                self._passed[key, who.broker] += 1
        for key in choice.keys(survey.in_use) if choice.queue is choice.task is None else ():
            entries = (*survey.waiters(key), *survey.aside(key))
            self._passed.update((key, None) for each in entries if not each.stored)

    @property
    def left(self) -> int:
        return self._passed.total() + self._refused

    def preview(self) -> None:
        for key, count in self._counts.items():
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
                for waiter in bar:
                    with _uninterrupted():
                        self._flush(waiter)
        finally:
            verb = "Revoked" if self._revoke else "Sent"
            say(f"{verb} {len(self._flushed)} of {len(self.chosen)}.")
            if self._revoke and self._flushed:
                revoking.tell_monitors(self._app, self._flushed)
        for line in sorted(self._changed):
            self._store.gate.lines.try_to_advance([line])

    def _why_spared(self, who: Waiting) -> str:
        if who.stored and who.stored.listener:
            return "a Lock or a direct call waits in its own process"
        if who.state == "running":
            return "a call that has started runs to its end"
        is_served = self._is_ours(who.broker) and runtime_of(self._app).is_own(self._store)
        if self._revoke or not is_served or who.state == "away":
            return ""
        if who.is_ordered and self._is_still_ordered(str(who.task_name)):
            return "an ordered call starts only in its turn"
        return "a woken call has been sent already" if who.state == "woken" else ""

    def _is_still_ordered(self, task_name: str) -> bool:
        """A task that this app lacks is taken to be."""
        task = self._app.tasks.get(task_name)
        return task is None or (is_locked(task) and locking_of(task).options.ordered)

    def _flush(self, known: Waiter) -> None:
        try:
            for _ in range(TRIES):
                if not (call := read_again(self._store, known)):
                    return
                is_sent_meanwhile = call.waiter.turn and not (known.turn or self._revoke)
                if is_sent_meanwhile or self._take_out(call):
                    return
            raise ValueError("workers kept changing it")
        except ValueError as error:
            self._refused += 1
            warn(f"{known.task_name}[{known.task_id}] can't be flushed: {error}")

    def _take_out(self, call: Unstarted) -> bool:
        """Returns false if the waiter has changed since it was read."""
        waiter, message, ask = call.waiter, call.message, self._store.gate.lines.link.ask
        reason = "revoked" if self._revoke else waiter.reason or "due"
        move = transitions.dismissal(waiter, reason, *call.guards, again_in=_PATIENCE)
        (stamp,), _ = ask([self._marking(move.batch, call, markers.ending(_PATIENCE))])
        if not (stamp and (away := move.after)):
            return False
        try:
            if self._revoke:
                revoking.revoke(self._app, waiter, message)
            else:
                self._send(away, message)
        except BaseException:
            back = transitions.reversal(move, stamp).batch
            with suppress(BackendUnavailable):
                ask([self._marking(back, call, markers.withdrawn())])
            raise
        self._flushed.append(waiter.task_id)
        done = markers.done(Results(self._app.Task()).marker_lifetime + changes.LONGEST_STAY)
        ask([self._marking(Batch(), call, done), transitions.removal(away).batch])
        if self._revoke:
            reservation.end(self._store.backend, waiter.home.key, waiter.task_id)
            self._changed |= {*waiter.lines, *changes.lines_freed_by(waiter)}
        return True

    def _send(self, waiter: Waiter, message: StoredMessage) -> None:
        """Ordered calls go from an old store to the app's own, since a broker could swap them."""
        of_app = runtime_of(self._app)
        if not waiter.is_ordered or of_app.is_own(self._store):
            wake = Wake.of(waiter)._replace(waiter="")
            self._publisher.publish(message.amended(**wake._asdict()))
            return
        (own := of_app.store_elsewhere(None, None)).check_waitlist("lock_ordered")
        anew = waiter._replace(rank=UNSTAMPED, reason="", broker=self._publisher.broker)
        request, due_in = Request(anew, Claim("", 0), Place()), changes.stay_seconds(anew, time())
        own.gate.park(request, message.pack().decode(), due_in, always=True)

    def _marking(self, batch: Batch, call: Unstarted, marker: Claim) -> Batch:
        """A revoked call's message may be in the broker. A worker drops it on seeing the marker."""
        if not (self._revoke and call.is_sent):
            return batch
        return batch._replace(changes=[*batch.changes, *changes.marked(call.marker, marker)])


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
