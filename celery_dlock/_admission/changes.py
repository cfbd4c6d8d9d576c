"""Each thing that can happen to a waiter, written as changes to rows."""

import json
from collections.abc import Iterable

from celery_dlock._admission import quiet, state
from celery_dlock._admission.waiter import UNSTAMPED, Waiter
from celery_dlock._core.holders import Caller, as_shared
from celery_dlock._core.ids import token
from celery_dlock._core.needs import CALLS, UNLIMITED, Need, line_of
from celery_dlock.backends import Claim, Name
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import Batch, Change, Delete, Guard, Has, Lacks, Load, Put, micros

#: Workers forget a revocation after three hours, so a parked message visits one before that.
LONGEST_STAY = 3600.0
_MOVING = 0.5
_LONGEST_TURN, _LONGEST_SILENCE = 3600.0, 86400.0


def is_unchanged(waiter: Waiter) -> Guard:
    return Has((*waiter.lines, state.roster_of(waiter))[0], waiter.id, waiter.version)


def is_absent(waiter: Waiter) -> Guard:
    return Lacks(state.roster_of(waiter), waiter.id)


def own_leases(waiter: Waiter) -> list[Has]:
    """Those that any delivery of its message would have."""
    return [Has(need.name, waiter.tag) for need in waiter.needs if need.is_lease and waiter.tag]


def renewed(waiter: Waiter, **fields: object) -> Waiter:
    """The waiter's next version."""
    return waiter._replace(**{"version": token(), **fields})  # type: ignore[arg-type]


def restated(old: Waiter, new: Waiter) -> list[Change]:
    """Also has the sweep look at each line that this changes, in case this process dies."""
    data, needs = new.dump(), {need.line: need for need in new.stages}
    changes: list[Change] = [Delete(line, old.id) for line in old.lines if line not in new.lines]
    for name in state.roster_of(new), *new.lines:
        at = new.place_at(needs[name])[1] if name in needs else new.rank
        row = Put(name, new.id, new.version, data, at, "zero", 1, new.tier)
        changes.append(row._replace(at=0, base="stamp") if at == UNSTAMPED else row)
    same = set(old.lines) & set(new.lines) if old.turn == new.turn else set()
    return changes + [scheduled(x) for x in dict.fromkeys(old.lines + new.lines) if x not in same]


def stored(waiter: Waiter, message: str, due_in: float) -> list[Change]:
    changes = [*restated(waiter._replace(lines=()), waiter), due(waiter, due_in)]
    if not waiter.listener:
        changes += [Put(state.messages_of(waiter), waiter.id, "", message, 0), counted(waiter)]
    return changes + quiet.noted(waiter)


def removed(waiter: Waiter) -> list[Change]:
    """All but its turn."""
    names = [state.roster_of(waiter), *waiter.lines]
    if not waiter.listener:
        names += [state.messages_of(waiter), state.backlog_of(waiter)]
    if waiter.quiet:
        names.append(state.items_of(waiter))
    return [
        *(Delete(name, waiter.id) for name in names),
        Delete(state.DUE, state.due_id(waiter)),
        *map(scheduled, waiter.lines),
    ]


def counted(waiter: Waiter) -> Change:
    return Put(state.backlog_of(waiter), waiter.id, "", "", micros(waiter.since), "zero")


def due(waiter: Waiter, seconds: float) -> Change:
    where = json.dumps([waiter.id, *waiter.home, waiter.tag])
    return Put(state.DUE, state.due_id(waiter), "", where, micros(seconds))


def scheduled(line: Name, seconds: float = 0.0) -> Put:
    """The new owner tells a sweep that its own look at the line is out of date."""
    return Put(state.SCHEDULE, state.schedule_id(line), token(), json.dumps(line), micros(seconds))


def unscheduling(line: Name) -> Batch:
    return Batch([Load(line, 0, 0)], [Delete(state.SCHEDULE, state.schedule_id(line))])


def put_off(change: Change) -> Change:
    """While a line keeps moving, the sweep need not look at it."""
    if isinstance(change, Put) and change.name == state.SCHEDULE:
        return change._replace(at=micros(_MOVING))
    return change


