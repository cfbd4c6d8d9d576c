"""The promises. Each check reads the record of a run, and yields what is wrong with it.

A check makes an exception only for a fault that struck the call or the process in question.
"""

import math
from collections import Counter, defaultdict
from itertools import combinations, pairwise

from billiard.exceptions import WorkerLostError
from celery import states

from celery_dlock.errors import DuplicateTask, LockTimeout, TaskSkipped
from tests.simulation.celery_side import Failed
from tests.simulation.faults import JITTER, SLOW, STALL, Fault
from tests.simulation.scheduler import Violation
from tests.simulation.tasks import DEBOUNCE, HOLD, MOST_ITEMS, QUOTAS, RATES, READER, TTL

#: How much later than booked a body may start. A step is held up for 30 ms at most.
_RATE_SLACK = 0.1
#: How many later calls may start before the oldest call, on the keys and rates that it needs.
_MOST_OVERTAKES = 8
#: How long after its start a call's process tells the store of that.
_BEGINNING = 0.01
#: How soon after a later call was sent a body is interrupted.
_CANCELLING = 0.5
_FAILURES = (Fault.LOST_REQUEST, Fault.LATE_REQUEST, Fault.LOST_REPLY)
_CRASHES = (Fault.CRASH, Fault.CHILD_CRASH)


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

    def numbers(self, run, key, own):
        """Those that may have been in force as it was admitted."""
        for override in (each for each in self.case.overrides if each.key == key):
            if override.since < run.asked and run.start < override.until:
                return {override.value}
            if override.earliest <= run.start and run.asked <= override.latest:
                return {override.value, own}
        return {own}


def exclusion(record):
    for key, holders in record.holders.items():
        inside = []
        for run, limit in holders:
            if run.was_stalled:
                continue
            inside = [(other, its) for other, its in inside if other.end > run.start]
            inside.append((run, limit))
            taken = sum(other.call.kind.cost for other, _ in inside)
            if taken > max(record.numbers(run, key, limit)) or any(x != limit for _, x in inside):
                yield f"{run} holds {key!r} beside {[str(other) for other, _ in inside[:-1]]}"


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
            if is_inside and pause.key in run.call.needs:
                yield f"{run} started while {pause.key!r} was paused"


def rates(record):
    """Each rate that a key has had holds among the runs that had no faster one."""
    for key, (interval, burst) in RATES.items():
        runs = [run for run in record.runs if key in run.call.kind.rates and not run.was_stalled]
        allowed = [max(record.numbers(run, key, 1 / interval)) for run in runs]
        for rate in set(allowed):
            due = -math.inf
            for run in (run for run, its in zip(runs, allowed, strict=True) if its <= rate):
                if not rate or run.start < due - (burst - 1) / rate - _RATE_SLACK:
                    yield f"{run} started too soon for the rate {key!r}"
                due = max(due, run.start) + run.call.kind.cost / rate


def quotas(record):
    """Each run has spent its cost between its request and its start."""
    for key, (units, period) in QUOTAS.items():
        runs = [run for run in record.runs if key in run.call.kind.rates]
        for last in runs:
            within = [x for x in runs if last.start - period < x.asked and x.start <= last.start]
            most = max(max(record.numbers(x, key, units)) for x in [last, *within])
            if (spent := sum(run.call.kind.cost for run in within)) > most:
                yield f"with {last}, {spent} of the quota {key!r} was spent in one period"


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
    crashed = [visit for visit in call.visits if visit.crashed]
    if isinstance(call.result, WorkerLostError):  # Celery has failed it, since its child died.
        return bool(crashed)
    # The store keeps a woken call until it has its leases.
    return not _acks_late(call) and any(v.woken is None or v.fences is not None for v in crashed)


def _acks_late(call):
    return call.kind.option("acks_late", True)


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
    """A call that has started is never skipped.

    If a crash ended its first run, its policy applies to the redelivery.
    """
    is_refused = isinstance(call.result, TaskSkipped | DuplicateTask)
    if is_refused and call.kind.policy in ("skip", "raise", "coalesce"):
        return any(run.attempt or not run.crashed for run in call.runs)
    return any(call.kind.policy != "join" or not run.crashed for run in call.runs)


