"""Who goes next, as tables. No store is involved.

In each case something is in use, the calls a, b, c arrive in that order, and then it ends.
"""

import pytest

from celery_dlock._admission import changes, limits, parking, rules, state
from celery_dlock._admission.arrival import Place, Request
from celery_dlock._admission.plan import Plan
from celery_dlock._admission.rules import Lack, Standing
from celery_dlock._admission.waiter import ORDINARY, Waiter
from celery_dlock._core.needs import PAUSE, PAUSED, Need
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._step import Delete, Found, Put, Read, micros

NOW = micros(1000)
K, L, READ = Need("k"), Need("l"), Need.shared("k")
ORDERED = K._replace(stays=True)
RATE = Need.rate("api", interval=2)._replace(declared=True)


def slots(n, cost=1):
    return Need("s", limit=n, cost=cost, declared=True)


def quota(cost):
    return Need.quota("q", 10, 60)._replace(cost=cost, declared=True)


def call(*needs, **facts):
    return Waiter("", needs[0].name, needs, 30, **facts)


def held(need, owner="holder", seconds=30):
    return Put(need.name, owner, owner, "", micros(seconds), weight=need.weight)


def paused(key):
    return Put(Name(key), PAUSE, PAUSE, "", micros(60), weight=PAUSED)


def next_start(seconds):
    return Put(RATE.name, state.START, "", "", micros(seconds), weight=0)


def alive(process):
    return Put(state.sign_of_life(process), "alive", "", "", micros(3))


def latest(order):
    return Put(Name("k", "latest.peers"), "latest", "", "", micros(60), weight=order)


class Everything(state.View):
    """A view in which every name has been read."""

    now, is_fresh = NOW, True

    def __missing__(self, name):
        (seen := super().__missing__(name)).is_read = True
        return seen


def after_arrivals(rows, calls):
    view, waiters = Everything(), []
    view.apply(rows)
    for rank, (id, each) in enumerate(zip("abcdef", calls, strict=False), 1):
        asking = each._replace(id=id, rank=rank, joined=rank)
        waiter, batches = parking.batches_for(
            Request(asking, Claim("", 30), Place()), view, 0, "", 9, 9
        )
        view.apply(batches[-1].changes)
        waiters.append(waiter)
    return view, waiters


def plan_for(ending, staying, calls):
    view, waiters = after_arrivals(ending + staying, calls)
    view.apply(Delete(row.name, row.id) for row in ending)
    plan = Plan(view, lambda waiter: "" if waiter.broker == "other" else "there", lead=0)
    return plan.advance(line for waiter in waiters for line in waiter.lines)


