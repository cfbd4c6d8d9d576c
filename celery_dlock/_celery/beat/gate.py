"""Decides whether this beat sends a tick that is due, and sends it.

A beat reads the entry's record. If that has the tick, there is nothing to do. Otherwise:

    acquire the key ──► record "unconfirmed" ──► publish ──► record "confirmed" ──► release

If it dies on the way, its key expires, and another beat sends the unconfirmed tick with the same
task id. No one can tell whether the first message left, so a tick at a set time is never lost
and may be repeated. An interval's tick is recorded as confirmed before it is published, so it is
never repeated and may be lost.

The key is renewed, so a beat that waits for a slow broker keeps its tick.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.waiter import Waiter
from celery_dlock._base.values import LONGEST
from celery_dlock._celery.beat import record
from celery_dlock._celery.beat.entries import Entry
from celery_dlock._celery.beat.record import Record, Tick
from celery_dlock._core.events import Event
from celery_dlock._core.holders import Busy, Caller
from celery_dlock._core.ids import token
from celery_dlock._core.needs import Need
from celery_dlock._leases.lease import Lease
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim
from celery_dlock.errors import BackendUnavailable

#: The TTL of the key, in seconds.
TTL = 10.0
#: How soon a tick that waits is looked at again.
POLL = 0.5
#: After an outage of the store, the beat that sent a tick has this long to confirm it.
GRACE = 2.0
#: A time that is further ahead of this beat's clock is taken to be from a broken clock.
_FURTHEST_AHEAD = 300.0
#: A beat that starts sends a tick at a set time that no beat has sent, if it is this recent.
_CATCH_UP = 300.0
#: Only the sender of a one-off saves its run, unless this long passes. A second save could land
#: after the entry was disabled, and django-celery-beat would then skip it when it is enabled again.
_SAVING = 60.0
#: A record is kept for this long after the next tick is due.
_KEPT = 7 * 86400.0
#: The longest gap in a crontab is from one 29 February to the next.
_LONGEST_GAP = 4 * LONGEST


class Settled(NamedTuple):
    """This beat or another has sent every tick up to ``moment``."""

    moment: float


class Wait(NamedTuple):
    seconds: float


class Message(Protocol):
    """A tick's message, ready to be published."""

    #: ``None`` if only the task can choose it.
    task_id: str | None

    def publish(self, task_id: str | None, tick: Tick, on_id: Callable[[str], None]) -> bool:
        """False if it is worth another try. ``on_id`` hears of an id that the task has chosen."""


@dataclass
class _Attempt:
    """This beat's latest try to send an entry's tick."""

    tick: Tick
    message: Caller
    #: The last that it gave the record. A write that had no answer may have been made.
    versions: deque[str] = field(default_factory=lambda: deque(maxlen=8))
    published: bool = False