def _has_an_excuse(call):
    policy, error = call.kind.policy, call.result
    if call.revoked_at < math.inf and call.state == states.REVOKED:
        return True
    if isinstance(error, LockTimeout):
        patience = TTL if call.kind.is_local else call.kind.option("lock_max_wait", math.inf)
        return max(visit.left for visit in call.visits) - call.sending >= patience
    if call.kind.option("lock_remember"):
        return call.state == states.REVOKED and not any(run.attempt for run in call.runs)
    if policy == "cancel":
        return call.state == states.REVOKED and isinstance(error, TaskSkipped)
    if _must_run_on(call):
        return False
    if call.state == states.REVOKED:
        return policy in ("skip", "coalesce")
    if policy in ("join", "collect"):
        return call.state == states.SUCCESS or isinstance(error, Failed)
    return policy == "raise" and isinstance(error, DuplicateTask)


def repeats(record):
    """An attempt runs again only for a delivery that the broker repeated, or after a stall."""
    for call in record.calls:
        counts = Counter(run.attempt for run in call.runs)
        for attempt, count in counts.items():
            if count > 1:
                visits = [visit for visit in call.visits if visit.attempt <= attempt]
                allowed = sum(_may_come_again(record, visit) for visit in visits)
                is_sent_twice = counts[attempt - 1] > 1  # Each run sends a retry of its own.
                if is_sent_twice or not all(map(_knew_of_a_copy, _before_the_last(call, attempt))):
                    allowed += sum(fault not in _CRASHES for fault in call.faults)
                if count > 1 + allowed:
                    yield f"attempt {attempt} of {call} ran {count} times"


def _before_the_last(call, attempt):
    return sorted((x for x in call.runs if x.attempt == attempt), key=lambda x: x.start)[:-1]


def _knew_of_a_copy(run):
    """Then it leaves a done marker, unless it dies before it can repeat a release that failed."""
    if run.missed_the_store and run.process.died < run.left + TTL:
        return False
    copies = (x for x in run.call.visits if x is not run and x.attempt == run.attempt)
    return any(run.start <= x.arrived and x.left < run.end and not x.was_troubled for x in copies)


def _may_come_again(record, visit):
    if visit.process.was_stalled(visit.arrived, visit.left):
        return True
    if not visit.crashed or _acks_late(visit.call):
        return visit.crashed
    # Its whole worker was killed before the store had heard of its start.
    heard = (visit.start or math.inf) + _BEGINNING + 2 * (record.case.distance + JITTER)
    heard += 2 * SLOW * sum(x > visit.arrived - SLOW for x in visit.process.mishaps)
    return visit.woken is not None and visit.process.main.is_dead and visit.left < heard


def rivals(record):
    """A call is skipped, refused or not sent only for the sake of another."""
    for call in record.calls:
        if call.stand_in:
            has_rival = _stands_in(record.world.calls[call.stand_in], call)
        elif _must_run_on(call) or call.state not in states.READY_STATES or _gave_up(call):
            continue
        elif call.kind.policy in ("cancel", "collect"):
            continue  # See `successors` and `results`.
        elif call.kind.policy == "join":
            has_rival = _was_joined(record.world.calls[str(call.result)], call)
        elif call.kind.option("lock_remember"):
            has_rival = any(run.end <= call.visits[-1].left for run in _successes(record, call))
        elif call.kind.policy == "coalesce":
            has_rival = any(_supersedes(other, call) for other in record.calls)
        else:
            has_rival = any(_was_in_the_way(other, call) for other in record.calls)
        if not has_rival:
            yield f"{call} was turned away, but had no rival"


def _successes(record, call):
    """The runs of equal calls that have ended well."""
    runs = (run for run in record.runs if run.call is not call and run.call.holds == call.holds)
    return [x for x in runs if x.attempt == len(x.call.retries) and not x.call.fails]


def memory(record):
    """No call starts after an equal one has succeeded, unless a fault struck that."""
    for run in (x for x in record.runs if x.call.kind.option("lock_remember") and not x.attempt):
        for other in _successes(record, run.call):
            if other.end < run.asked and not other.was_troubled:
                yield f"{run} started after {other} had succeeded"


def _gave_up(call):
    is_revoked = call.revoked_at < math.inf and call.state == states.REVOKED
    is_lost = isinstance(call.result, WorkerLostError)
    return is_revoked or is_lost or call.kind.is_local or isinstance(call.result, LockTimeout)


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
    is_later = (other.dated, other.id) > (call.dated, call.id)
    if not (other.has_read_the_clock and call.has_read_the_clock):
        is_later = other is not call and _is_later(other, call)
    return is_equal and is_later and (bool(other.runs) or other.revoked_at < math.inf)


