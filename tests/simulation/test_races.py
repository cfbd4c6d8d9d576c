"""Races that the simulation has found. Each case has one fault, or one pre-emption, anywhere."""

import random
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
from billiard.exceptions import WorkerLostError

from celery_dlock._admission import changes, state
from celery_dlock._admission.plan import Plan
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.needs import Need
from celery_dlock.backends import Claim
from celery_dlock.backends._renewing import is_between_renewals
from celery_dlock.backends._step import Batch, Delete, Put, Read, Step
from tests.simulation import seeds, small
from tests.simulation.celery_side import Broker
from tests.simulation.checks import check
from tests.simulation.faults import Fault, Planned, Seeded
from tests.simulation.history import Call, Case, Override, Pause, stream
from tests.simulation.store import Tables
from tests.simulation.tasks import DEBOUNCE, TTL
from tests.simulation.worker import Worker

#: The case, and what strikes it.
RACES = {
    "a first reply is slow, and tells the store's time wrongly": (
        Case([Call("slow-rate"), Call("slow-rate", 0.01), Call("slow-rate", 0.02)], workers=3),
        Fault.SLOW_REPLY,
    ),
    "another start is booked before a lost reply is made up for": (
        Case(
            [Call("slow-rate", n / 1000) for n in range(4)],
            workers=1,
            slots=3,
            distance=0.05,
            transit=(0, 0.3),
        ),
        Fault.LOST_REPLY,
    ),
    "a copy meets the turn that was handed to its call": (
        Case([Call("queue"), Call("ordered", 0.001)], direct=True, announced=False),
        Fault.LAG,
    ),
    "a copy parks just after its call has started": (
        Case(
            [Call("queue"), Call("ordered-early-ack", 0.001, seconds=0.05)],
            direct=True,
            announced=False,
        ),
        Fault.LAG,
    ),
    "a worker dies as it skips a call that it has woken for itself": (
        Case([Call("remember"), Call("remember", 0.001)], direct=True),
        Fault.CRASH,
    ),
    "an older call's sender can't read the store's clock": (
        Case([Call("queue", seconds=0.5), *(Call("coalesce", x) for x in (0.01, 0.02))]),
        Fault.OUTAGE,
    ),
    "a copy of an ordered call comes before the call that was woken as it parked": (
        Case([Call("ordered"), Call("ordered", 0.001)], announced=False),
        Fault.LAG,
    ),
    "a run is slow to collect its calls, after its start was booked": (
        Case([Call("collect-rate", n / 1000, "xy"[n % 2]) for n in range(6)], distance=0.05),
        Fault.SLOW_REPLY,
    ),
    "a request fails as a retry with a list is parked": (
        small.CASES["collect-retry"],
        Fault.LOST_REQUEST,
    ),
    "the request to park a retry reaches the store after that retry has run": (
        Case([Call("collect", retries=(0.05,))], direct=True, distance=0.01),
        Fault.LATE_REQUEST,
    ),
    "a worker dies as it skips a woken call that it has acknowledged": (
        Case([Call("queue", seconds=0.05), *(Call("cancel-early-ack", x) for x in (0.01, 0.02))]),
        Fault.CRASH,
    ),
    "a call that has waited for a pause meets the turn of a Lock": (
        Case(
            [Call("raise", 0.01), Call("lock", 0.02), Call("lock", 0.03)],
            [Pause("x", 0.0, 0.1)],
            distance=0.002,
            direct=True,
        ),
        Fault.LAG,
    ),
    "there is room for an urgent call and for the next of its tenant": (
        Case(
            [
                Call("fair-slots", n / 100, a, priority=9 * (a == "x"))
                for n, a in enumerate("yxx", 1)
            ],
            [Pause("db", 0.0, 0.2)],
            distance=0.002,
        ),
        Fault.LAG,
    ),
}


def with_one_more(stage, case, plan, fault):
    """Each plan that adds this fault at a later step."""
    steps = enumerate(small.play(stage, case, plan), 1)
    return [{**plan, n: fault} for n, some in steps if n > max(plan, default=0) and fault in some]


@pytest.mark.parametrize("name", RACES)
def test_a_race_breaks_no_promise(stage, name):
    case, fault = RACES[name]
    steps = [n for n, some in enumerate(small.play(stage, case, {}), 1) if fault in some]
    assert steps
    for number in steps:
        small.play(stage, case, {number: fault})


