"""What happens to a call, as a table. No worker and no store is involved."""

import pytest

from celery_dlock._core.call import Call
from celery_dlock._core.decide import Said, decide
from celery_dlock._core.decisions import (
    Acquire,
    CheckHolders,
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
from celery_dlock._core.holders import Busy, Caller
from celery_dlock._core.needs import Need
from celery_dlock._core.options import Options
from celery_dlock._core.policies import policy_named
from celery_dlock.backends import Tenure

H = Header("id", "sending")
WOKEN = H._replace(rank=5, turn="turn", reason="turn", copied=True)
DUPLICATE = H._replace(met_duplicate=True, copied=True)


def call(policy="skip", header=H, min_hold=0, **facts):
    options = Options(None, policy_named(policy), max_wait=60, min_hold=min_hold)
    return Call(Caller("task", "id"), options, ["k"], header, **facts)


def lease(id="other", tag="", running=True, owner="owner", **info):
    return Tenure(owner, Caller("task", id).info(**info), tag, 0, 30, running, False)


def held(*holders, **facts):
    return Busy(Need("k"), holders or [lease()], **facts)


def same_message(sending="sending", **facts):
    return held(lease("id", call().tag, sending=sending, **facts))


RUNNING, AWAY = held(holders_run=True), Busy(Need("k"), outage="away", final=True)
NEW, ENDING = Said.NOTHING_YET, Busy(Need("k"), markers=[lease(owner="ending")])
RETRY, QUEUED = call(attempt=(0, 1)), call("queue", WOKEN)
JOINER = call("join")
OWN_HOLD = held(lease("id", running=False, attempt=[0, 0]))

TABLE = {
    "a new call tries the key": (call(), NEW, 0, Acquire(H)),
    "and so does a woken one": (QUEUED, NEW, 1, Acquire(WOKEN)),
    "a call past its wait does not try": (call("queue"), NEW, 61, Inspect(H)),
    "the key lets it run": (call(), Said.ACQUIRED, 0, Run(H)),
    # Policies.
    "skip looks at the holder first": (call(), held(), 0, CheckHolders(H)),
    "skip": (call(), RUNNING, 0, Skip(H)),
    "raise": (call("raise"), RUNNING, 0, Fail(H, "raised")),
    "retry": (call("retry"), held(), 0, Wait(H)),
    "queue": (call("queue"), held(), 0, Wait(H, park=True)),
    "coalesce": (call("coalesce"), held(), 0, Wait(H, park=True)),
    "lock_max_wait": (call("queue"), held(), 60, Fail(H, "timed_out")),
    "a need is waited for": (call(), Busy(Need.rate("api")), 0, Wait(H, park=True)),
    "and so is a pause": (call("raise"), held(lease(owner="pause")), 0, Wait(H, park=True)),
    # Join.
    "join looks for a result": (JOINER, held(), 0, FindResult(H)),
    "even past its wait": (JOINER, held(), 61, FindResult(H)),
    "or if it lacks a need": (JOINER, Busy(Need.rate("api")), 0, FindResult(H)),
    "it ends with one": (JOINER, Said.RESULT_FOUND, 0, Share(H)),
    "it waits for one": (JOINER, held(no_result=True), 0, Wait(H, park=True)),
    "but not for ever": (JOINER, held(no_result=True), 60, Fail(H, "timed_out")),
    "it can't look in an outage": (JOINER, AWAY, 0, Wait(H)),
    "a copy of it does not look": (JOINER, same_message(), 0, Wait(DUPLICATE, quietly=True)),
    "a retry of a joined call tries the key": (call("join", attempt=(0, 1)), NEW, 0, Acquire(H)),
    "and joins no one": (call("join", attempt=(0, 1)), held(), 0, Wait(H, park=True)),
    # Calls that are never skipped.
    "a holder that may not run": (call(), held(holders_run=False), 0, Wait(H)),
    "a retry": (RETRY, RUNNING, 0, Wait(H)),
    "a replacement": (call(attempt=(1, 0)), RUNNING, 0, Wait(H)),
    "sent by the holder": (call(parent_id="other"), RUNNING, 0, Wait(H._replace(from_holder=True))),
    "the store is away": (call(), AWAY, 0, Wait(H)),
    "and so nothing can be parked": (call("queue"), AWAY, 0, Wait(H)),
    "a redelivery stores no state then": (call(redelivered=True), AWAY, 0, Wait(H, quietly=True)),
    # Duplicate deliveries.
    "the original runs": (call("queue"), same_message(), 99, Wait(DUPLICATE, quietly=True)),
    "it is ending": (call(), ENDING, 0, Wait(H._replace(met_duplicate=True), quietly=True)),
    "it is done": (call(), Busy(Need("k"), markers=[lease(owner="finished")]), 0, Drop(H)),
    "its retry runs": (call(), held(lease("id", attempt=[0, 1])), 0, Drop(H)),
    "it was sent apart": (call(), same_message("a"), 0, Acquire(DUPLICATE._replace(sending="a"))),
    "it died": (call(), same_message(running=False), 0, Acquire(DUPLICATE, "owner", final=True)),
    # Leases that give way.
    "a retry passes its own hold": (RETRY, OWN_HOLD, 0, Acquire(H, "owner", final=True)),
    "and does not park behind it": (
        call("queue", min_hold=60, attempt=(0, 1)),
        held(lease("id", attempt=[0, 0])),
        0,
        Wait(H),
    ),
    "a younger turn": (QUEUED, held(lease(rank=6)), 0, Acquire(WOKEN, "owner", final=True)),
    "but not an older one": (QUEUED, held(lease(rank=4)), 0, Wait(WOKEN, park=True)),
    "nor one that a worker has been handed": (
        QUEUED,
        held(lease(rank=6, handed=True)),
        0,
        Wait(WOKEN, park=True),
    ),
    "and only once": (QUEUED, held(lease(rank=6), final=True), 0, Wait(WOKEN, park=True)),
}


@pytest.mark.parametrize(("call", "said", "waited", "decision"), TABLE.values(), ids=TABLE)
def test_a_call_s_fate(call, said, waited, decision):
    assert decide(call, said, waited) == decision


@pytest.mark.parametrize(("reason", "ending"), [("superseded", Skip), ("revoked", Revoke)])
def test_a_call_that_ended_while_it_was_parked_never_tries_the_key(reason, ending):
    parked = call("coalesce", WOKEN._replace(reason=reason))
    assert type(decide(parked, NEW, 0)) is Inspect
    assert type(decide(parked, Busy(Need("k"), final=True), 0)) is ending