def _was_in_the_way(other, call):
    if other is call or not other.holds.keys() & call.holds.keys():
        return False
    return any(
        theirs.arrived <= mine.left and _held_until(theirs) >= mine.arrived
        for theirs in other.visits
        if theirs.start is not None or theirs.was_troubled
        for mine in call.visits
    )


def _held_until(visit):
    return visit.left + (TTL + STALL if visit.was_troubled else HOLD)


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
            if latest and run.call.sent < latest.call.sending:
                yield f"{run} was sent before {latest}"
            if latest is None or run.call.sending > latest.call.sending:
                latest = run


def fairness(record):
    """First come, first served, among the calls that wait for one key and nothing else."""
    for key, holders in record.holders.items() if record.is_calm else ():
        latest = {}
        for run, limit in holders:
            call = run.call
            if run.attempt or not _stands_in_line(call) or limit not in (1, READER):
                continue
            for (its, urgency), other in latest.items():
                is_simple = len(call.needs) == 1 and not call.kind.option("lock_fair_by")
                is_behind = urgency <= _urgency(call) and call.parked < _came(other.call)
                if is_simple and 1 in (limit, its) and is_behind:
                    yield f"{other} overtook {run} on {key!r}"
            sort = limit, _urgency(call)
            if sort not in latest or _came(call) > _came(latest[sort].call):
                latest[sort] = run


def _urgency(call):
    return 0 if call.kind.option("lock_ordered") else call.priority


def _woken_alike(record):
    """Each set of waiters with the same task and needs, in the order in which they were woken."""
    alike = defaultdict(list)
    for call in record.calls if record.is_calm else ():
        if (
            call.woken < math.inf
            and _stands_in_line(call)
            and not call.kind.option("lock_max_wait")
        ):
            alike[(call.kind_name, *call.holds)].append(call)
    return [sorted(calls, key=lambda call: call.woken) for calls in alike.values()]


def priority(record):
    """No call is woken while a more urgent one waits for the same things."""
    for calls in _woken_alike(record) if any(call.priority for call in record.calls) else ():
        for other, call in combinations(calls, 2):
            if _urgency(call) > _urgency(other) and call.parked < other.woken < call.woken:
                yield f"{other} was woken before the more urgent {call}"


def turns(record):
    """While a call is the first of its tenant, each other tenant has one turn at each need."""
    fair = [x for x in _woken_alike(record) if x[0].kind.option("lock_fair_by")]
    for calls, call in ((some, each) for some in fair for each in some):
        earlier = [other for other in calls if other.woken < call.woken]
        if any(x.a == call.a and _goes_before(call, x) for x in earlier):
            yield f"{call} was overtaken by a later call of its tenant"
        own = (x for some in fair for x in some if x.a == call.a and x.needs & call.needs)
        woken = (v.woken for x in own for v in x.visits if v.woken is not None)  # Retries too.
        since = max([call.parked, *(each for each in woken if each < call.woken)])
        since += 2 * (record.case.distance + JITTER)  # Another request may have to find it there.
        ahead = Counter(x.a for x in earlier if x.woken > since and x.priority <= call.priority)
        if max(ahead.values(), default=0) > len(call.needs):
            yield f"{call} was the first of its tenant while others had {dict(ahead)} turns"


def _goes_before(call, other):
    return call.parked < other.parked and call.priority >= other.priority


def _stands_in_line(call):
    return call.kind.policy == "queue"


def _came(call):
    return min(call.parked, call.visits[0].arrived)


def _first_chance(record, call, now):
    """When the present holders of its exclusive keys have ended, and its rates allow a start."""
    keys = [key for key, limit in call.holds.items() if limit == 1]
    ends = [run.end for key in keys for run, _ in record.holders[key] if run.start <= now]
    intervals = (RATES[x][0] if x in RATES else QUOTAS[x][1] for x in call.kind.rates)
    return max([now, *ends]) + max(intervals, default=0)


def _joins_the_shared_line(record, call):
    """At a need from ``lock_needs``, the calls with the same keys and needs have one place.

    So the next of them goes behind all that wait there once the one before it has run.
    """
    if not call.kind.option("lock_needs") or len(call.needs) == 1:
        return 0.0
    start, own = call.runs[0].start, {call.a} & call.needs
    earlier = (x for x in record.runs if x.call.needs == call.needs or own & x.call.needs)
    # The sender of an ordered call parks it for its keys alone. A worker finds out its needs.
    seen = min(call.visits[0].left, start) if call.kind.option("lock_ordered") else 0.0
    return max([seen, *(run.end for run in earlier if run.start < start)])