def test_a_timer_that_is_out_of_date_does_not_displace_the_next(stage):
    """The revoked call is woken, and wakes the next. With no sweep, only a timer wakes the last."""
    calls = [Call("slow-rate", n / 1000) for n in (0, 1, 2, 170, 171)]
    calls[1].revoked_at = 0.1
    small.play(stage, Case(calls, workers=1, slots=2), {})


@pytest.mark.parametrize("direct", [False, True])
def test_a_tenant_with_its_own_key_loses_no_turn_if_its_release_is_slow(stage, direct):
    for seed in range(20):
        own = stream("slots", 5, 0.04, seconds=0.001)
        calls = own + [Call("fair-slots", 0.3, "z", seconds=0.001) for _ in range(8)]
        terms = {"slots": 3, "direct": direct, "sweeps": False}
        case = Case(calls, [Pause("db", 0, 0.8)], [Override("db", 0, 1, 100)], **terms)
        check(stage.play(case, Seeded(random.Random(seed), set(), jitter=0.1)))
        order = sorted(calls, key=lambda call: call.runs[0].start)
        assert max(b - a for a, b in pairwise(sorted(map(order.index, own)))) <= 2, seed


def test_a_line_moves_on_if_the_turn_that_seemed_to_hold_it_up_was_not_given(stage):
    """The release has not read the line of z. So the last call seems to be first there."""
    keys = "xy", "yz", "xz"
    calls = [Call("ordered-transfer", n / 100, *each, seconds=0.1) for n, each in enumerate(keys)]
    small.play(stage, Case(calls, direct=True), {})


@pytest.mark.parametrize("kind", ["queue", "ordered", "transfer", "fair-key"])
def test_a_woken_call_that_meets_a_pause_keeps_its_place(stage, kind):
    calls = stream(kind, 3, 0.01, seconds=0.3)
    pause = Pause("desk" if kind == "fair-key" else "x", 0.45, 5, resumed_after=0.1)
    case = Case(calls, [pause], transit=(0.1, 0.1), sweeps=False)
    check(stage.play(case, Planned({})))
    assert calls[1].woken < pause.at < calls[1].visits[-2].arrived
    assert calls[1].runs[0].start < min(calls[2].runs[0].start, pause.until + 0.25)


@pytest.mark.parametrize("reported_after", [0.01, 0.5])
def test_a_woken_call_that_celery_cancels_before_its_start_comes_again(
    stage, monkeypatch, reported_after
):
    """As in a cold shutdown. Celery reports the child's end before the monitor looks, or after."""

    def report(worker, request):
        worker._monitor.release_if_dead(request)
        worker._monitor.on_failure_stored(request)

    def cancel(worker, _):
        request = worker.running.pop()
        worker._monitor.keep_watching(request)
        worker._free.append(worker._new_slot())
        worker.scheduler.start(worker, partial(report, worker, request), reported_after)

    def play(chooser):
        stage.play(Case([call := Call("ordered-early-ack")], workers=1, prefork=True), chooser)
        return call

    monkeypatch.setattr(Worker, "on_death_of", cancel)
    play(calm := Planned({}))
    first = next(n for n, some in enumerate(calm.choices, 1) if Fault.CHILD_CRASH in some)
    call = play(Planned({first: Fault.CHILD_CRASH}))
    assert [visit.start is not None for visit in call.visits] == [False, True]


def test_a_waiter_joins_no_line_if_the_one_before_it_in_its_group_was_not_woken():
    store, db = Tables(lambda: 1000.0), Need("db", declared=True)
    waiter = Waiter("", db.name, (db,), 2, tenant="acme", version="1")
    group = waiter.stages[0].line
    first = waiter._replace(id="first", rank=1, joined=1, lines=(group, db.line))
    second = waiter._replace(id="second", rank=2, lines=(group,))
    stored = [Batch((), changes.stored(each, "", 60)) for each in (first, second)]
    reads = state.reads_of_waiter(first)
    reply = store.apply(Step(stored, reads))
    view = state.View.of(reads, reply.found, reply.now, 0)
    moves = Plan(view, lambda _: "there", 0).advance([db.line]).moves
    assert [move.before.id for move in moves] == ["first", "second"]

    store.acquire(db.name, Claim("another", 60))
    assert store.apply(Step([move.batch for move in moves])).stamps == [0, 0]


