"""The promises. Each check reads the record of a run, and yields what is wrong with it.

A check makes an exception only for a fault that struck the call or the process in question.
"""

import math
from collections import Counter, defaultdict
from itertools import pairwise

from celery import states

from celery_dlock.errors import DuplicateTask, LockTimeout
from tests.simulation.celery_side import Failed
from tests.simulation.faults import STALL
from tests.simulation.scheduler import Violation
from tests.simulation.tasks import DEBOUNCE, HOLD, RATES, READER, TTL

#: How much later than booked a body may start. A step is held up for 30 ms at most.
_RATE_SLACK = 0.1
#: How many later calls may start before the oldest call, on the keys and rates that it needs.
_MOST_OVERTAKES = 8


class Record:
    def __init__(self, world):
        self.world, self.case, self.calls = world, world.case, world.case.calls
        self.runs = sorted((r for call in self.calls for r in call.runs), key=lambda r: r.start)
        #: By key: each run that held it, with its limit, in the order of their starts.
        self.holders = defaultdict(list)
        for run in self.runs:
            for key, limit in run.call.holds.items():
                self.holders[key].append((run, limit))
        #: There was no fault, and no message took longer than a turn lasts.
        self.is_calm = not world.faults and self.case.transit[1] < TTL / 2


def exclusion(record):
    for key, holders in record.holders.items():
        inside = []
        for run, limit in holders:
            if run.was_stalled:
                continue
            inside = [(other, its) for other, its in inside if other.end > run.start]
            if len(inside) >= limit or any(its != limit for _, its in inside):
                yield f"{run} holds {key!r} beside {inside[0][0]}"
            inside.append((run, limit))


def fences(record):
    for key, holders in record.holders.items():
        writers = [run for run, limit in holders if limit == 1 and not run.was_stalled]
        for first, second in pairwise(writers):
            if second.fences[key] <= first.fences[key]:
                yield f"{second} has no greater fence on {key!r} than {first}"


def pauses(record):
    for pause in record.case.pauses:
        for run in record.runs:
            is_inside = pause.since < run.asked and run.start < pause.until
            if is_inside and pause.key in (*run.call.holds, *run.call.kind.rates):
                yield f"{run} started while {pause.key!r} was paused"


def rates(record):
    for key, (interval, burst) in RATES.items():
        due = -math.inf
        for run in record.runs:
            if key in run.call.kind.rates and not run.was_stalled:
                if run.start < due - (burst - 1) * interval - _RATE_SLACK:
                    yield f"{run} started too soon for the rate {key!r}"
                due = max(due, run.start) + interval


def outcomes(record):
    """Each call that was sent has run to its end, or has a state that says why not."""
    for call in record.calls:
        if call.sent == math.inf or call.stand_in or _may_be_lost(call) or _was_overwritten(call):
            continue
        last = 0 if call.kind.is_local else len(call.retries)
        if any(run.attempt == last and run.end < math.inf for run in call.runs):
            if call.state not in states.READY_STATES:
                yield f"{call} has run, but is {call.state}"
        elif not _has_an_excuse(call):
            yield f"{call} never ran to its end. It is {call.state}: {call.result!r}"


def _may_be_lost(call):
    """As in plain Celery, a crash loses a message that was acknowledged early."""
    if call.kind.is_local:
        return any(v.crashed or v.process.stalls for v in call.visits) or bool(call.faults)
    return not call.kind.option("acks_late", True) and any(v.crashed for v in call.visits)


def _was_overwritten(call):
    """One copy has ended while a frozen worker was about to store RETRY for another."""
    ends = [visit.left for visit in call.visits if visit.state in states.READY_STATES]
    waits = [visit for visit in call.visits if visit.state == states.RETRY]
    return call.state == states.RETRY and any(
        v.arrived <= end <= v.left and v.process.was_stalled(v.arrived, v.left)
        for v in waits
        for end in ends
    )


def _must_run_on(call):
    """A call that has started is never skipped. If a crash ended its first run, it may join."""
    return any(call.kind.policy != "join" or not run.crashed for run in call.runs)


