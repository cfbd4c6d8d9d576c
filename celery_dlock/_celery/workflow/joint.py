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
from functools import partial

from celery_dlock._admission import changes, state
from celery_dlock._admission.state import View
from celery_dlock._celery.workflow.header import Workflow
from celery_dlock._celery.workflow.leases import (
    LISTED,
    QUEUED,
    RUNNING,
    WorkflowLeases,
    after_countdown,
    due_of,
)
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
    Extend,
    Guard,
    Has,
    Load,
    Put,
    Read,
    micros,
)

_IDLE = "idle"


class JointLeases(WorkflowLeases):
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

    def enter(self, run: str, task_name: str, task_id: str, worker: str | None) -> bool:
        owner, ttl = self.owner_of(run), micros(self.workflow.ttl)
        info = self._info(RUNNING, step=task_name, step_id=task_id, worker=worker, ttl=ttl // 1000)
        own = [Put(self._name, owner, owner, info, ttl, weight=0), *self._keeping(run)]
        guards = [self._has_key] if self._is_work else [self._has_key, _has_rows(self._idle)]
        return self._settle([Batch(guards, own)])

    def renew(self, run: str) -> bool:
        mine = Has(self._name, *[self.owner_of(run)] * 2)
        renewals = [Extend(*mine, micros(self.workflow.ttl)), *self._keeping(run)]
        return bool(self._ask([Batch([self._has_key, mine], renewals), *self._working()])[0])

    def confirm(self, run: str) -> bool:
        """Only the joint lease excludes, so the step may trust its own no longer than that."""
        return self.renew(run)

    def is_running(self, run: str) -> bool:
        _, view = self._lines.link.ask(reads=[Read(self._name, self.owner_of(run))])
        return bool(view[self._name].rows)

    def has_others_running(self) -> bool:
        reads = [Read(self._running), Read(self._name, id_of(self.workflow.id))]
        _, view = self._lines.link.ask(reads=reads)
        entries = (row for row in view[self._name].rows if row.owner == self.workflow.id)
        return bool(view[self._running].load or any(entries))

    def list_message(self, message: str) -> None:
        lasts = micros(after_countdown(message, self.workflow.max_idle))
        listing = [Put(self._queued, message, message, "", lasts + micros(LISTED))]
        waiting: list[Change] = [
            Put(self._idle, message, message, "", lasts),
            Extend(*self._has_key, lasts),
        ]
        batch = Batch([self._has_key], [*listing, *waiting] if due_of(message) else listing)
        self._ask([batch, *self._working()])

    def unlist_message(self, message: str) -> None:
        idle, has_key, workflow = self._idle, self._has_key, self.workflow
        batches = [
            Batch((), [Delete(self._queued, message), Delete(idle, message)]),
            Batch([_is_empty(self._queued)], [Delete(idle, _IDLE)]),
            Batch([has_key, _is_empty(idle)], [self._lasting(workflow.ttl)]),
        ]
        if due_of(message) and self._is_work:  # If it was revoked, its countdown has not passed.
            no_countdown: list[Guard] = [has_key, Has(idle, _IDLE), Load(idle, 1, 1)]
            batches.append(Batch(no_countdown, [self._lasting(workflow.max_idle)]))
        self._settle(batches)

    def give_up_message(self, message: str) -> None:
        self.unlist_message(message)

    def leave(self, run: str, held: HeldLease) -> None:
        if not held.inherited:
            self.store.locker.stop_renewing(held)
            forget(held)
            self.store.locker.persist(partial(self._leave, run, held), held.ttl)

    def end_run(self, run: str) -> bool:
        owner = self.owner_of(run)
        ended = [Delete(self._name, owner), Delete(self._running, run)]
        return self._settle([Batch([Has(self._name, owner)]), Batch((), ended)])

    def _leave(self, run: str, held: HeldLease) -> None:
        if not self.end_run(run):
            held.lose(TAKEN_AWAY)

    def _settle(self, first: Sequence[Batch]) -> bool:
        """Also release the key, if nothing is left. Returns whether the first batch was applied."""
        line = line_of(self._name)
        is_over = [self._has_key, _is_empty(self._running), _is_empty(self._idle)]
        batches = [
            *first,
            *self._working(),
            # The sweep may have planned its next look by a lease that was to last longer.
            Batch([_has_rows(line)], [changes.scheduled(line)]),
            Batch(is_over, [Delete(*self._has_key)]),
        ]
        stamps, view = self._lines.link.ask(batches, state.reads_of_line(line, when=len(batches)))
        if stamps[-1]:
            self._on_release(line, view)
        return bool(stamps[0])

    def _on_release(self, line: Name, view: View) -> None:
        self._lines.try_to_advance([line], view)
        if self.store.events.are_heard:
            self._report_release()

    def _working(self) -> list[Batch]:
        """``max_idle`` begins anew."""
        lasts = micros(self.workflow.max_idle)
        anew: list[Change] = [
            Put(self._idle, _IDLE, _IDLE, "", lasts),
            Extend(*self._has_key, lasts),
        ]
        return [Batch([self._has_key, _has_rows(self._queued)], anew)] if self._is_work else []

    def _keeping(self, run: str) -> list[Change]:
        ttl = micros(self.workflow.ttl)
        return [Put(self._running, run, run, "", ttl), Extend(*self._has_key, ttl)]

    def _lasting(self, seconds: float) -> Put:
        return Put(*self._has_key, self._info("joint"), micros(seconds))

    def _ask(self, batches: Sequence[Batch]) -> Sequence[int]:
        return self._lines.link.ask(batches)[0]


def _has_rows(name: Name) -> Guard:
    return Load(name, 1, UNLIMITED)


def _is_empty(name: Name) -> Guard:
    return Load(name, 0, 0)