@pytest.mark.parametrize("slots", [1, 2])
def test_an_urgent_waiter_is_woken_only_as_the_next_of_its_group_joins_the_line(slots):
    """Between two steps, another process would find the ordinary waiter first in line.

    A second slot seems free for the next of the group, but is taken before the step.
    """
    store, db = Tables(lambda: 1000.0), Need("db", limit=slots, declared=True)
    urgent = Waiter("", db.name, (db,), 2, tenant="acme", version="1", tier=1)
    ordinary = Waiter("ordinary", db.name, (db,), 2, version="1", rank=3, joined=3)
    group = urgent.stages[0].line
    waiters = [
        urgent._replace(id="first", rank=1, joined=1, lines=(group, db.line)),
        urgent._replace(id="second", rank=2, lines=(group,)),
        ordinary._replace(lines=(db.line,)),
    ]
    store.apply(Step([Batch((), changes.stored(each, "", 60)) for each in waiters]))

    def line_after_a_look_at(reads):
        reply = store.apply(Step(reads=reads))
        view = state.View.of(reads, reply.found, reply.now, 0)
        moves = Plan(view, lambda _: "there", 0).advance([db.line]).moves
        taken = Batch((), [Put(db.name, "other", "other", "", 10**6, weight=slots - 1)])
        reply = store.apply(Step([taken, *(x.batch for x in moves)], [Read(db.line, count=3)]))
        store.apply(Step([Batch((), [Delete(db.name, "other")])]))
        return [row.id for row in reply.found[0].rows]

    assert line_after_a_look_at(state.reads_of_line(db.line)) == ["first", "ordinary"]
    assert line_after_a_look_at(state.reads_of_waiter(waiters[0])) == ["second", "ordinary"]


def test_a_wake_up_is_not_taken_back_once_its_call_has_started(stage):
    """The `Lock` publishes the message, but gets no reply from the broker."""
    case = Case([Call("lock"), Call("queue", 0.001, seconds=0.05)], direct=True)
    steps = enumerate(small.play(stage, case, {}), 1)
    for number in (number for number, some in steps if Fault.LOST_REPLY in some):
        small.play(stage, case, {number: Fault.LOST_REPLY, number + 1: Fault.YIELD})


@pytest.mark.parametrize(
    ("kind", "fault"), [("cancel", Fault.CRASH), ("coalesce", Fault.DUPLICATE)]
)
def test_a_call_that_each_delivery_dates_anew_does_not_supersede_itself(stage, kind, fault):
    """Its sender can't read the store's clock, in the first step. A slow reply skews a date."""
    holders = [Call("lock", 0.001, seconds=0.6)] * (fault is Fault.DUPLICATE)
    case = Case([Call(kind), *holders], transit=(0.01, 0.01))
    firsts = with_one_more(stage, case, {1: Fault.LOST_REQUEST}, fault)[:6]
    plans = [x for first in firsts for x in with_one_more(stage, case, first, Fault.SLOW_REPLY)[:6]]
    assert plans
    for plan in plans:
        small.play(stage, case, plan)


def test_a_turn_that_is_nearly_over_outlasts_the_collecting(stage):
    calls = [Call("queue", a="y", seconds=1.87)]
    calls += [Call("collect", 0.1 + n / 1000) for n in range(3)]
    small.play(stage, Case(calls, workers=1, distance=0.05), {})


@pytest.mark.parametrize(
    ("others", "transit"),
    [
        # It waits for "x" at first, and keeps its rank as it moves to the line of "y".
        ([Call("queue", seconds=0.2), Call("transfer", 0.003)], 0),
        # It parks while the woken retry is in the broker.
        ([Call("queue", 0.225, "y", priority=9)], 0.02),
    ],
    ids=["an older call behind the retry", "an urgent call before it"],
)
def test_a_retry_ends_the_calls_that_it_covers_past_another_task_s_call(stage, others, transit):
    calls = [
        Call("collect-debounce", 0.002, "y", retries=(0.1,), halves=True),
        Call("collect-debounce", 0.004, "y"),
    ]
    calls = sorted(calls + others, key=lambda call: call.at)
    small.play(stage, Case(calls, workers=3, transit=(transit, transit)), {})


