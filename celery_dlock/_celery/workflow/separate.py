"""A workflow's leases in a store that takes no steps, or if release 0.2.0 has begun it.

It holds its key with several leases, of which any one keeps all others out.

* Each running step has a lease. It is short, so it ends soon after its worker dies.
* Each message that was sent and has not run is listed in one of a few side records. While such a
  record lists any, the key has a "queued" lease for it. That lease lasts for ``max_idle``, and
  running steps renew it.
* Messages with a countdown have records of their own, by when they are due. Such a record's lease
  lasts until then, and for ``max_idle`` more. Its owner says when that is, so no step shortens it.

A new lease is tentative. It is renewed, and so confirmed, only if the workflow has a confirmed
lease beside it. So a workflow that has lost its key never gets it back.
"""

import zlib
from collections.abc import Sequence
from functools import partial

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
from celery_dlock._core.ids import token
from celery_dlock._core.needs import UNLIMITED
from celery_dlock._leases.lease import HeldLease
from celery_dlock.backends import Backend, Claim, Name, Tenure

#: A store reads and writes a record whole, so a large group is spread over this many.
_RECORDS, _RECORDS_WITH_COUNTDOWN = 32, 4
_MOST_LEASES = 10_000

Renewal = tuple[Name, str, float]


class SeparateLeases(WorkflowLeases):
    @property
    def _backend(self) -> Backend:
        return self.store.backend

    def take_over(self, entry: Claim) -> bool:
        """A renewal confirms the entry's lease, for the first step's."""
        return self._renew([(self._name, entry.owner, entry.ttl)])[0]

    def enter(self, run: str, step: Caller, worker: str | None, message: str = "") -> bool:
        entered = self._add(self.owner_of(run), (), **self._facts(step, worker))
        if entered and message:
            self.store.locker.persist(partial(self._unlist, message), LONGEST_REPEAT)
        return entered

    def renew(self, run: str = "") -> None:
        self._renew(self._renewals(self._confirmed(), self.owner_of(run)))

    def confirm(self, run: str) -> bool:
        self.store.renewer.later(self.renew, 0)
        return True

    def is_running(self, run: str) -> bool:
        return any(tenure.owner == self.owner_of(run) for tenure in self._confirmed())

    def has_others_running(self) -> bool:
        return any(not tenure.owner.startswith(QUEUED) for tenure in self._confirmed())

    def _after_leaving(self) -> None:
        """Once a step's lease is released, ``max_idle`` begins, or else the workflow has ended."""
        if others := [t for t in self._confirmed() if t.owner != self.workflow.id]:
            self._renew(self._renewals(others))
        elif self.store.events.are_heard and self._is_first_to_see_the_end():
            self._report_release()

    def list_messages(self, messages: Sequence[str]) -> None:
        for message in messages:
            record, owner = self._place_of(message)
            # Short at first, since a Redlock node that has just started refuses a long claim.
            self._backend.acquire(record, Claim(message, self.workflow.ttl, limit=_MOST_LEASES))
            listed = after_countdown(message, self.workflow.max_idle + LISTED)
            self._add(owner, [(record, message, listed)])

    def _unlist(self, message: str) -> None:
        """The queued lease can be gone for a moment."""
        record, owner = self._place_of(message)
        self._backend.release(record, message)
        while not self._backend.inspect(record):
            self._backend.release(self._name, owner)
            # Another step may have listed a message, and renewed the lease that has just gone.
            if not (self._backend.inspect(record) and self._add(owner)):
                return

    def give_up_message(self, message: str) -> None:
        run = token()
        entered = self._add(self.owner_of(run))
        try:
            self._unlist(message)
        finally:
            if entered:
                self.end_run(run)

    def leave(self, run: str, held: HeldLease | None, messages: Sequence[str]) -> None:
        for message in messages:
            self.store.locker.persist(partial(self._unlist, message), LONGEST_REPEAT)
        if held and not self.store.locker.close(held) and not held.loss:
            self.store.locker.persist(self._after_leaving, held.ttl)

    def end_run(self, run: str) -> None:
        if self.store.locker.drop(self._name, self.owner_of(run)):
            self._after_leaving()

    def _add(self, owner: str, also: Sequence[Renewal] = (), **facts: object) -> bool:
        workflow = self.workflow
        is_queued = owner.startswith(QUEUED)
        idle = workflow.max_idle if self._is_work or not is_queued else self._idle_time_left()
        if idle <= 0:
            return False
        info = self._info(QUEUED if is_queued else RUNNING, tentative=True, **facts)
        claim = Claim(owner, min(workflow.ttl, idle), info, UNLIMITED)
        if self._backend.acquire(self._name, claim).fence is None:
            return False
        if not (confirmed := self._confirmed()):
            self.store.locker.drop(self._name, owner)
            return False
        mine = (self._name, owner, after_countdown(owner, idle) if is_queued else workflow.ttl)
        others = [x for x in self._renewals(confirmed) if x[1] != owner]
        # If another step has released a queued lease meanwhile, that step acquires it again.
        return self._renew([mine, *others, *also])[0] or is_queued

    def _confirmed(self) -> list[Tenure]:
        leases = self._backend.inspect(self._name)
        return [t for t in leases if t.running and t.renewed and t.owner.endswith(self.workflow.id)]

    def _idle_time_left(self) -> float:
        queued = (t.remaining for t in self._confirmed() if t.owner.startswith(QUEUED))
        return min(max(queued, default=0.0), self.workflow.max_idle)

    def _renewals(self, confirmed: Sequence[Tenure], running: str = "") -> list[Renewal]:
        name, workflow = self._name, self.workflow
        queued = [t for t in confirmed if self._is_work and t.owner.startswith(QUEUED)]
        return [
            *((name, t.owner, workflow.ttl) for t in confirmed if t.owner == running),
            *((name, t.owner, after_countdown(t.owner, workflow.max_idle)) for t in queued),
        ]

    def _renew(self, renewals: Sequence[Renewal]) -> list[bool]:
        answers = self._backend.renew(renewals, self._backend.timeout) if renewals else []
        if None in answers:
            raise self._backend.unavailable(f"it gave no answer for key {self.workflow.key!r}")
        return [bool(answer) for answer in answers]

    def _place_of(self, message: str) -> tuple[Name, str]:
        """The record that lists the message, and the owner of that record's lease on the key."""
        number, due = zlib.crc32(message.encode()), due_of(message)
        which = f"{number % _RECORDS_WITH_COUNTDOWN}.due{due}" if due else str(number % _RECORDS)
        return self._side_record(which), f"{QUEUED}.{which}.{self.workflow.id}"

    def _is_first_to_see_the_end(self) -> bool:
        claim = Claim(token(), self.workflow.ttl)
        return self._backend.acquire(self._side_record("end"), claim).fence is not None
