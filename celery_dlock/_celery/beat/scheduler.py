"""Puts the gate into a scheduler of any class.

A tick is sent while the scheduler asks whether it is due, and the answer is yes only once some
beat has sent it. So the scheduler never saves a ``last_run_at`` that is past an unsent tick.
"""

from collections import deque
from functools import cached_property, partial
from typing import Any, cast

from celery.beat import ScheduleEntry, Scheduler
from kombu import Producer

from celery_dlock._celery.app import find_store
from celery_dlock._celery.beat.entries import Entry
from celery_dlock._celery.beat.gate import POLL, Gate, Settled, Wait
from celery_dlock._celery.beat.message import Apply, TickMessage
from celery_dlock._celery.internals import beat as internals
from celery_dlock._process.runtime import runtime
from celery_dlock.errors import ConfigurationError

#: Celery takes 10 ms off each sleep, and does not sleep if that leaves nothing.
_SHORTEST_WAIT = 0.02


def install(scheduler: Scheduler) -> None:
    """Beat has made its scheduler by now, so the object gets a subclass of its own class."""
    if not isinstance(scheduler, _Deduplicating):
        own = type(scheduler)
        members = {"__module__": own.__module__, "_dlock": _State(scheduler)}
        scheduler.__class__ = type(own.__name__, (_Deduplicating, own), members)


class _State:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: The names of the entries whose record this beat has yet to read since it started.
        self.unread: deque[str] | None = None
        #: By key: the entry's schedule, and up to when this beat knows its ticks to be sent.
        self.sent_until: dict[str, tuple[str, float]] = {}
        #: The entry that `is_due` has just settled or put off.
        self.latest: tuple[ScheduleEntry, Settled | Wait] | None = None
        self.message: TickMessage | None = None
        #: By name: the waiting ticks of a scheduler that does not call `is_due`.
        self.waiting: dict[str | None, tuple[ScheduleEntry, Apply]] = {}

    @cached_property
    def gate(self) -> Gate:
        app = self._scheduler.app
        store = find_store(app)
        stays_here = app.conf.task_always_eager or str(app.conf.broker_url).startswith("memory:")
        if not (store.capabilities.across_processes or stays_here or runtime.overrides):
            raise ConfigurationError(
                f"dedupe_beat: other beats can't see {store.backend!r}, so each would send every "
                "tick. Set dlock_backend_url to a shared store"
            )
        return Gate(store, app.conf.get("beat_cron_starting_deadline"))

    def reconcile(self, entry: Entry) -> None:
        """A shared ``last_run_at`` may be past an unsent tick, so ours stands if it is earlier."""
        schedule, moment = self.sent_until.get(entry.key, ("", 0))
        entry.rewind(min(moment, entry.now) if schedule == entry.schedule else entry.now)
        self.sent_until[entry.key] = entry.schedule, entry.last_run

    def settled(self, entry: ScheduleEntry) -> Settled | None:
        asked, verdict = self.latest or (None, None)
        return verdict if asked is entry and isinstance(verdict, Settled) else None