class Gate:
    def __init__(self, store: Store, deadline: float | None) -> None:
        """``deadline`` is Celery's ``beat_cron_starting_deadline``."""
        self._store, self._deadline = store, deadline
        self._attempts: dict[str, _Attempt] = {}
        #: By key: the ``sending`` of another beat's unconfirmed tick, and when we first saw it.
        self._watched: dict[str, tuple[str, float]] = {}
        #: By key: the ``sending`` of the last tick that we sent, or reported as a conflict.
        self._reported: dict[str, str] = {}
        self._failing: set[str] = set()

    def settle(self, entry: Entry, message: Callable[[], Message]) -> Settled | Wait:
        """For an entry that is due by this beat's own reckoning."""
        try:
            verdict = self._settle(entry, message)
        except BackendUnavailable as error:
            self._on_outage(entry, error)
            return Wait(POLL)
        self._failing.discard(entry.key)
        return verdict

    def catch_up(self, entry: Entry) -> bool:
        """Let a beat that starts go on from the record. False if the store did not answer."""
        try:
            last = record.read(self._store, entry.key)
        except BackendUnavailable as error:
            self._on_outage(entry, error)
            return False
        if last is None or last.tick.schedule != entry.schedule:
            return True
        if last.tick.unconfirmed:
            entry.rewind(last.tick.after)
        elif entry.interval is not None:
            entry.rewind(entry.now - last.age)
        else:
            entry.rewind(max(last.tick.at, entry.now - _CATCH_UP))
        return True

    def forget(self, key: str) -> None:
        for by_key in self._attempts, self._watched, self._reported:
            by_key.pop(key, None)
        self._failing.discard(key)

    def _settle(self, entry: Entry, message: Callable[[], Message]) -> Settled | Wait:
        last = record.read(self._store, entry.key)
        mine = self._attempts.get(entry.key)
        mine = mine if last and mine and last.version in mine.versions else None
        if last and mine:
            if not mine.published:
                return self._send_again(entry, last, mine, message())
            if last.tick.unconfirmed:
                self._write(entry.key, mine, last.version, unconfirmed=False)
                return Wait(0)
        if last and last.tick.unconfirmed and not self._is_too_late(entry, last):
            if self._watched_for(last) < GRACE:
                return Wait(POLL)
            attempt = _Attempt(last.tick, Caller(entry.task, last.sender.task_id))
            return self._send_again(entry, last, attempt, message())
        if last and (verdict := _already_sent(entry, last, by_us=bool(mine))):
            self._report(entry, last)
            return verdict
        ready = message()
        attempt = _Attempt(_new_tick(entry), Caller(entry.task, ready.task_id))
        wait = self._send(entry, last.version if last else "", attempt, ready)
        return wait or Settled(attempt.tick.at)

    def _send_again(self, entry: Entry, last: Record, attempt: _Attempt, message: Message) -> Wait:
        """The entry is not settled by this, since a later tick may have fallen due."""
        return self._send(entry, last.version, attempt, message) or Wait(0)

    def _send(self, entry: Entry, version: str, attempt: _Attempt, message: Message) -> Wait | None:
        caller, locker = attempt.message, self._store.locker
        claim = Claim(token(), max(TTL, self._store.capabilities.min_ttl), caller.info())
        need = Need(entry.key)
        held = locker.acquire(Request(Waiter("", need.name, (need,), TTL), claim, Place()), caller)
        if isinstance(held, Busy):
            return Wait(POLL)
        try:
            self._attempts[entry.key] = attempt
            may_repeat = entry.interval is None or entry.is_one_off
            if not self._write(entry.key, attempt, version, unconfirmed=may_repeat):
                return Wait(0)  # Another beat has been here since we read the record.
            return self._publish(entry.key, attempt, message)
        finally:
            locker.release(Lease(held, [need]))

    def _publish(self, key: str, attempt: _Attempt, message: Message) -> Wait | None:
        version = attempt.versions[-1]

        def note_id(task_id: str) -> None:
            nonlocal version
            attempt.message = attempt.message._replace(task_id=task_id)
            with suppress(BackendUnavailable):
                self._write(key, attempt, version, unconfirmed=True)
                version = attempt.versions[-1]

        attempt.published = message.publish(attempt.message.task_id, attempt.tick, note_id)
        if not attempt.published:
            self._write(key, attempt, version, unconfirmed=True)
            return Wait(2 * GRACE)  # Time for a beat that can reach the broker to take over.
        self._reported[key] = attempt.tick.sending
        if attempt.tick.unconfirmed and not self._write(key, attempt, version, unconfirmed=False):
            return Wait(0)
        return None

    def _write(self, key: str, attempt: _Attempt, replacing: str, unconfirmed: bool) -> bool:
        attempt.tick = attempt.tick._replace(unconfirmed=unconfirmed)
        attempt.versions.append(version := token())
        return record.write(
            self._store, key, attempt.tick, attempt.message, version=version, replacing=replacing
        )

    def _is_too_late(self, entry: Entry, last: Record) -> bool:
        return self._deadline is not None and entry.is_crontab and last.age > self._deadline

    def _watched_for(self, last: Record) -> float:
        now = self._store.clock.now()
        if self._watched.get(last.key, (None,))[0] != last.tick.sending:
            self._watched[last.key] = last.tick.sending, now
        return now - self._watched[last.key][1]

    def _report(self, entry: Entry, last: Record) -> None:
        if self._reported.get(entry.key) != last.tick.sending:
            self._reported[entry.key] = last.tick.sending
            holder = last.sender
            self._store.events.emit(
                Event("conflict", entry.key, entry.task, None, 0, "skipped", holder, str(last))
            )

    def _on_outage(self, entry: Entry, error: BackendUnavailable) -> None:
        self._watched.pop(entry.key, None)
        if entry.key not in self._failing:
            self._failing.add(entry.key)
            reason = f"the ticks of {entry.name!r} wait until the store answers: {error}"
            self._store.events.emit(Event("backend_error", entry.key, entry.task, reason=reason))


def _already_sent(entry: Entry, last: Record, by_us: bool) -> Settled | Wait | None:
    """``None`` if a tick has fallen due since the recorded one."""
    now, unchanged = entry.now, last.tick.schedule == entry.schedule
    if entry.is_one_off and not unchanged:
        return None
    if entry.is_one_off:
        return Settled(now) if by_us or last.age >= _SAVING else Wait(_SAVING - last.age)
    if (interval := entry.interval) is not None:
        return Wait(interval - last.age) if last.age < interval else None
    if entry.ignores_last_run:
        left = entry.until_next - last.age
        return Wait(left) if unchanged and left > 0 else None
    sent = now - last.age
    if last.tick.at < sent + _FURTHEST_AHEAD:
        sent = last.tick.at  # By its sender's clock it is after the tick, whatever ours says.
    return None if entry.is_due_after(sent) else Settled(now)


def _new_tick(entry: Entry) -> Tick:
    lifetime = min(entry.until_next, _LONGEST_GAP) + _KEPT
    return Tick(entry.name, entry.schedule, entry.now, entry.last_run, token(), lifetime=lifetime)
