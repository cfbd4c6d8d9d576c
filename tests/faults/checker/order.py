"""Rule 5: ordered calls start in the order of sending, and no waiter in line starves."""

from collections import defaultdict
from math import inf

from tests.faults.checker.causes import OUTAGES, cut_off, partings, unreleased
from tests.faults.checker.findings import Breach, Excuse
from tests.faults.checker.manual import Allowance
from tests.faults.terms import SWEEP, TTL


def check(history):
    for runs in history.runs_by_key().values():
        yield from _inversions(history, [run for run in runs if run.delivery.task.kind.ordered])
    yield from _starvation(history)


def _inversions(history, runs):
    """Two calls are in order if one was answered before the other was made. Every run counts."""
    newest = None
    for run in runs:
        call = run.delivery.task.call
        if newest and call.answer and call.answered < newest.delivery.task.call.at:
            yield _excuse(history, run) or Breach(5, f"{run} started after the later {newest}")
        elif not newest or call.at > newest.delivery.task.call.at:
            newest = run


def _excuse(history, run):
    delivery = run.delivery
    if run.assured < run.start and (fault := cut_off(history, delivery, run.start)):
        return Excuse(run, Allowance.STALE_START, fault)
    task, attempt = delivery.task, delivery.attempt
    for before in (x.delivery for x in task.runs if x.delivery.attempt == attempt - 1):
        if faults := partings(history, before, before.done):
            return Excuse(run, Allowance.RETRY_BY_BROKER, faults[0])
    return None


def _starvation(history):
    """The oldest waiter on its keys is passed by no call that arrived after it joined the line.

    One with several keys lets others use a free key while it waits for an older call or a holder
    elsewhere. So a call may still start that was woken then: one for each key.
    """
    by_key = defaultdict(list)
    for task in history.tasks.values():
        if task.kind.policy in ("queue", "lock") and task.kind.shared and not task.kind.ordered:
            for key in task.keys:
                by_key[key].append(task)
    for task in dict.fromkeys(task for tasks in by_key.values() for task in tasks):
        if task.kind.limit > 1 or task.kind.need in ("slots", "rate"):
            continue  # Several are woken at once, and start in any order.
        others = dict.fromkeys(x for key in task.keys for x in by_key[key] if x is not task)
        for since, until in _in_line(history, task):
            passed = list(_passers(history, task, others, since, until))
            if len(passed) > (len(task.keys) if task.keys[1:] else 0):
                yield Breach(5, f"{task} was passed in line by {', '.join(map(str, passed[:3]))}")


def _in_line(history, task):
    ends = [*task.wakes.values(), *(run.start for run in task.runs)]
    if task.kind.policy == "lock" and task.parks:
        # Its entry expires unless it is renewed, which a death or an outage prevents.
        sender, since = task.call.sender, task.parks[0][0] - TTL
        ends += [x.since for x in history.faults_on(sender, {"kill_sender", *OUTAGES}, since, inf)]
    for began, parked in task.parks[:1] if task.kind.policy == "lock" else task.parks:
        yield parked, min((end for end in ends if end >= began), default=inf)


def _passers(history, task, others, since, until):
    first_chance = _first_chance(history, task, others, since) if task.keys[1:] else -inf
    for other in others:
        is_fellow_reader = task.kind.need == other.kind.need == "reader"
        if other.arrived > since and not is_fellow_reader:
            yield from (run for run in other.runs if first_chance < run.start < until)


def _first_chance(history, task, others, since):
    """When the older waiters have started, and the holders of that moment have let go."""
    now = max([since, *(run.start for x in others if x.arrived <= since for run in x.runs)])
    rivals = (x for x in history.tasks.values() if set(x.keys) & set(task.keys) and x is not task)
    ends = (unreleased(history, x) for rival in rivals for x in rival.deliveries if x.began <= now)
    return max([now, *(free + SWEEP if fault else free for fault, free in ends)])
