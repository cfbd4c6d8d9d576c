"""Takes waiting calls out of the store.

Each first leaves its line, so that no worker wakes it, and is removed only once it has been sent or
revoked. If the command is killed in between, the sweep sends it to a worker, perhaps again.
"""

import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import time

from celery_dlock._admin.facts import Waiting
from celery_dlock._admin.lists import keys_of
from celery_dlock._admin.survey import Survey
from celery_dlock._admission import changes, transitions
from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.couriers import Wake
from celery_dlock._admission.transitions import Move
from celery_dlock._admission.waiter import UNSTAMPED, Waiter
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._celery.results import Results
from celery_dlock._cli import revoking
from celery_dlock._cli.choosing import Choice, Unstarted
from celery_dlock._cli.job import Job, Planned, Words
from celery_dlock._cli.terminal import say, warn
from celery_dlock._conditions import reservation
from celery_dlock._core import markers
from celery_dlock._core.header import Header
from celery_dlock.backends import Claim
from celery_dlock.backends._step import Batch
from celery_dlock.errors import BackendUnavailable

#: How long the sweep leaves a waiter to this command.
_PATIENCE = 30.0
_SENDING = Words("Send", "Flushing", "Sent", "flushed", "and are still parked")
_REVOKING = _SENDING._replace(question="Revoke", done="Revoked")


class Flush(Job):
    """Works from a snapshot, since a waiter whose key is still held parks again."""

    #: Few, since all of them are sent again if the command is killed before it removes them.
    at_once = 10

    def __init__(self, survey: Survey, choice: Choice, *, revoke: bool, any_broker: bool) -> None:
        super().__init__(survey, _REVOKING if revoke else _SENDING)
        self._is_ours = survey.is_ours
        self._revoke, self._publisher = revoke, runtime_of(survey.app).publisher
        self._counts: Counter[str] = Counter()
        #: How many entries stay, by key and by the broker that they name, if they can be read.
        self._passed: Counter[tuple[str, str | None]] = Counter()
        #: How many have nothing to flush, by key and reason.
        self._spared: Counter[tuple[str, str]] = Counter()
        #: The revoked calls whose reservations are yet to be ended.
        self._reserved: list[Waiter] = []
        for who in choice.among(survey):
            key = next(iter(choice.keys(keys_of(who))), str(who.task_name))
            if reason := self._why_spared(who):
                self._spared[key, reason] += 1
            elif who.stored and (any_broker or survey.is_ours(who.broker)):
                self._chosen.append(who.stored)
                self._counts[key] += 1
            else:
                self._passed[key, who.broker] += 1
        for key in choice.keys(survey.in_use) if choice.queue is choice.task is None else ():
            entries = (*survey.waiters(key), *survey.aside(key))
            self._passed.update((key, None) for each in entries if not each.stored)
        self._left = self._passed.total()
        if revoke:  # From the back, or a worker could wake the next call just before it is revoked.
            self._chosen.reverse()
        elif any(waiter.is_ordered for waiter in self._chosen):
            self.at_once = 1  # Else one that is tried again would be passed by those behind it.

    def _preview(self) -> None:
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
        if not (self._chosen or self._passed or self._spared):
            say("No such key has waiters.")

    def _report(self) -> None:
        super()._report()
        if self._revoke and self._done:
            revoking.tell_monitors(self._app, self._done)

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

    def _plan(self, known: Waiter, call: Unstarted) -> Move | None:
        waiter, _ = call.waiter, call.message  # A damaged message raises, and stays in its line.
        if waiter.turn and not (known.turn or self._revoke):
            return None  # It has been sent meanwhile.
        reason = "revoked" if self._revoke else waiter.reason or "due"
        move = transitions.dismissal(waiter, reason, *call.guards, again_in=_PATIENCE)
        return move._replace(batch=self._marking(move.batch, call, markers.ending(_PATIENCE)))

    def _carry_out(self, plans: Sequence[Planned]) -> Sequence[int]:
        with _uninterrupted() as presses:
            stamps, _ = self._ask([move.batch for _, move in plans])
            out = [(plan, stamp) for plan, stamp in zip(plans, stamps, strict=True) if stamp]
            ends = [self._putting_back(*each) for each in out]  # Unless it gets to be flushed.
            try:
                for index, (plan, _) in enumerate(out):
                    if not presses:
                        with self._refusing(plan.call.waiter):
                            ends[index] = self._flush(plan)
            except BaseException:
                with suppress(BackendUnavailable):
                    self._end(ends)
                raise
            self._end(ends)
        return stamps

    def _end(self, ends: Sequence[list[Batch]]) -> None:
        self._ask([batch for end in ends for batch in end])
        while self._reserved:
            waiter = self._reserved.pop()
            reservation.end(self._store.backend, waiter.home.key, waiter.task_id)

    def _putting_back(self, plan: Planned, stamp: int) -> list[Batch]:
        back = transitions.reversal(plan.move, stamp).batch
        return [self._marking(back, plan.call, markers.withdrawn())]

    def _flush(self, plan: Planned) -> list[Batch]:
        """Send or revoke a call that has left its line. Returns the batches that remove it."""
        call, waiter, away = plan.call, plan.call.waiter, plan.move.after
        assert away
        removal = [transitions.removal(away).batch]
        if not self._revoke:
            self._send(away, call.message)
            self._done.append(waiter.task_id)
            return removal
        revoking.revoke(self._app, waiter, message := call.message)
        self._done.append(waiter.task_id)
        self._changed |= {*waiter.lines, *changes.lines_freed_by(waiter)}
        if Header.read(message.headers, waiter.task_id).reserved:
            self._reserved.append(waiter)
        done = markers.done(Results(self._app.Task()).marker_lifetime + changes.LONGEST_STAY)
        return [self._marking(Batch(), call, done), *removal]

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
def _uninterrupted() -> Iterator[Sequence[int]]:
    """Put off Ctrl-C, which could leave a waiter both sent and parked, or revoked and parked."""
    presses: list[int] = []

    def note(number: int, frame: object) -> None:
        if presses:  # The step hangs, and the operator insists.
            raise KeyboardInterrupt
        presses.append(number)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, before)
    if presses:
        raise KeyboardInterrupt
