"""A message at a worker: it runs, ends with a reason, or waits."""

import os
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

from celery import states
from celery.exceptions import Reject, TaskRevokedError

from celery_dlock._celery import results
from celery_dlock._celery.broker.messages import ReceivedMessage
from celery_dlock._celery.calls import copies
from celery_dlock._celery.calls.common import Body, Call, within
from celery_dlock._celery.calls.waiting import Wait
from celery_dlock._celery.config.options import UNSET
from celery_dlock._conditions import reservation as reservations
from celery_dlock._core.events import Event, Outcome, emit
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy, info_of, token
from celery_dlock._leases import markers as marks
from celery_dlock._leases.lease import Lease
from celery_dlock._leases.scope import current_scope
from celery_dlock._values import wrong
from celery_dlock._waitlist.line import turn_to_take
from celery_dlock._waitlist.spin import PATIENCE, Spin
from celery_dlock.backends import Name, Tenure
from celery_dlock.errors import BackendUnavailable

_STARTED = time.time()
_KEPT = object()
#: A body that is shorter than this costs less to wait for than to park behind.
_BRIEF = 0.015


class Delivery(Call):
    #: It has come to an end that no copy of it should repeat.
    _ending = False
    _outage = ""
    #: Its policy ends it for the holders that it has met.
    _settled = False
    _takes = 0
    _place: Spin | None = None

    def __init__(self, task: Any, request: Any) -> None:
        self.received = ReceivedMessage.of(request.properties)
        header = Header.read(self.received.headers, request.id)
        super().__init__(task, request, header, request.args, request.kwargs)
        #: The broker delivers a message again if it is not due within the visibility timeout.
        self._scheduled = bool(eta := self.received.headers.get("eta"))
        if not header.sending:
            # On Redis a delivery tag is made when sending, and survives redelivery.
            tag = request.properties.get("delivery_tag")
            header.sending = marks.digest(str(eta)) if eta else str(tag or token())
        header.sent = header.sent or self.received.received
        self._redelivered = bool(request.delivery_info.get("redelivered"))
        header.copied = header.copied or self._redelivered
        if self._redelivered or _was_rejected(request):
            header.since = 0  # It may have run since it waited.
        if limit := _time_limit(task, request, self.site.time_limit):
            self.locker = self.locker.within(limit)

    def run(self, body: Body) -> Any:
        copies.tell_apart(self)
        if self.options.parks and len(self.keys) > 1:
            remedy = f'task {self.task.name} has {len(self.keys)} keys, not one. Use "retry"'
            raise wrong("on_conflict", self.options.policy, remedy)
        while True:
            try:
                self._outage, got = "", self._attempt()
                self._settled = isinstance(got, Busy) and self._may_end(got)
            except BackendUnavailable as error:
                self._outage, got = str(error), Busy(self.keys[0])
                emit(Event("backend_error", got.key, *self.caller, reason=self._outage))
            if isinstance(got, Lease):
                return self._work(got, body)
            try:
                if (result := self._turn_away(got)) is not _KEPT:
                    return result
            finally:
                self._leave_place()

    def after_result(self, state: str | None) -> None:
        """Once Celery has stored the result, or has failed to."""
        scope, backend = current_scope(), self.locker.backend
        for grant in list(scope.grants.values()):
            # A signal cut the release short, unless the body has kept a `Lock` on this key.
            if grant.owner.startswith(self.received.token) and not scope.has_lock_on(grant):
                self.locker.close(grant)
        if not (self._ending and isinstance(sys.exc_info()[1], Exception | None)):
            return
        if state == states.FAILURE and _leaves_failures_to_the_broker(self.task):
            self.locker.persist(partial(marks.clear_ending, backend, self._mark), self.options.ttl)
        else:
            lifetime = marks.lifetime(self.task.app) + self.options.min_hold
            self.locker.persist(
                partial(marks.set_finished, backend, self._mark, lifetime), lifetime
            )

    def give_up(self) -> None:
        """Free what is kept for a message that will not run: its reservation and its turn."""
        if self.header.reserved:
            self.locker.persist(self._end_reservation, self.options.reservation_ttl)
        self._pass_turn()

    @property
    def _mark(self) -> Name:
        return Name(self.keys[0], marks.facet(self.tag, self.header.sending))

    @property
    def _waited(self) -> float:
        return max(time.time() - self.header.since, 0) if self.header.since else 0.0

    def _attempt(self) -> Lease | Busy:
        header, handover = self.header, self.locker.handover
        if header.entry and self.site.can_park:
            handover.arrived(self.keys[0], header.entry)
            info = Wait(self).info() if self.options.policy == "coalesce" else None
            if info and header.reason == "turn" and handover.is_superseded(self.keys[0], info):
                header.reason = "superseded"
        if self._is_over():
            backend = self.locker.backend
            return Busy(
                self.keys[0], backend.inspect(Name(self.keys[0])), backend.inspect(self._mark)
            )
        in_line = self.options.parks and not (header.rank or header.warned)
        got = self._take(header.turn, fair=in_line)
        if isinstance(got, Busy) and not (got.marks or self._is_outrun(got)):
            got = self._insist(got)
        if in_line and isinstance(got, Busy) and self._is_worth_lingering(got):
            got = self._linger() or got
        if isinstance(got, Lease) and header.reserved:
            try:
                self._end_reservation()
            except BackendUnavailable:  # It would swallow the calls that are made during the run.
                self.locker.release(got)
                raise
        return got

    def _insist(self, busy: Busy) -> Lease | Busy:
        """Try again if what is in the way is this call's own, or ranks below it."""
        header = self.header
        if twin := self._twin(busy):
            header.twin = header.copied = True
            if (sending := info_of(twin).get("sending", "")) != header.sending:
                if copies.are_separate(sending, header.sending):
                    return busy
                header.sending = sending  # Its mark is the one to look for.
                got = self._take()
                return self._insist(got) if isinstance(got, Busy) and not got.marks else got
            # A hold with no mark: the run that left it never finished.
            return busy if twin.running else self._take(twin.owner)
        weaker = self.own_hold(busy) or (header.rank and turn_to_take(busy.holders, header.rank))
        return self._take(weaker.owner) if weaker else busy

    def _is_worth_lingering(self, busy: Busy) -> bool:
        return (
            self.options.policy == "queue"
            and min(self.task._dlock_runs, default=0) < _BRIEF
            and self.site.can_park
            and not (busy.marks or self.header.copied or any(map(self.has_my_id, busy.holders)))
            and Wait(self).can_spare(PATIENCE)
        )

    def _linger(self) -> Lease | Busy | None:
        self.header.since = self.header.since or time.time()
        self._place = Spin(self.locker, self.keys[0])
        try:
            return self._place.linger(Wait(self).info(), self._take)
        finally:
            self.header.rank = self._place.rank

    def _leave_place(self) -> None:
        if self._place:
            self._place.leave()

    def _take(self, replacing: str = "", fair: bool = False) -> Lease | Busy:
        self._takes += 1
        return self.locker.take(
            self.keys,
            self.claim(f"{self.received.token}.{self._takes}", replacing, fair),
            self.caller,
            max_hold=self.options.max_hold,
            unless=self._mark.facet,
            reenter=False,
            waited=self._waited,
        )

    def _twin(self, busy: Busy) -> Tenure | None:
        twin = next((tenure for tenure in busy.holders if tenure.tag == self.tag), None)
        if twin and self.header.from_holder and info_of(twin).get("sending") != self.header.sending:
            return None  # It sent itself again under its own id.
        return twin

    def _is_outrun(self, busy: Busy) -> bool:
        """Whether a later attempt of this call has the key, which shows that this one finished."""
        attempts = (info_of(t).get("attempt", []) for t in busy.holders if self.has_my_id(t))
        return not self.header.from_holder and any(other > self.attempt for other in attempts)

    def _is_over(self) -> bool:
        """Whether a call that has waited must not run, even if it could have the key."""
        # Workers keep revocations in memory, so one that started later may not know of it.
        unheard = self.header.entry and self.header.since < _STARTED
        if unheard and results.stored_state(self.task, self.request.id) == states.REVOKED:
            self.header.reason = "revoked"
        ended = self.header.reason in ("superseded", "revoked")
        return ended or (self._waited > self.options.max_wait and not self.header.twin)

    def _work(self, lease: Lease, body: Body) -> Any:
        finished, began = False, self.locker.renewer.now()
        try:
            self._leave_place()
            if self.task._dlock_track_started and not self.request.ignore_result:
                started = {"pid": os.getpid(), "hostname": self.request.hostname}
                self.task.update_state(state=states.STARTED, meta=started)
            result = within(lease, body)
            finished = True
            return result
        except Exception as error:
            finished = not isinstance(error, Reject)
            raise
        finally:
            self.task._dlock_runs.append(self.locker.renewer.now() - began)
            marked = self.header.copied or self._scheduled or self.options.min_hold > 0
            self.locker.release(lease, self._mark_ending if finished else None, contested=marked)

    def _mark_ending(self) -> None:
        self._ending = True
        marks.set_ending(self.locker.backend, self._mark, self.options.ttl)

    def _turn_away(self, busy: Busy) -> Any:
        header, options = self.header, self.options
        if marks.is_finished(busy.marks) or self._is_outrun(busy):
            self._pass_turn()
            self.tell(
                "dropped", busy, self._waited, "another delivery of this message has finished"
            )
            raise results.NotStarted("a copy of a message that has finished")
        # The state under this id may be another delivery's, so nothing must be written to it.
        if busy.marks or self._twin(busy) or (self._outage and (header.twin or self._redelivered)):
            header.twin = header.twin or not self._outage
            return self._wait(busy, quietly=True)
        if header.reason == "revoked":
            self._end("skipped", busy, "it was revoked while it waited")
            raise results.skip(self.task, self.request, TaskRevokedError("revoked"))
        if header.reason == "superseded":
            return self._skip(busy, f"a later call waits for key {busy.key!r}")
        if self._settled and not self._outage:
            if options.policy == "raise":
                raise self._end("raised", busy)
            return self._skip(busy)
        if self._waited >= options.max_wait:
            raise self._end("timed_out", busy, self._outage)
        return self._wait(busy, quietly=False)

    def _may_end(self, busy: Busy) -> bool:
        if self.options.waits or busy.marks or self._twin(busy) or self._is_patient(busy):
            return False
        return self.is_settled(busy)

    def _is_patient(self, busy: Busy) -> bool:
        """Whether this is one of the calls that are never skipped."""
        parent = self.request.parent_id
        if parent and any(info_of(tenure).get("id") == parent for tenure in busy.holders):
            self.header.from_holder = True  # Through `send_task`, which we don't see.
        return self.continues or self.header.twin or self.header.from_holder

    def _skip(self, busy: Busy, reason: str = "") -> Any:
        skipped = self._end("skipped", busy, reason)
        if self.options.skip_result is not UNSET:
            return self.options.skip_result
        raise results.skip(self.task, self.request, skipped)

    def _end(self, outcome: Outcome, busy: Busy, reason: str = "") -> Exception:
        if self.header.copied or self._scheduled:
            self.locker.persist(self._mark_ending, self.options.ttl)
        self.give_up()
        return self.refusal(outcome, busy, self._waited, reason)

    def _wait(self, busy: Busy, *, quietly: bool) -> object:
        """Raises `Ignore` once the message is on its way; returns if the worker must keep it."""
        self._is_patient(busy)
        if not self._outage:
            self._pass_turn()
        reason = self._outage or str(busy)
        if self._scheduled and not (quietly or self.header.shown or self.header.copied):
            self.header.shown = results.show_waiting(self.task, self.request, reason)
        self.header.copied = self.header.copied or self._scheduled
        outcome = Wait(self).begin(reason, quietly=quietly, may_park=not (quietly or self._outage))
        if outcome is None:
            return _KEPT
        self.tell(outcome, busy, self._waited, reason)
        raise results.NotStarted(reason) if quietly else results.Waiting(reason)

    def _pass_turn(self) -> None:
        if self.header.turn:
            # Once only, or a steady stream of calls would supersede each other and none would run.
            last_call = self.header.reason == "superseded"
            with suppress(BackendUnavailable):  # Then the turn expires.
                self.locker.drop(Name(self.keys[0]), self.header.turn, last_call=last_call)

    def _end_reservation(self) -> None:
        reservations.end(self.locker.backend, self.keys[0], self.request.id)


def _leaves_failures_to_the_broker(task: Any) -> bool:
    """Then the broker may deliver a failed call again, and it is meant to run again."""
    acknowledges = getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout)
    return bool(task.acks_late and not acknowledges)


def _time_limit(task: Any, request: Any, of_worker: float | None) -> float | None:
    hard, soft = request.timelimit or (None, None)
    limits = (hard or task.time_limit, soft or task.soft_time_limit, of_worker)
    return min(
        (limit for limit in limits if isinstance(limit, int | float) and limit), default=None
    )


def _was_rejected(request: Any) -> bool:
    """Whether RabbitMQ's dead-letter exchange or SQS has brought the message back."""
    deaths = request.get("x-death")
    sqs = request.properties.get("delivery_info", {}).get("sqs_message", {})
    return (isinstance(deaths, list) and "'rejected'" in str(deaths)) or (
        int(sqs.get("Attributes", {}).get("ApproximateReceiveCount", 1)) > 1
    )