def starvation(record):
    """Once no older call waits, a call with several needs or a high cost is soon served.

    It is in no line while its woken message waits for a worker slot.
    """
    if not record.is_calm or record.case.pauses or record.case.overrides:
        return
    waiters = sorted((c for c in record.calls if c.parked < math.inf), key=lambda c: c.parked)
    oldest_since = 0.0
    for call in waiters:
        if len(call.needs) * call.kind.cost > 1 and call.runs and _stands_in_line(call):
            since = _first_chance(record, call, max(oldest_since, call.parked))
            until = call.runs[0].start
            trips = [(v.woken, v.arrived) for v in call.visits if v.woken is not None]
            others = [r for r in record.runs if since < r.start < until]
            others = [r.call for r in others if not any(a < r.asked < b for a, b in trips)]
            ahead = [c for c in others if _stands_in_line(c) and call.needs & c.needs]
            joined = _joins_the_shared_line(record, call)
            ahead = [x for x in ahead if _urgency(x) <= _urgency(call) and x.parked >= joined]
            if len(ahead) > _MOST_OVERTAKES:
                yield f"{call} was the oldest waiter, and {len(ahead)} calls overtook it"
        oldest_since = max([oldest_since, *(visit.left for visit in call.visits)])


def debounce(record):
    calls = [call for call in record.calls if call.kind_name == "debounce" and record.is_calm]
    for run in (run for call in calls for run in call.runs if not run.attempt):
        for other in calls:
            is_later = other.a == run.call.a and other.dated >= run.call.dated
            if is_later and other.visits and other.revoked_at == math.inf:
                came = other.visits[0]
                if run.start - DEBOUNCE + 0.002 < came.arrived and came.left < (
                    run.woken or run.asked
                ):
                    yield f"{run} started too soon after {came}"


def _peers(record, policy):
    """Each set of calls with that policy, and the same task and key."""
    peers = defaultdict(list)
    for call in record.calls:
        if call.kind.policy == policy:
            peers[call.kind_name, call.a].append(call)
    return peers.values()


def _is_later(other, call):
    """Without the store's clock, two calls whose ``delay`` overlaps have no order."""
    if other.has_read_the_clock and call.has_read_the_clock:
        return other.dated >= call.dated
    return other.sent >= call.sending


def successors(record):
    """Only a later call cancels or replaces one, which says so. So the last runs to its end."""
    for peers in _peers(record, "cancel"):
        calls = [call for call in peers if call.visits]
        if calls and all(isinstance(call.result, TaskSkipped) for call in calls):
            yield f"{calls[-1]} and all its peers were skipped"
        for call in calls:
            later = [other for other in calls if other is not call and _is_later(other, call)]
            for run in (run for run in call.runs if run.interrupted < math.inf):
                if not any(other.sending < run.interrupted for other in later):
                    yield f"{run} was interrupted, but no later call had been sent"
                if run.state != states.REVOKED and not run.crashed:
                    yield f"{run} was interrupted, but has stored {run.state!r}"
            if isinstance(error := call.result, TaskSkipped):
                if not later:
                    yield f"{call} was the last, but was skipped: {error}"
                was_stopped = call.visits[-1].interrupted < math.inf
                if was_stopped and error.holder.task_id not in [other.id for other in later]:
                    yield f"{call} names no later call: {error}"


def cancelling(record):
    """Once a later call has been sent, a call does not start, and its body is soon interrupted."""
    for calls in _peers(record, "cancel") if record.is_calm else ():
        for run in (run for call in calls for run in call.runs):
            sent = min((x.sent for x in calls if x.dated > run.call.dated), default=math.inf)
            keeps_the_gil = run.call.seconds > TTL and record.case.prefork
            if sent < run.arrived:
                yield f"{run} started after a later call had been sent"
            is_late = min(run.end, run.interrupted) > max(sent, run.start) + _CANCELLING
            if is_late and not keeps_the_gil:
                yield f"{run} ran on after a later call had been sent"


def _owners(record, run):
    """The call of each of its items."""
    return [record.world.calls[item.partition(".")[0]] for item in run.items]


def _runs_of(calls):
    return sorted((run for call in calls for run in call.runs), key=lambda run: run.start)