# What ends, what stays, the calls, and those of them that get a turn.
WHO_GOES = {
    "the oldest": ([held(K)], [], [call(K), call(K)], "a"),
    "no one while the key is held": ([], [held(K)], [call(K)], ""),
    "no one while it is paused": ([held(K)], [paused("k")], [call(K)], ""),
    "the more urgent one": ([held(K)], [], [call(K), call(K, tier=ORDINARY - 1)], "b"),
    "one ordered call at a time": ([held(K)], [], [call(ORDERED), call(ORDERED)], "a"),
    "no one behind a call of another broker": (
        [held(K)],
        [],
        [call(K, broker="other"), call(K)],
        "",
    ),
    # Readers.
    "readers together": ([held(K)], [], [call(READ)] * 3, "abc"),
    "but none that came after a writer": ([held(K)], [], [call(READ), call(K), call(READ)], "a"),
    "no reader passes a waiting writer": ([], [held(READ)], [call(K), call(READ)], ""),
    "the writer, after the last reader": ([held(READ)], [], [call(K), call(READ)], "a"),
    # Slots and quotas.
    "one for each free slot": (
        [held(slots(3, 2))],
        [held(slots(3), "x")],
        [call(slots(3))] * 3,
        "ab",
    ),
    "as many as their costs allow": ([held(slots(5, 5))], [], [call(slots(5, 2))] * 3, "ab"),
    "no light call passes a heavy one": (
        [held(slots(3))],
        [held(slots(3, 2), "x")],
        [call(slots(3, 3)), call(slots(3))],
        "",
    ),
    "no one at a limit of 0": ([], [], [call(slots(0))], ""),
    "an override raises a limit": (
        [held(slots(1))],
        [limits.overriding("s", 2)],
        [call(slots(1))] * 3,
        "ab",
    ),
    "or lowers it": ([held(slots(3, 3))], [limits.overriding("s", 1)], [call(slots(3))] * 2, "a"),
    "but does not widen an own key": ([held(K)], [limits.overriding("k", 2)], [call(K)] * 2, "a"),
    "what fits in a quota": ([held(quota(8))], [held(quota(2), "x")], [call(quota(4))] * 3, "ab"),
    # Rates and times.
    "no one before a rate's next start": ([], [next_start(1)], [call(RATE)], ""),
    "one at that start": ([next_start(1)], [], [call(RATE)] * 2, "a"),
    "or a burst": ([next_start(9)], [], [call(RATE._replace(limit=2))] * 3, "ab"),
    "no one before its time": ([held(K)], [], [call(K, not_before=NOW + 1)], ""),
    # Several needs.
    "a call that can have all": ([held(K), held(L)], [], [call(K, L), call(K), call(L)], "a"),
    "a key is kept idle for the first in another line": (
        [held(K)],
        [held(L)],
        [call(K, L), call(K)],
        "",
    ),
    "but not for one that waits behind another": (
        [held(K)],
        [held(L)],
        [call(L), call(K, L), call(K)],
        "c",
    ),
    "nor for one whose other key is paused": ([held(K)], [paused("l")], [call(K, L), call(K)], "b"),
    "a key is not held for a slot that is there": (
        [],
        [held(K)],
        [call(K, slots(2)), call(L, slots(2))],
        "b",
    ),
    "opposite orders don't wait for each other": (
        [held(K), held(L)],
        [],
        [call(K, L), call(L, K)],
        "a",
    ),
    # Waiters that are removed.
    "a Lock whose process lives": ([held(K)], [alive("p")], [call(K, listener="p"), call(K)], "a"),
    "the next, if it has died": ([held(K)], [], [call(K, listener="p"), call(K)], "b"),
    "the latest of calls that replace each other": (
        [held(K)],
        [latest(2)],
        [call(K, peers="peers", order=1), call(K, peers="peers", order=2)],
        "b",
    ),
}


@pytest.mark.parametrize(("ending", "staying", "calls", "woken"), WHO_GOES.values(), ids=WHO_GOES)
def test_who_goes_next(ending, staying, calls, woken):
    moves = plan_for(ending, staying, calls).moves
    assert "".join(move.after.id for move in moves if move.after and move.after.turn) == woken


# What is still in use after one slot was released, the calls, and whether they fitted before.
ROOM = {
    "all that were read fitted": ([held(slots(9, 5))], [call(slots(9))] * 4, True),
    "the last of them needs the freed slot": ([held(slots(9, 6))], [call(slots(9))] * 4, False),
    "their costs count": ([held(slots(9, 3))], [call(slots(9, 2))] * 4, False),
    "so does an override": ([limits.overriding("s", 3)], [call(slots(9))] * 4, False),
    "and a pause": ([paused("s")], [call(slots(9))] * 4, False),
    "a short line is always served": ([], [call(slots(9))] * 3, False),
}


@pytest.mark.parametrize(("rows", "calls", "fitted"), ROOM.values(), ids=ROOM)
def test_whether_a_line_had_room_before_a_release(rows, calls, fitted):
    need, full = calls[0].needs[0], held(slots(9, 9), "full")
    view, _ = after_arrivals([*rows, full], calls)
    view.apply([Delete(full.name, full.id)])
    line = view.pop(need.line)
    front = Found(line.load, line.rows[: state.DEPTH])
    view[need.line].take(Read(need.line, count=state.DEPTH), front)
    assert rules.had_room_already(need.name, 1, view) == fitted