def _has_an_excuse(call):
    policy, error = call.kind.policy, call.result
    if call.revoked_at < math.inf and call.state == states.REVOKED:
        return True
    if isinstance(error, LockTimeout):
        patience = TTL if call.kind.is_local else call.kind.option("lock_max_wait", math.inf)
        return max(visit.left for visit in call.visits) - call.sending >= patience
    if _must_run_on(call):
        return False
    if call.state == states.REVOKED:
        return policy in ("skip", "coalesce")
    if policy == "join":
        return call.state == states.SUCCESS or isinstance(error, Failed)
    return policy == "raise" and isinstance(error, DuplicateTask)


def repeats(record):
    """An attempt runs again only for a delivery that the broker repeated, or after a stall."""
    for call in record.calls:
        for attempt, count in Counter(run.attempt for run in call.runs).items():
            if count > 1:
                visits = [visit for visit in call.visits if visit.attempt <= attempt]
                allowed = sum(v.crashed or v.process.was_stalled(v.arrived, v.left) for v in visits)
                if count > 1 + allowed + len(call.faults):
                    yield f"attempt {attempt} of {call} ran {count} times"


def rivals(record):
    """A call is skipped, refused or not sent only for the sake of another."""
    for call in record.calls:
        if call.stand_in:
            has_rival = _stands_in(record.world.calls[call.stand_in], call)
        elif _must_run_on(call) or call.state not in states.READY_STATES or _gave_up(call):
            continue
        elif call.kind.policy == "join":
            has_rival = _was_joined(record.world.calls[str(call.result)], call)
        elif call.kind.policy == "coalesce":
            has_rival = any(_supersedes(other, call) for other in record.calls)
        else:
            has_rival = any(_was_in_the_way(other, call) for other in record.calls)
        if not has_rival:
            yield f"{call} was turned away, but had no rival"


def _gave_up(call):
    is_revoked = call.revoked_at < math.inf and call.state == states.REVOKED
    return is_revoked or call.kind.is_local or isinstance(call.result, LockTimeout)


def _was_joined(other, call):
    return other.holds == call.holds and any(_held_until(r) >= call.sending for r in other.runs)


def _stands_in(other, call):
    if (other.kind_name, other.a) != (call.kind_name, call.a) or other.stand_in:
        return False
    if other.kind.policy == "queue":  # Its body must still see what the caller has written.
        return other.revoked_at < math.inf or any(r.start >= call.sending for r in other.runs)
    return any(_held_until(visit) >= call.sending for visit in other.visits)


def _supersedes(other, call):
    is_equal = (other.kind_name, other.a) == (call.kind_name, call.a)
    is_later = (other.sending, other.id) > (call.sending, call.id)
    return is_equal and is_later and (bool(other.runs) or other.revoked_at < math.inf)


def _was_in_the_way(other, call):
    if other is call or not other.holds.keys() & call.holds.keys():
        return False
    return any(
        theirs.arrived <= mine.left and _held_until(theirs) >= mine.arrived
        for theirs in other.visits
        if theirs.start is not None or theirs.crashed or theirs.process.stalls or other.faults
        for mine in call.visits
    )


def _held_until(visit):
    troubled = visit.crashed or visit.process.stalls or visit.call.faults
    return visit.left + (TTL + STALL if troubled else HOLD)


def order(record):
    """An ordered call starts once those that were sent before it have ended, with their retries."""
    for holders in record.holders.values():
        latest = None
        for run, limit in holders:
            if limit > 1 or not run.call.kind.option("lock_ordered"):
                continue
            if any(x.was_stalled and x.start <= run.start for x in run.call.runs):
                continue  # A holder that has lost its lease runs late.
            earlier = (x for x in run.call.runs if x.attempt < run.attempt)
            if any(x.missed_the_store or x.process.was_stalled(x.asked, x.left) for x in earlier):
                continue  # It may also send a retry late, or through the broker.
            same = (x for x in run.call.runs if x.attempt == run.attempt and x.start < run.start)
            if any(x.missed_the_store and x.crashed for x in same):
                continue  # It may have ended and left the line, but with no done marker.
            if latest and run.call.sent < latest.call.sending:
                yield f"{run} was sent before {latest}"
            if latest is None or run.call.sending > latest.call.sending:
                latest = run


