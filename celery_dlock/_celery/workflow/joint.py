"""A workflow's leases in a store that takes steps. Each change is one guarded request.

The workflow has one *joint* lease on the key, which counts as one holder. Every change is guarded
by it, so a workflow that has lost its key never gets it back. A running step has a lease there too,
which weighs nothing and shows operators what runs.

Three side records say how long the joint lease is to last:

===========  =======================================================================
``running``  a row for each running step
``queued``   a row for each listed message
``idle``     while any is listed, a row for ``max_idle``, and one for each countdown
===========  =======================================================================

It lasts as long as the rows of ``idle``, and at least for one TTL from each step's last renewal. It
is released once neither ``running`` nor ``idle`` has a row.
"""

from collections.abc import Sequence
from functools import cached_property, partial

from celery_dlock._admission import changes
from celery_dlock._celery.workflow.header import Workflow
from celery_dlock._celery.workflow.leases import (
    LISTED,
    LONGEST_REPEAT,
    QUEUED,
    RUNNING,
    WorkflowLeases,
    after_countdown,
    due_of,
)
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import UNLIMITED, line_of
from celery_dlock._leases.lease import TAKEN_AWAY, HeldLease
from celery_dlock._leases.scope import forget
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._leases import id_of
from celery_dlock.backends._step import (
    Batch,
    Change,
    Delete,
    EndsWithin,
    Extend,
    Guard,
    Has,
    Load,
    Put,
    Read,
    micros,
)

_IDLE = "idle"
#: ``max_idle`` is stored this much longer, so that of many brief steps only a few have to write it.
_SLACK = 0.05


