"""Which fault, if any, did a given thing to a given delivery."""

from math import inf

from tests.faults.terms import TTL

OUTAGES = {"restart_backend", "fail_over"}
_PARTING = {"short_freeze", "long_freeze", "cut", "silence", "delay", "drop_replies", *OUTAGES}
_DEADLY = {"kill_worker", "cold_shutdown", "kill_child", "kill_sender"}


def partings(history, delivery, until):
    """The faults that stood between its worker and the store, from when its child took it."""
    window = delivery.began, until
    found = history.faults_on(delivery.worker, _PARTING, *window)
    # A lease outlives the loss of one minority. A second can take the rest of its nodes.
    return found + history.faults_on(None, {"lose_minority"}, *window)[1:]


def cut_off(history, delivery, until):
    """The fault that kept its worker from the store for long enough to end a lease.

    That takes half a TTL: a third has passed when a renewal is due, and a retry takes its time.
    """

    def seconds(fault):
        return min(fault.until, until) - max(fault.since, delivery.began)

    found = partings(history, delivery, until)
    return max(found, key=seconds) if sum(map(seconds, found)) >= TTL / 2 else None


def death(history, delivery, until):
    """The fault that killed its worker, or the child that had it, before that time."""
    for fault in history.faults_on(delivery.worker, _DEADLY, delivery.fetched, until):
        if fault.child is None or delivery.child in (fault.child, None):
            return fault
    return None


def unreleased(history, delivery):
    """The fault that may have kept it from releasing its keys, and when they were free at last."""
    if fault := death(history, delivery, delivery.done):
        return fault, fault.until + TTL + history.lag
    end = delivery.done
    found = partings(history, delivery, end) + history.faults_on(
        None, {"lose_minority"}, delivery.began, end
    )
    if found and end < inf:
        return found[0], end + TTL + history.lag
    return None, end


def could_hold(history, run, since, until):
    """Whether the run's lease, or its minimum hold, may have been in the store in that time."""
    delivery = run.delivery
    free = max(unreleased(history, delivery)[1], run.start + delivery.task.kind.min_hold)
    return delivery.began <= until and since <= free + (history.lag if run.holds_on else 0)