def fairness(record):
    """First come, first served, among the calls that wait for one key and nothing else."""
    for key, holders in record.holders.items() if record.is_calm else ():
        if any(c.parked < math.inf and not _stands_in_line(c) for c in record.calls):
            continue  # Such a call comes from the line of a pause or a need, and may be the oldest.
        latest = {}
        for run, limit in holders:
            call = run.call
            if run.attempt or not _stands_in_line(call) or limit not in (1, READER):
                continue
            for its, other in latest.items():
                is_simple = len(call.holds) + len(call.kind.rates) == 1
                if is_simple and 1 in (limit, its) and call.parked < _came(other.call):
                    yield f"{other} overtook {run} on {key!r}"
            if limit not in latest or _came(call) > _came(latest[limit].call):
                latest[limit] = run


def _stands_in_line(call):
    return call.kind.policy == "queue"


def _came(call):
    return min(call.parked, call.visits[0].arrived)


def _first_chance(record, call, now):
    """When the present holders of its exclusive keys have ended, and its rates allow a start."""
    keys = [key for key, limit in call.holds.items() if limit == 1]
    ends = [run.end for key in keys for run, _ in record.holders[key] if run.start <= now]
    return max([now, *ends]) + max((RATES[rate][0] for rate in call.kind.rates), default=0)


def starvation(record):
    """Once no older call waits, a call with several needs is soon served."""
    if not record.is_calm or record.case.pauses:
        return
    waiters = sorted((c for c in record.calls if c.parked < math.inf), key=lambda c: c.parked)
    oldest_since = 0.0
    for call in waiters:
        needs = {*call.holds, *call.kind.rates}
        if len(needs) > 1 and call.runs and _stands_in_line(call):
            since = _first_chance(record, call, max(oldest_since, call.parked))
            until = call.runs[0].start
            others = [r.call for r in record.runs if since < r.start < until]
            ahead = [c for c in others if _stands_in_line(c) and needs & {*c.holds, *c.kind.rates}]
            if len(ahead) > _MOST_OVERTAKES:
                yield f"{call} was the oldest waiter, and {len(ahead)} calls overtook it"
        oldest_since = max([oldest_since, *(visit.left for visit in call.visits)])


def debounce(record):
    calls = [call for call in record.calls if call.kind_name == "debounce" and record.is_calm]
    for run in (run for call in calls for run in call.runs if not run.attempt):
        for other in calls:
            if other.a == run.call.a and other.visits and other.revoked_at == math.inf:
                came = other.visits[0]
                if run.start - DEBOUNCE + 0.002 < came.arrived and came.left < run.asked:
                    yield f"{run} started too soon after {came}"


def draining(record):
    if names := record.world.store.waitlist.names():
        yield f"no one wakes {names}"
    for name, tenures in record.world.store.scan():
        if not record.world.faults and name.facet == "reservation":
            yield f"{tenures[0].owner} has left its reservation"
        kept = [t for t in tenures if t.running and t.owner != "pause" and name.facet == "lock"]
        if kept and record.is_calm:
            yield f"a lease on {name.key!r} is left"
    # A turn expires if its call waits that long for a worker slot.
    has_free_slots = record.is_calm and all(call.seconds < TTL for call in record.calls)
    for key, owner in record.world.expired if has_free_slots else ():
        if owner != "pause" and not any(c.kind.option("lock_min_hold") for c in record.calls):
            yield f"a lease on {key!r} was left to expire"


CHECKS = (
    *(exclusion, fences, pauses, rates, draining, outcomes),
    *(repeats, rivals, order, fairness, starvation, debounce),
)


def check(world):
    record = Record(world)
    for each in CHECKS:
        for text in each(record):
            raise Violation(each.__name__, text)