class JointLeases(WorkflowLeases):
    most_listed = 64
    #: This process has released the key, and seen no lease left on it.
    _has_left_nothing = False

    def __init__(self, store: Store, workflow: Workflow, *, is_work: bool = True) -> None:
        super().__init__(store, workflow, is_work=is_work)
        self._lines, self._owner = store.gate.lines, f"joint.{workflow.id}"
        self._running, self._queued, self._idle = map(self._side_record, (RUNNING, QUEUED, _IDLE))
        self._has_key = Has(self._name, self._owner, self._owner)

    def take_over(self, entry: Claim) -> bool:
        """The entry keeps its lease, which no longer counts."""
        mine = Has(self._name, id_of(entry.owner), entry.owner)
        weightless = Put(*mine, entry.info, micros(entry.ttl), weight=0)
        return bool(self._ask([Batch([mine], [weightless, self._lasting(self.workflow.ttl)])])[0])

    def enter(self, run: str, step: Caller, worker: str | None, message: str = "") -> bool:
        owner, ttl = self.owner_of(run), micros(self.workflow.ttl)
        info = self._info(RUNNING, **self._facts(step, worker))
        own = [Put(self._name, owner, owner, info, ttl, weight=0), self._as_running(run)]
        guards = [self._has_key] if self._is_work else [self._has_key, _has_rows(self._idle)]
        unlisting = [*self._unlisting([message]), self._scheduling()] if message else []
        keeping = Batch(
            [Has(self._running, run), EndsWithin(self._name, self._owner, ttl)],
            [Extend(*self._has_key, ttl)],
        )
        return bool(self._ask([Batch(guards, own), *unlisting, *self._working, keeping])[0])

    def renew(self, run: str) -> bool:
        mine, ttl = Has(self._name, *[self.owner_of(run)] * 2), micros(self.workflow.ttl)
        renewals: list[Change] = [Extend(*x, ttl) for x in (mine, self._has_key)]
        batch = Batch([self._has_key, mine], [*renewals, self._as_running(run)])
        return bool(self._ask([batch, *self._working])[0])

    def confirm(self, run: str) -> bool:
        """Only the joint lease excludes, so the step may trust its own no longer than that."""
        return self.renew(run)

    def is_running(self, run: str) -> bool:
        _, view = self._lines.link.ask(reads=[Read(self._name, self.owner_of(run))])
        return bool(view[self._name].rows)

    def has_others_running(self) -> bool:
        if self._has_left_nothing:
            return False
        reads = [Read(self._running), Read(self._name, id_of(self.workflow.id))]
        _, view = self._lines.link.ask(reads=reads)
        entries = (row for row in view[self._name].rows if row.owner == self.workflow.id)
        return bool(view[self._running].load or any(entries))

    def list_messages(self, messages: Sequence[str]) -> None:
        listing: list[Change] = []
        for message in messages:
            lasts = micros(after_countdown(message, self.workflow.max_idle))
            listing.append(Put(self._queued, message, message, "", lasts + micros(LISTED)))
            if due_of(message):
                listing.append(Put(self._idle, message, message, "", lasts))
                listing.append(Extend(*self._has_key, lasts))
        self._ask([Batch([self._has_key], listing), *self._working])

    def give_up_message(self, message: str) -> None:
        self._settle(self._unlisting([message]))

    def leave(self, run: str, held: HeldLease | None, messages: Sequence[str]) -> None:
        locker = self.store.locker
        if held and not held.inherited:
            locker.stop_renewing(held)
            forget(held)
            patience = max(held.ttl, LONGEST_REPEAT if messages else 0)
            locker.persist(partial(self._leave, run, held, messages), patience)
        elif messages:
            locker.persist(partial(self._settle, self._unlisting(messages)), LONGEST_REPEAT)

    def end_run(self, run: str, messages: Sequence[str] = ()) -> bool:
        owner = self.owner_of(run)
        ended = Batch((), [Delete(self._name, owner), Delete(self._running, run)])
        unlisting = self._unlisting(messages) if messages else []
        return self._settle([Batch([Has(self._name, owner)]), ended, *unlisting])

    def _leave(self, run: str, held: HeldLease, messages: Sequence[str]) -> None:
        if not self.end_run(run, messages):
            held.lose(TAKEN_AWAY)

    def _settle(self, first: Sequence[Batch]) -> bool:
        """Also release the key, if nothing is left. Returns whether the first batch was applied."""
        batches = [*first, *self._working, self._scheduling(), self._releasing]
        left = Read(self._name, count=1, when=len(batches))
        stamps, view = self._lines.link.ask(batches, [left])
        *_, is_awaited, is_released = stamps
        if is_released:
            self._has_left_nothing = not view[self._name].rows
            if is_awaited:
                self._lines.try_to_advance([line_of(self._name)])
            if self.store.events.are_heard:
                self._report_release()
        return bool(stamps[0])

    def _unlisting(self, messages: Sequence[str]) -> list[Batch]:
        idle, has_key, workflow = self._idle, self._has_key, self.workflow
        countdowns = [Delete(idle, message) for message in messages if due_of(message)]
        batches = [
            Batch((), [*(Delete(self._queued, message) for message in messages), *countdowns]),
            *self._shortening,
        ]
        if countdowns and self._is_work:  # If it was revoked, its countdown has not passed.
            no_countdown: list[Guard] = [has_key, Has(idle, _IDLE), Load(idle, 1, 1)]
            batches.append(Batch(no_countdown, [self._lasting(workflow.max_idle + _SLACK)]))
        return batches

    @cached_property
    def _shortening(self) -> list[Batch]:
        """With no message left, the joint lease lasts for one TTL."""
        return [
            Batch([_is_empty(self._queued)], [Delete(self._idle, _IDLE)]),
            Batch([_is_empty(self._idle), self._has_key], [self._lasting(self.workflow.ttl)]),
        ]

    @cached_property
    def _releasing(self) -> Batch:
        is_over = [_is_empty(self._idle), _is_empty(self._running), self._has_key]
        return Batch(is_over, [Delete(*self._has_key)])

    def _scheduling(self) -> Batch:
        """The sweep may have planned its next look by a lease that was to last longer."""
        line = line_of(self._name)
        return Batch([_has_rows(line)], [changes.scheduled(line)])

    @cached_property
    def _working(self) -> list[Batch]:
        """``max_idle`` begins anew."""
        idle, max_idle = self._idle, self.workflow.max_idle
        lasts, is_due = micros(max_idle + _SLACK), EndsWithin(idle, _IDLE, micros(max_idle))
        anew: list[Change] = [Put(idle, _IDLE, _IDLE, "", lasts), Extend(*self._has_key, lasts)]
        batch = Batch([is_due, self._has_key, _has_rows(self._queued)], anew)
        return [batch] if self._is_work else []

    def _as_running(self, run: str) -> Put:
        return Put(self._running, run, run, "", micros(self.workflow.ttl))

    def _lasting(self, seconds: float) -> Put:
        return Put(*self._has_key, self._info("joint"), micros(seconds))

    def _ask(self, batches: Sequence[Batch]) -> Sequence[int]:
        return self._lines.link.ask(batches)[0]


def _has_rows(name: Name) -> Guard:
    return Load(name, 1, UNLIMITED)


def _is_empty(name: Name) -> Guard:
    return Load(name, 0, 0)