# What is in use, the calls, and the line in which each then stands.
WHERE = {
    "in the line of its key": ([held(K)], [call(K), call(K)], ["k", "k"]),
    "only in that of what it lacks": ([held(L)], [call(K, L)], ["group l"]),
    "a backlog takes one place": ([held(K)], [call(K, L)] * 3, ["group k", "group", "group"]),
    "and so does each tenant": (
        [held(slots(1))],
        [call(slots(1), tenant=name) for name in "xxy"],
        ["group s", "group", "group s"],
    ),
    "an ordered call keeps its place": ([held(slots(1))], [call(ORDERED, slots(1))], ["k s"]),
}


@pytest.mark.parametrize(("rows", "calls", "places"), WHERE.values(), ids=WHERE)
def test_where_a_call_waits(rows, calls, places):
    def place(waiter):
        return " ".join("group" if "@group" in facet else key for key, facet in waiter.lines)

    assert [place(waiter) for waiter in after_arrivals(rows, calls)[1]] == places


# What is in use, who waits already, what a new call needs, and what it lacks.
LACKS = {
    "nothing, if all is free": ([], [], K, None),
    "a key, until its lease ends": ([held(K)], [], K, Lack(K, 30)),
    "a free key that another waits for": ([], [call(K)], K, Lack(K, behind=True)),
    "no slot, if there is one for each": ([], [call(slots(2))], slots(2), None),
    "a rate, for a known time": ([next_start(2)], [], RATE, Lack(RATE, 2, timed=True)),
    "a quota, likewise": ([held(quota(9))], [], quota(2), Lack(quota(2), 30, timed=True)),
    "a paused key": ([paused("k")], [], K, Lack(K, 60, timed=True, closed=True)),
    "a limit of 0": ([], [], slots(0), Lack(slots(0), closed=True)),
}


@pytest.mark.parametrize(("rows", "calls", "need", "lack"), LACKS.values(), ids=LACKS)
def test_what_a_new_call_lacks(rows, calls, need, lack):
    lacks, _ = rules.check(call(need), after_arrivals(rows, calls)[0], Standing(lead=0))
    assert lacks == ([lack] if lack else [])


def test_a_replaced_call_is_sent_to_a_worker_with_no_turn():
    (move,) = plan_for([], [held(K), latest(2)], [call(K, peers="peers", order=1)]).moves
    assert (move.sends, move.after.reason, move.after.turn) == (True, "superseded", "")


def test_a_line_that_was_not_read_is_not_taken_to_be_empty():
    assert Plan(state.View(), lambda _: "there", 0).advance([K.line]).stops == {K.line: None}


def test_each_missed_turn_doubles_the_next_up_to_an_hour():
    assert [changes.turn_seconds(call(K, misses=n)) for n in (0, 1, 2, 99)] == [30, 60, 120, 3600]


@pytest.mark.parametrize(
    ("most", "starts"), [(9, 2), (3, 1.5)], ids=["quiet time", "longest debounce"]
)
def test_a_later_call_inherits_the_place_and_the_deadline_of_the_one_it_replaces(most, starts):
    view = Everything()

    def park(id, **facts):
        request = Request(call(K, peers="peers")._replace(id=id, **facts), Claim("", 30), Place())
        waiter, batches = parking.batches_for(
            request._replace(debounce=(2, most)), view, 0, "", 9, 9
        )
        view.apply(batches[-1].changes)
        return waiter

    park("a", order=1, rank=7)
    view.now += micros(1.5)
    later = park("b", order=2)
    assert (later.rank, view.seconds_until(later.not_before)) == (7, starts)