def test_a_late_reply_does_not_make_the_last_call_pass_for_an_older_one(stage):
    """Neither sender can read the store's clock, so the worker dates the calls."""
    case = Case([Call("coalesce"), Call("coalesce", 0.001)], workers=1, transit=(0.01, 0.01))
    lost = {1: Fault.LOST_REQUEST, 3: Fault.LOST_REQUEST}
    steps = enumerate(small.play(stage, case, lost), 1)
    numbers = [n for n, some in steps if n > max(lost) and Fault.LATE_REPLY in some]
    assert numbers
    for number in numbers:
        small.play(stage, case, {**lost, number: Fault.LATE_REPLY})


def test_a_copy_does_not_repeat_an_acknowledged_call_whose_child_died(stage):
    case = Case([Call("ordered-early-ack", seconds=0.05)], prefork=True)

    def with_one_more(plan, fault):
        steps = enumerate(small.play(stage, case, plan), 1)
        return [{**plan, n: fault} for n, some in steps if n not in plan and fault in some]

    firsts = with_one_more({}, Fault.DUPLICATE)
    plans = [plan for first in firsts for plan in with_one_more(first, Fault.CHILD_CRASH)]
    assert plans
    for plan in plans:
        small.play(stage, case, plan)


def plans_with(stage, case, *faults, after=({},)):
    """Every placement of these faults, one after another."""
    plans = after
    for fault in faults:
        plans = [
            {**plan, number: fault}
            for plan in plans
            for number, some in enumerate(small.play(stage, case, plan), 1)
            if number > max(plan, default=0) and fault in some
        ]
    assert plans
    return plans


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("kind", ["early-ack", "ordered-early-ack"])
def test_a_call_that_failed_with_its_child_is_not_repeated_after_an_outage(stage, kind, direct):
    case = Case([Call(kind), Call(kind, 0.001, seconds=0.001)], prefork=True, direct=direct)

    def fails_a_call(plan):
        small.play(stage, case, plan)
        return any(isinstance(call.result, WorkerLostError) for call in stage.world.case.calls)

    crashes = list(filter(fails_a_call, plans_with(stage, case, Fault.CHILD_CRASH)))
    for plan in plans_with(stage, case, Fault.OUTAGE, after=crashes):
        small.play(stage, case, plan)


def test_a_retry_outlasts_two_failures_of_its_publishing(stage):
    case = Case([Call("queue", retries=(0.0,))])
    for plan in plans_with(stage, case, Fault.LOST_REQUEST, Fault.LOST_REQUEST):
        small.play(stage, case, plan)


def test_the_thread_that_renews_does_not_wait_for_the_broker(stage, monkeypatch):
    """A revoked call has had a turn, and the request that ends it is repeated by that thread."""
    publish, by_the_renewer = Broker.publish, []

    def noted(*args):
        by_the_renewer.append(is_between_renewals())
        publish(*args)

    monkeypatch.setattr(Broker, "publish", noted)
    case = Case([Call("queue"), Call("queue", 0.001, revoked_at=0.005), Call("queue", 0.002)])
    for plan in plans_with(stage, case, Fault.LOST_REQUEST):
        small.play(stage, case, plan)
    assert set(by_the_renewer) == {False}


@pytest.mark.parametrize(
    "calls",
    [
        [Call("queue", seconds=0.1), Call("coalesce", 0.001), Call("coalesce", 0.005)],
        [Call("queue", seconds=0.005), Call("queue", 0.001, seconds=0.001, fails=True)],
    ],
    ids=["skipped", "failed"],
)
def test_a_slow_copy_does_not_leave_retry_over_the_state_of_another(stage, calls):
    """The broker's reply is lost, so the sender publishes twice, and neither copy knows that."""
    case = Case(calls, workers=3)
    for plan in plans_with(stage, case, Fault.LOST_REPLY):
        for later in plans_with(stage, case, Fault.LAG, after=[plan])[:8] if min(plan) < 7 else ():
            small.play(stage, case, later)


def test_a_call_that_has_not_started_outlasts_its_child_and_then_its_worker(stage):
    case = Case([Call("collect-early-ack"), Call("queue", 0.15, "y")], workers=1, prefork=True)
    for plan in plans_with(stage, case, Fault.CHILD_CRASH, Fault.CRASH):
        small.play(stage, case, plan)