class _Deduplicating(Scheduler):
    # It shares its attributes with a class of someone else's, so private names have a prefix.
    _dlock: _State

    def tick(self, *args: Any, **kwargs: Any) -> float:
        state = self._dlock
        self._dlock_catch_up()
        for entry, send in list(state.waiting.values()):
            self._dlock_offer(entry, send)
        state.latest = None
        sleep = super().tick(*args, **kwargs)
        match cast("tuple[ScheduleEntry, Settled | Wait] | None", state.latest):
            case entry, Wait(seconds):
                # Beat syncs after a sleep, and a store that is slow to fail leaves time for none.
                if self.should_sync():
                    internals.sync(self)
                if (until_first := internals.postpone(self, entry, seconds)) is not None:
                    sleep = until_first
        return min(sleep, POLL) if state.unread or state.waiting else sleep

    def populate_heap(self, *args: Any, **kwargs: Any) -> None:
        state = self._dlock
        entries = [self._dlock_view(entry) for entry in self.schedule.values()]
        for entry in entries:
            state.reconcile(entry)
        for key in state.sent_until.keys() - {entry.key for entry in entries}:
            del state.sent_until[key]
            state.gate.forget(key)
        super().populate_heap(*args, **kwargs)

    def is_due(self, entry: ScheduleEntry) -> tuple[bool, float]:
        due, until_next = super().is_due(entry)
        if not due:
            if until_next:  # It may be first in the heap only because it has waited.
                self._dlock.latest = entry, Wait(until_next)
            return due, until_next
        view = self._dlock_view(entry)
        asked = view.now
        verdict, _ = self._dlock_settle(entry, self._dlock_apply_entry)
        if isinstance(verdict, Wait):
            verdict = Wait(max(verdict.seconds, _SHORTEST_WAIT))
            self._dlock.latest = entry, verdict
            return False, verdict.seconds
        self._dlock.latest = entry, verdict
        self._dlock.sent_until[view.key] = view.schedule, verdict.moment
        return True, until_next and max(until_next - (view.now - asked), 0)

    def reserve(self, entry: ScheduleEntry) -> Any:
        following = cast(ScheduleEntry, super().reserve(entry))
        if settled := self._dlock.settled(entry):  # A tick may have fallen due meanwhile.
            self._dlock_view(following).rewind(settled.moment)
        return following

    def apply_entry(self, entry: ScheduleEntry, producer: Producer | None = None) -> None:
        if not self._dlock.settled(entry):
            self._dlock_offer(entry, partial(super().apply_entry, producer=producer))
        elif self.should_sync() or self._dlock_view(entry).is_one_off:
            internals.sync(self)

    def apply_async(
        self,
        entry: ScheduleEntry,
        producer: Producer | None = None,
        advance: bool = True,
        **kwargs: Any,
    ) -> Any:
        send = partial(super().apply_async, producer=producer, advance=False, **kwargs)
        is_settled = self._dlock.settled(entry)
        entry = self.reserve(entry) if advance else entry
        if message := self._dlock.message:
            return message.apply(entry, send)
        if is_settled:
            return None
        return self._dlock_offer(entry, partial(self.apply_async, producer=producer, advance=False))

    def should_sync(self) -> bool:
        """Not between publishing a tick and confirming it, when a crash would repeat the tick."""
        return self._dlock.message is None and super().should_sync()

    def _dlock_view(self, entry: ScheduleEntry) -> Entry:
        return Entry(self.app.main, entry, super().is_due)

    def _dlock_apply_entry(self, entry: ScheduleEntry) -> None:
        super().apply_entry(entry, producer=self.producer)

    def _dlock_catch_up(self) -> None:
        state = self._dlock
        gate = state.gate  # A wrong setting is raised here, where it stops beat.
        if state.unread is None:
            state.unread = deque(self.schedule)
        schedule = self.schedule if state.unread else {}
        while state.unread:
            if entry := schedule.get(state.unread[0]):
                view = self._dlock_view(entry)
                if not gate.catch_up(view):
                    state.unread.rotate(-1)  # It may be only this record that can't be read.
                    return
                state.reconcile(view)
                internals.rebuild_heap(self)
            state.unread.popleft()

    def _dlock_offer(self, entry: ScheduleEntry, send: Apply) -> object:
        """For a scheduler with a loop of its own, which has found the entry due by itself."""
        self._dlock.waiting.pop(entry.name, None)
        verdict, result = self._dlock_settle(entry, send)
        if isinstance(verdict, Wait):
            self._dlock.waiting[entry.name] = entry, send
        return result

    def _dlock_settle(self, entry: ScheduleEntry, send: Apply) -> tuple[Settled | Wait, object]:
        state = self._dlock

        def prepare() -> TickMessage:
            self.producer  # noqa: B018 (it waits for the broker, so do that before taking the tick)
            state.message = TickMessage(self.app, entry, send)
            return state.message

        try:
            verdict = state.gate.settle(self._dlock_view(entry), prepare)
            return verdict, state.message and state.message.result
        finally:
            state.message = None
