"""Rule 3, second part: none ran twice without a fault that explains it.

Each run of an attempt after its first needs a cause of its own.
"""

from itertools import pairwise
from math import inf

from tests.faults.checker.causes import cut_off, death, partings
from tests.faults.checker.findings import Breach, Excuse
from tests.faults.checker.history import Fault
from tests.faults.checker.manual import Allowance
from tests.faults.terms import TTL, VISIBILITY_TIMEOUT


def check(history):
    for task in history.tasks.values():
        for attempt in range(task.kind.retries + 1):
            if len(runs := _runs(task, attempt)) > 1:
                causes = _causes(history, task, attempt)
                yield from (
                    Excuse(run, *cause) for run, cause in zip(runs[1:], causes, strict=False)
                )
                if len(causes) < len(runs) - 1:
                    yield Breach(3, f"one message ran as {' and as '.join(map(str, runs))}")


def _runs(task, attempt):
    return [run for run in task.runs if run.delivery.attempt == attempt]


def _causes(history, task, attempt):
    """Each is an allowance and a fault."""
    deliveries = [delivery for delivery in task.deliveries if delivery.attempt == attempt]
    causes = [unrecorded(history, x) or _redelivered(history, x) for x in deliveries]
    causes += [
        (Allowance.LATE_COPY, fault)
        for at, failed in task.failed_puts
        if failed == attempt and _left_no_marker(history, _runs(task, attempt))
        for fault in history.faults_on(None, {"restart_broker"}, at - TTL, at)
    ][:1]
    return [*filter(None, causes), *_sent_again(history, task, attempt)]


def _sent_again(history, task, attempt):
    """The attempt or the link before it ran to its end twice, and sent it each time."""
    if not (attempt or task.parent):
        return []
    sender = (task, attempt - 1) if attempt else (task.parent, task.parent.kind.retries)
    again = max(sum(run.ended for run in _runs(*sender)) - 1, 0)
    return _causes(history, *sender)[:again] if again else []


def unrecorded(history, delivery):
    """Its body ran, and its worker was kept from telling the store that it had finished."""
    run, done = delivery.run, delivery.done
    if not run:
        return None
    if fault := death(history, delivery, done):
        if not _could_return(delivery, fault):
            is_stored = delivery.task.parks and run.reported == inf and fault.child is None
            return (Allowance.START_NOT_REPORTED, fault) if is_stored else None
        return Allowance.UNRECORDED if run.ended else Allowance.INTERRUPTED, fault
    if done == inf or not partings(history, delivery, done):
        return None
    # What it could not write at its end, it tries to write for one TTL more.
    if fault := cut_off(history, delivery, done + TTL):
        return Allowance.LEASE_EXPIRED, fault
    fault = death(history, delivery, done + TTL)
    return fault and (Allowance.UNRECORDED, fault)


def _could_return(delivery, fault):
    """Without ``acks_late``, the broker has a killed call only as a message that it had before."""
    task = delivery.task
    had = {x.tag for x in task.puts if x.at < fault.until and x.attempt == delivery.attempt}
    others = (x for x in task.deliveries if x is not delivery and x.done > fault.since)
    return task.kind.acks_late or any(x.tag in had | {delivery.tag} for x in others)


def _redelivered(history, delivery):
    """The broker got no acknowledgement from it, and delivered the message again."""
    task = delivery.task
    later = (x for x in task.deliveries if x.fetched > delivery.fetched)
    copy = next((x for x in later if x.tag == delivery.tag), None)
    if copy is None or _met_original(history, copy):
        return None
    if not _left_no_marker(history, _runs(task, delivery.attempt)):
        return None
    fault = _why_redelivered(history, delivery, copy)
    return fault and (Allowance.LATE_COPY, fault)


def _why_redelivered(history, delivery, copy):
    until = min(delivery.acked, copy.fetched)
    if fault := death(history, delivery, until):
        return fault
    found = history.faults_on(delivery.worker, {"warm_shutdown"}, delivery.fetched - TTL, until)
    if history.broker == "rabbitmq":  # It confirms no acknowledgement, and a crash can lose one.
        until = copy.fetched
    # A frozen worker reads what the broker has sent it, and learns of a restart, once it is thawed.
    since = delivery.fetched - TTL
    freezes = history.faults_on(delivery.worker, {"long_freeze"}, since, delivery.fetched)
    since = min([since, *(freeze.since for freeze in freezes)])
    found += history.faults_on(None, {"restart_broker"}, since, until)
    if (
        not found
        and history.broker == "redis"
        and until - delivery.fetched > VISIBILITY_TIMEOUT - 1
    ):
        return Fault("visibility timeout", delivery.worker, delivery.fetched, until, None)
    return next(iter(found), None)


def _left_no_marker(history, runs):
    """Whether a run had no reason to leave a done marker, or one that lasted until the next."""
    return any(
        not run.delivery.copied or later.start - run.last_seen > history.mark_lifetime
        for run, later in pairwise(runs)
    )


def _met_original(history, copy):
    """A copy that finds the first delivery at work must wait, and be dropped if that finishes."""
    runs = _runs(copy.task, copy.attempt)
    met = any(run.start < copy.began and copy.done < run.assured for run in runs)
    return met and not partings(history, copy, copy.done)