def items(record):
    """Each item is dealt with once. It is given to no run that knows it to be revoked."""
    for calls in _peers(record, "collect"):
        done = {}
        for run in _runs_of(calls):
            owners = set(_owners(record, run))
            if len(set(run.items)) < len(run.items):
                yield f"{run} got an item twice: {run.items}"
            if len(run.items) > MOST_ITEMS and len(owners) > 1:
                yield f"{run} got too many items: {run.items}"
            if not run.attempt and any(call.revoked_at < run.arrived for call in owners):
                yield f"{run} got the items of a revoked call: {run.items}"
            for item in run.done:
                if (first := done.get(item)) and not _may_be_repeated(first, run):
                    yield f"{run} got {item}, which {first} had dealt with"
                done[item] = run
        for call in calls:
            is_due = call.sent < math.inf and not (_gave_up(call) or _may_be_lost(call))
            if is_due and (lost := [item for item in call.items if item not in done]):
                yield f"no run has dealt with {lost}"


def _may_be_repeated(run, again):
    """Its calls stay in line until it has ended, with its retries."""
    calls = run.call, again.call
    if any(x.crashed or x.process.was_stalled(x.arrived, x.left) for c in calls for x in c.visits):
        return True
    if any(x.missed_the_store and x.process.died < x.left + TTL for c in calls for x in c.runs):
        return True  # It died before it could repeat its release, and with that its done marker.
    # Only a retry's list says which items are left. It may be revoked, or twice fail to park.
    is_revoked = run.call.revoked_at < math.inf and run.attempt < len(run.call.retries)
    failures = (sum(x in _FAILURES for x in call.faults) for call in calls if call.retries)
    return is_revoked or max(failures, default=0) > 1


def item_order(record):
    """Items first reach a run in the order of sending. The other arguments are the latest's."""
    for calls in _peers(record, "collect"):
        seen, latest = set(), None
        for run in _runs_of(calls):
            owners = _owners(record, run)
            if not run.attempt:
                if run.items != [item for call in dict.fromkeys(owners) for item in call.items]:
                    yield f"{run} got a list that was split or mixed: {run.items}"
                if any(second.sent < first.sending for first, second in pairwise(owners)):
                    yield f"{run} got its items out of order: {run.items}"
                if run.b != owners[-1].b:
                    yield f"{run} did not get the other arguments of {owners[-1]}"
            for call in (call for call in owners if call not in seen):
                if latest and call.sent < latest.sending and not run.was_stalled:
                    yield f"{run} got the items of {call} after those of {latest}"
                latest = call if not latest or call.sending > latest.sending else latest
            seen.update(owners)


def results(record):
    """A collected call ends as a call did whose runs have dealt with its items."""
    for call in (call for calls in _peers(record, "collect") for call in calls):
        if call.state == states.SUCCESS or isinstance(call.result, Failed):
            runner = record.world.calls[str(call.result)]
            done = {item for run in runner.runs for item in run.done}
            if runner.fails != (call.state == states.FAILURE) or not done.issuperset(call.items):
                yield f"{call} is {call.state} by {runner}, which has dealt with {sorted(done)}"


def draining(record):
    if names := record.world.store.lists():
        yield f"no one wakes {names}"
    for name, tenures in record.world.store.scan():
        if not record.world.faults and name.facet == "reservation":
            yield f"{tenures[0].owner} has left its reservation"
        kept = [t for t in tenures if t.running and t.owner != "pause" and name.facet == "lock"]
        if kept and record.is_calm:
            yield f"a lease on {name.key!r} is left"
    # A turn expires if its call waits that long for a worker slot.
    woken = [visit for call in record.calls for visit in call.visits if visit.woken is not None]
    late = (v.call for v in woken if _ends_turn(v) - v.woken > TTL - record.case.distance - JITTER)
    for key in set(record.world.expired).difference(*(call.holds for call in late)):
        if record.is_calm:
            yield f"a lease on {key!r} was left to expire"


def _ends_turn(visit):
    """A call takes its turn as it arrives. One that joins gives it up once it has its result."""
    return visit.left if visit.call.kind.policy == "join" and visit.start is None else visit.arrived


CHECKS = (
    *(exclusion, fences, pauses, rates, quotas, draining, outcomes),
    *(repeats, rivals, memory, order, fairness, priority, turns, starvation, debounce),
    *(successors, cancelling, items, item_order, results),
)


def check(world):
    record = Record(world)
    for each in CHECKS:
        for text in each(record):
            raise Violation(each.__name__, text)
