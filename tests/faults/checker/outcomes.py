"""Rule 3, first part: every message ran, or has a final state that says why not."""

from collections import Counter
from math import inf

from tests.faults.checker.causes import OUTAGES, death
from tests.faults.checker.findings import Breach, Excuse
from tests.faults.checker.manual import Allowance
from tests.faults.terms import TTL, WORKERS

_SKIPPED = "REVOKED/TaskSkipped"
#: A worker has one BRPOP under way, so a fault loses one message for each worker that it hits.
_POPS_LOST = {"kill_worker": 1, "cold_shutdown": 1, "restart_broker": WORKERS}


def check(history):
    excused, popped = {}, Counter()
    for task in history.tasks.values():
        if task.state == "SUCCESS":
            ran = any(x.ended and x.delivery.attempt == task.kind.retries for x in task.runs)
            if not (ran or task.kind.policy in ("join", "collect")):
                yield Breach(3, f"{task} succeeded without a run to its end")
        elif not (_was_refused(history, task) or _failed_as_meant(task) or _ended_with_chain(task)):
            cause = (
                (not task.puts and excused.get(task.parent))
                or _never_sent(history, task)
                or _died_with_worker(history, task)
                or _failed_at_shutdown(history, task)
                or _hidden_by_a_frozen_copy(history, task)
                or _lost_in_pop(history, task, popped)
            )
            if cause:
                excused[task] = cause
                yield Excuse(task, *cause)
            else:
                yield Breach(3, f"{task} is left as {task.outcome}")
    for call in history.deduplicated:
        if not _is_served_by(call, history.tasks.get(call.answer)):
            yield Breach(3, f"a call at {call.at:.3f} was given {call.answer}, not pending for it")


def _was_refused(history, task):
    """Whether its options allow its state, for a call that has not begun or is cancelled."""
    kind = task.kind
    if task.runs and kind.policy != "cancel" and not _came_again(history, task):
        return False
    if kind.policy in ("coalesce", "cancel") and history.parking and task.outcome == _SKIPPED:
        rivals = (x for x in history.tasks.values() if x.keys == task.keys and x is not task)
        return any(rival.call.answered > task.call.at for rival in rivals)
    return (
        ((kind.policy == "skip" or kind.remembers) and task.outcome == _SKIPPED)
        or (kind.policy == "raise" and task.outcome == "FAILURE/DuplicateTask")
        or (kind.max_wait is not None and task.outcome == "FAILURE/LockTimeout")
    )


def _failed_as_meant(task):
    return task.outcome == "FAILURE/ArithmeticError" and any(run.failed for run in task.runs)


def _came_again(history, task):
    """A redelivery counts as a new call. A task's own retry does not."""
    firsts = [x for x in task.deliveries if x.attempt == 0]
    if task.failed_puts or len({x.tag for x in firsts}) < len(firsts):
        return True
    # For a direct start, the store's copy is published in place of a redelivery.
    return any(x.direct and x.run and death(history, x, x.acked) for x in firsts)


def _ended_with_chain(task):
    """Celery gives the rest of a chain the state of the link that ended it."""
    ended = task.parent and not task.puts and task.state in ("FAILURE", "REVOKED")
    return ended and task.outcome == task.parent.outcome


def _is_served_by(call, task):
    _, name, keys = call.links[0]
    if task is None or (task.name, task.keys) != (name, keys):
        return False
    if not task.runs:
        return True  # It is judged as a task.
    if task.kind.policy in ("skip", "raise"):
        return any(call.at < delivery.done for delivery in task.deliveries)
    return any(call.at < run.start for run in task.runs)


def _never_sent(history, task):
    call = task.call
    if call.answer or task.parent or task.puts or task.deliveries:
        return None
    if call.answered == inf:
        faults = history.faults_on(call.sender, {"kill_sender"}, call.at, inf)
        return faults and (Allowance.NEVER_SENT, faults[0])
    if faults := history.faults_on(None, {"restart_broker"}, call.at, call.answered):
        return Allowance.BROKER_DOWN, faults[0]
    faults = history.faults_on(None, OUTAGES, call.at - TTL, call.answered)
    return task.kind.ordered and faults and (Allowance.NOT_SENT, faults[0])


def _died_with_worker(history, task):
    """Without ``acks_late``, its last delivery was taken up and then killed.

    The store keeps a call that has waited until it has its keys. Only Celery can end it sooner,
    which it does if a pool child dies.
    """
    if task.kind.acks_late or not task.deliveries:
        return None
    last = task.deliveries[-1]
    is_stored = any(parked < last.fetched for _, parked in task.parks) and not last.asks
    if is_stored and task.error != "WorkerLostError":
        return None
    fault = death(history, last, last.done)
    return fault and (Allowance.ACKNOWLEDGED_EARLY, fault)


def _failed_at_shutdown(history, task):
    """Celery can't cancel a task on the solo pool, and its error is raised inside the task."""
    if task.outcome != "FAILURE/NotImplementedError":
        return None
    for x in (x for x in task.handlers if x.worker.startswith("solo")):
        if faults := history.faults_on(x.worker, {"cold_shutdown"}, x.began, x.done):
            return Allowance.FAILED_AT_SHUTDOWN, faults[0]
    return None


def _hidden_by_a_frozen_copy(history, task):
    """Its last attempt ran to its end while a delivery that retried or waited was frozen."""
    last = [x for x in task.runs if x.ended and x.delivery.attempt == task.kind.retries]
    for x in task.deliveries if task.state == "RETRY" and last else ():
        for fault in history.faults_on(x.worker, {"short_freeze", "long_freeze"}, x.began, x.done):
            if x.run not in last and fault.since < last[0].last_seen < fault.until:
                return Allowance.HIDDEN_STATE, fault
    return None


def _lost_in_pop(history, task, popped):
    """The broker had it and no worker got it: it was popped, and not yet noted as unacked."""
    if history.broker != "redis":
        return None
    attempt = max((put.attempt for put in task.puts), default=0)
    for put in reversed([put for put in task.puts if put.attempt == attempt]):
        # A put is noted once it is confirmed, which may be after its fetch.
        fetches = (x.fetched for x in task.deliveries if x.tag == put.tag)
        if any(fetched > put.at or not put.restored for fetched in fetches):
            continue
        # A frozen worker can sit on a reply while later messages pass.
        latest = _overtaken(history, put) + 4 * TTL
        for fault in history.faults:
            in_time = put.at <= fault.until and _stopped_reading(history, fault) <= latest
            if in_time and popped[fault] < _POPS_LOST.get(fault.kind, 0):
                popped[fault] += 1
                return Allowance.POPPED, fault
    return None


def _stopped_reading(history, fault):
    """A worker that is shutting down leaves a reply unread until its pool has stopped."""
    shutdowns = history.faults_on(fault.victim, {"warm_shutdown"}, -inf, fault.since)
    return min(x.since for x in (fault, *shutdowns))


def _overtaken(history, put):
    """When a message that was put later was fetched, and so this one had left the queue."""
    later = {x.tag for task in history.tasks.values() for x in task.puts if x.at > put.at}
    later -= {x.tag for task in history.tasks.values() for x in task.puts if x.restored}
    return min((x.fetched for x in history.deliveries.values() if x.tag in later), default=inf)
