"""Decides what happens to a message at a worker. It reads its arguments and nothing else.

arrives ──► Acquire ──► Run
   │           │ the key is held
   ▼           ▼
Inspect ──► was it done already? ──► Drop
            has an equal call succeeded? ──► Skip, Fail, FindResult
            may it take the lease over? ──► Acquire, once more
            is a duplicate delivery running? ──► Wait, quietly
            was it revoked or superseded while parked? ──► Revoke, Skip
            has a run that it joined ended? ──► FindResult ──► Share
            does its policy end it? ──► CheckHolders ──► Skip, Fail
            has it waited too long? ──► Fail
            otherwise ──► Wait
"""

from enum import Enum

from celery_dlock._core import duplicates, markers
from celery_dlock._core.call import Call
from celery_dlock._core.decisions import (
    Acquire,
    CheckHolders,
    Decision,
    Drop,
    Fail,
    FindResult,
    Inspect,
    Revoke,
    Run,
    Share,
    Skip,
    Wait,
)
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy, info_of
from celery_dlock.backends import Tenure


class Said(Enum):
    """What the store said, if it did not say `Busy`."""

    NOTHING_YET = "nothing yet"
    ACQUIRED = "acquired"
    RESULT_FOUND = "result found"


def decide(call: Call, said: Said | Busy, waited: float) -> Decision:
    if isinstance(said, Busy):
        return _on_busy(call, said, waited)
    if said is Said.RESULT_FOUND:
        return Share(call.header)
    return Run(call.header) if said is Said.ACQUIRED else _on_arrival(call, waited)


def _on_arrival(call: Call, waited: float) -> Decision:
    header, options = call.header, call.options
    too_late = waited > options.max_wait and not header.met_duplicate
    if too_late or header.reason in ("superseded", "revoked"):
        return Inspect(header)
    return Acquire(header)


def _on_busy(call: Call, busy: Busy, waited: float) -> Decision:
    if markers.is_done(busy.markers) or duplicates.is_outrun(call, busy):
        return Drop(call.header)
    if (run := busy.remembered) and not busy.markers:
        return _on_memory(call, busy, run)
    duplicate = duplicates.among(call, busy)
    if not (busy.final or busy.markers or busy.is_superseded) and (
        again := _try_again(call, busy, duplicate)
    ):
        return again
    call = call.with_header(_noting_sender(call, busy))
    header = call.header
    if duplicate or busy.markers:
        copied = header.copied or bool(duplicate)
        return Wait(header._replace(met_duplicate=True, copied=copied), quietly=True)
    if busy.outage and (header.met_duplicate or call.redelivered):
        return Wait(header, quietly=True)
    if header.reason == "revoked":
        return Revoke(header)
    if header.reason == "superseded" or busy.is_superseded:
        return Skip(header, busy.reason or f"a later call waits for key {busy.key!r}")
    if call.joins and not (busy.outage or busy.no_result):
        return FindResult(header)
    return _by_policy(call, busy, waited)


def _on_memory(call: Call, busy: Busy, run: Tenure) -> Decision:
    header, policy = call.header, call.options.policy
    if call.has_my_id(run) and info_of(run).get("sending") == header.sending:
        return Drop(header)
    if policy.joins and not busy.no_result:
        return FindResult(header)
    return Skip(header) if policy.waits else policy.on_conflict(header)


def _by_policy(call: Call, busy: Busy, waited: float) -> Decision:
    header, policy = call.header, call.options.policy
    is_up_to_policy = call.is_up_to_policy(busy)
    may_end = is_up_to_policy and not (policy.waits or call.is_never_skipped) and busy.holders
    if may_end and busy.holders_run is None:
        return CheckHolders(header)
    if may_end and busy.holders_run:
        return policy.on_conflict(header)
    if waited >= call.options.max_wait:
        return Fail(header, "timed_out")
    if busy.outage or _meets_its_own_run(call, busy):
        return Wait(header)
    if not is_up_to_policy:
        return Wait(header, park=True)
    return policy.on_conflict(header) if policy.waits else Wait(header)


def _meets_its_own_run(call: Call, busy: Busy) -> bool:
    """In line, a retry would be woken only after the minimum hold that this run is to leave."""
    may_pass_hold = call.continues and call.options.min_hold > 0 and not call.is_ordered
    return may_pass_hold and any(map(call.has_my_id, busy.holders))


def _try_again(call: Call, busy: Busy, duplicate: Tenure | None) -> Acquire | None:
    """A second try, if the lease in the way is this call's own or a younger waiter's turn."""
    if duplicate is None:
        weaker = call.own_hold(busy) or _younger_turn(call.header.rank, busy)
        return weaker and Acquire(call.header, weaker.owner, final=True)
    header = call.header._replace(met_duplicate=True, copied=True)
    theirs = info_of(duplicate).get("sending", header.sending)  # A turn does not say.
    if duplicates.are_separate(theirs, header.sending):
        return None
    if theirs != header.sending:  # Its done marker is the one to look for.
        return Acquire(header._replace(sending=theirs))
    # A minimum hold with no marker: the run that left it never finished.
    return None if duplicate.running else Acquire(header, duplicate.owner, final=True)


def _younger_turn(rank: int, busy: Busy) -> Tenure | None:
    """If two waiting calls have both been woken, the older one gets the key."""
    turns = (tenure for tenure in busy.holders if not info_of(tenure).get("handed"))
    ranked = [(info_of(tenure).get("rank", -1), tenure) for tenure in turns]
    theirs, turn = max(ranked, default=(-1, None))
    return turn if rank and theirs >= rank else None


def _noting_sender(call: Call, busy: Busy) -> Header:
    """The key's holder may have sent the call with ``send_task``, which adds no header of ours."""
    if call.parent_id and any(info_of(t).get("id") == call.parent_id for t in busy.holders):
        return call.header._replace(from_holder=True)
    return call.header