def turn_given(waiter: Waiter) -> list[Change]:
    """An ordered call that is woken as it parks has no rank yet, but is older than any other."""
    rank = 0 if waiter.is_ordered and waiter.rank == UNSTAMPED else waiter.rank
    # A listener would not hear that its turn was taken over, and the next waiter would pass it.
    handed = waiter.handed or bool(waiter.listener)
    facts = {"rank": rank, "handed": handed, **leases_beside(waiter.needs)}
    info = Caller(waiter.task_name or None, waiter.task_id or None).info(**facts)
    needs = (need for need in waiter.needs if need.has_turns)
    return leases_put(needs, Claim(waiter.turn, turn_seconds(waiter), info))


def debounce_ended(waiter: Waiter, now: int) -> list[Change]:
    """From now on, no call takes over the deadline of one that has waited before."""
    ran = Put(state.last_run_of(waiter), "run", "", "", micros(waiter.ttl), weight=now)
    return [ran] if waiter.order and waiter.not_before else []


def turn_ended(waiter: Waiter) -> list[Change]:
    """For a turn that was not used."""
    changes: list[Change] = []
    for need in waiter.needs if waiter.turn else ():
        if need.has_turns:
            changes.append(Delete(need.name, leases.id_of(waiter.turn), waiter.turn))
        elif need.kind == "rate":
            changes.append(Delete(need.name, state.WAKE))
    return changes + [scheduled(line) for line in lines_freed_by(waiter)]


def lines_freed_by(waiter: Waiter) -> list[Name]:
    return [need.line for need in waiter.needs if waiter.turn and need.facet != CALLS]


def leases_put(needs: Iterable[Need], claim: Claim) -> list[Change]:
    """The minimum hold is for the call's own keys."""
    changes: list[Change] = []
    for need in needs:
        info = as_shared(claim.info) if need.kind == "shared" else claim.info
        hold = 0.0 if need.declared else claim.hold
        changes += leases.put(need.name, claim.owner, info, claim.ttl, hold, need.weight)
    return changes


def leases_beside(needs: Iterable[Need]) -> dict[str, object]:
    """For a lease's info. From it, a worker's main process learns what a child holds."""
    names = [need.name for need in needs if need.declared and need.is_lease]
    return {"leases": names} if names else {}


def lease_ended(name: Name, owner: str, *, keep_hold: bool) -> list[Batch]:
    """The first batch applies if the owner had a running lease, and the last if anyone waits."""
    running, *hold = leases.delete(name, owner, keep_hold=keep_hold)
    batches = [Batch([Has(name, leases.id_of(owner), owner)], [running])]
    batches += [Batch((), hold)] if hold else []
    if name.facet == CALLS:  # No one waits there.
        return batches
    line = line_of(name)
    return [*batches, Batch([Load(line, 1, UNLIMITED)], [scheduled(line)])]


def marked(name: Name, marker: Claim) -> list[Change]:
    ended = leases.delete(name, marker.replacing, keep_hold=True) if marker.replacing else []
    return [
        *ended,
        *(leases.put(name, marker.owner, marker.info, marker.ttl) if marker.ttl else ()),
    ]


def turn_seconds(waiter: Waiter) -> float:
    """Twice as long after each miss, or no turn might outlast a slow broker."""
    return max(waiter.ttl, min(waiter.ttl * 2 ** min(waiter.misses, 16), _LONGEST_TURN))


def silence_seconds(waiter: Waiter, first: float) -> float:
    """How long to wait for a worker before the message is sent again. Its queue may have none.

    One copy makes up for a sender that died. If that too is unanswered, the queue is more likely
    long, and further copies would make it longer.
    """
    seconds = first * 2 ** min(waiter.misses + 2, 24) if waiter.misses else first
    return float(min(seconds, max(first, _LONGEST_SILENCE)))


def stay_seconds(waiter: Waiter, now: float) -> float:
    """Until a waiter in line is sent to a worker, to be ended or checked."""
    stay = silence_seconds(waiter, LONGEST_STAY) if waiter.reason else LONGEST_STAY
    return max(min(waiter.until - now, stay), 0) if waiter.until else stay
