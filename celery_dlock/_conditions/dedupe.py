"""``dedupe_on_send``: while an equal call is pending, ``delay()`` sends nothing."""

from functools import partial

from celery_dlock._conditions import reservation
from celery_dlock._conditions.base import Condition, Outgoing, Send, Timing
from celery_dlock._conditions.reservation import Reservation, Terms
from celery_dlock._core.call import Call
from celery_dlock._core.events import Event, Outcome
from celery_dlock._holder import Holder
from celery_dlock._process.store import Store
from celery_dlock.errors import DuplicateTask

#: A call with one of these is awaited by something that must not be left hanging.
_AWAITED = ("link", "link_error", "chain", "chord", "group_id")


class Dedupe(Condition):
    """It applies to every task, since a sender may have the option before its workers do."""

    def when_sent(self, call: Outgoing, send: Send) -> object:
        terms = self.terms(call) if call.options.dedupe and not call.has_policy else None
        if not (terms and call.keys):
            return send()
        call.header = call.header._replace(reserved=True)
        sent = self.send(Reservation(call, self.results, terms), call, send)
        if not isinstance(sent, Holder):
            return sent
        key, policy = call.keys[0], call.options.policy
        reason = f"call {sent.task_id} is pending for key {key!r}"
        outcome: Outcome = "skipped" if policy.waits or policy.skips else "raised"
        event = Event("conflict", key, call.task_name, None, 0, outcome, sent, reason)
        call.store.events.emit(event)
        return self.on_duplicate(DuplicateTask(reason, key, sent), sent, outcome)

    def when_waiting(self, call: Call, store: Store, timing: Timing) -> None:
        if call.header.reserved:
            ttl = min(timing.due + call.options.reservation_ttl, timing.expires)
            reservation.keep(store.backend, call, ttl)

    def before_starting(self, call: Call, store: Store) -> None:
        """A reservation that stayed would swallow the calls that are made during the run."""
        if call.header.reserved:
            reservation.end(store.backend, call.keys[0], call.header.id)

    def when_refused(self, call: Call, store: Store) -> None:
        end = partial(self.before_starting, call, store)
        store.locker.persist(end, call.options.reservation_ttl)

    def terms(self, call: Outgoing) -> Terms | None:
        """``None`` for a call that is sent without a reservation."""
        if call.is_eager:
            return None
        options, header, (due, expires) = call.options, call.header, call.timing
        lifetime, waits = min(due + options.reservation_ttl, expires), options.policy.waits
        if call.has_id and call.celery_options.get("retries") and not (waits or header.on_conflict):
            # Its body has not ended for good. It stands in for a new call, unless it is far off.
            far_off = due > options.reservation_ttl
            return Terms(lifetime, due if far_off else 0, insists=True, chosen_id=True)
        is_awaited = any(map(call.celery_options.get, _AWAITED))
        # It and the pending call must agree on whether there is a result to wait for.
        differs = call.celery_options.get("ignore_result") not in (None, self.results.are_ignored)
        if call.has_id or is_awaited or differs or (header.from_holder and not waits):
            return None
        return Terms(lifetime, due, through_run=not waits)

    def send(self, reservation: Reservation, call: Outgoing, send: Send) -> object:
        """Returns what ``send`` does, or else the `Holder` of the pending call."""
        return reservation.send(send)

    def on_duplicate(self, error: DuplicateTask, pending: Holder, outcome: Outcome) -> object:
        """What ``delay()`` gives for a call that it did not send."""
        if outcome == "raised":
            raise error
        return self.results.of(str(pending.task_id))