@pytest.mark.parametrize("seed", range(5))
def test_a_call_whose_sender_missed_the_store_comes_after_one_that_was_sent_before(stage, seed):
    """A reply takes as long as the time between the first call's date and the second's sending."""
    case = Case(
        [Call("queue", seconds=0.5), Call("coalesce", 0.1), Call("coalesce", 0.1401)], distance=0.04
    )
    chooser = SimpleNamespace(delay=lambda: 0.0)
    chooser.fault = lambda *_: (
        Fault.LOST_REQUEST
        if stage.world.scheduler.time == 0.1401 and not stage.world.faults
        else None
    )
    check(world := stage.play(case, chooser, seed))
    assert world.faults
    assert [bool(call.runs) for call in case.calls] == [True, False, True]


@pytest.mark.parametrize("direct", [False, True])
def test_the_main_process_reports_the_start_of_a_body_that_keeps_the_gil(stage, direct):
    """The third call gives the worker a step to die at, after the first renewal."""
    calls = [Call("queue"), Call("early-ack", 0.001, seconds=2.4), Call("queue", 1.0, "y")]
    case = Case(calls, workers=1, slots=2, prefork=True, direct=direct)
    chooser = SimpleNamespace(delay=lambda: 0.0)
    chooser.fault = lambda *_: Fault.CRASH if 1.0 < stage.world.scheduler.time < 1.1 else None
    check(stage.play(case, chooser))
    assert [run.crashed for run in calls[1].runs] == [True]


@pytest.mark.parametrize("kind", ["fair-rate", "fair-slots", "fair-slots-rate"])
@pytest.mark.parametrize(("ahead", "most"), [(1, 9), (4, 9), (1, 0), (4, 0)])
def test_an_urgent_call_is_next_if_those_ahead_are_woken_as_it_parks(stage, kind, ahead, most):
    backlog = [Call(kind, n / 100, "y", priority=most - 9) for n in range(8)]
    backlog += [Call(kind, 0.1 + n / 100, "x", priority=most) for n in range(ahead)]
    pauses = [Pause(key, 0.0, 1.5) for key in ("api", "db")]
    for at in range(145, 175):
        calls = [*backlog, Call(kind, at / 100, "x", priority=most)]
        small.play(stage, Case(calls, pauses, slots=3, distance=0.05), {})


_AMONG_TENANTS = ("key-rate", "key-slow-rate", "key-quota")
_AMONG_TENANTS += ("fair-key", "fair-slots", "fair-rate", "fair-slots-rate")


@pytest.mark.parametrize("among", [seeds.AS_RABBITMQ, seeds.AS_REDIS], ids=["rabbitmq", "redis"])
def test_priorities_hold_among_tenants_while_workers_race_at_a_distance(stage, among):
    def alter(case, dice):
        seeds.give_priorities(case.calls, dice, among)
        case.distance, case.slots = dice.choice([0.05, 0.02, 0.002]), 3

    for seed in *range(100), 188, 880, 1532, 1564, 2034, 2139, 2482, 2909, 3000, 3086:
        seeds.play(stage, seed, kinds=[_AMONG_TENANTS[seed % 7]], alter=alter)


def test_a_copy_is_dropped_if_the_release_of_its_call_had_to_be_repeated(stage):
    """The copy meets the run, and then waits for a `Lock` for longer than a first marker lasts."""
    case = Case([Call("skip", seconds=0.05), Call("lock", 0.01, seconds=2 * TTL)])
    firsts = with_one_more(stage, case, {}, Fault.DUPLICATE)[:2]
    plans = [x for first in firsts for x in with_one_more(stage, case, first, Fault.LOST_REQUEST)]
    assert plans
    for plan in plans:
        small.play(stage, case, plan)


@pytest.mark.parametrize("distance", [0.002, 0.02, 0.05])
def test_a_call_that_parks_as_its_peer_is_woken_is_debounced_anew(stage, distance):
    for seed in range(4):
        case = Case(stream("debounce-max", 150, 0.013), workers=4, slots=8, distance=distance)
        check(stage.play(case, Seeded(random.Random(seed), set(), jitter=0.1), seed))
        starts = sorted(run.start for call in case.calls for run in call.runs)
        assert len(starts) > 5
        assert min(b - a for a, b in pairwise(starts)) > DEBOUNCE
