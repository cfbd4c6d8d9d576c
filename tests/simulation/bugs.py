"""Bugs to plant in the package, each with the check that must catch it."""

from typing import NamedTuple
from unittest.mock import patch

from celery_dlock._admission import arrival, collecting, limits, pacing, rates, rules, transitions
from celery_dlock._admission.gate import Gate
from celery_dlock._admission.lines import Lines
from celery_dlock._admission.sweep import Sweep
from celery_dlock._admission.waiter import Waiter
from celery_dlock._celery.calls import collecting as collection
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.calls.sending import OutgoingCall
from celery_dlock._celery.calls.waiting import Waiting
from celery_dlock._celery.worker import children
from celery_dlock._conditions import cancel, join
from celery_dlock._conditions.dedupe import Dedupe
from celery_dlock._core.call import Call
from celery_dlock._core.collected import Collected
from celery_dlock._core.declared import FairBy
from celery_dlock._core.header import Header
from celery_dlock._core.needs import Need
from celery_dlock._leases.lease import HeldLease
from celery_dlock._leases.locker import Locker
from celery_dlock._leases.renewer import Renewer
from celery_dlock._leases.scope import current_scope
from celery_dlock.backends._step import Batch
from tests.simulation.history import Call as Sent
from tests.simulation.history import Case, Override, Pause, stream
from tests.simulation.tasks import TTL


class Bug(NamedTuple):
    check: str
    #: The kinds of call that show it, or a case in which at most one fault does.
    kinds: tuple | Case
    owner: object
    name: str
    #: Is called in place of the real function, with that as its first argument. Or a wrong number.
    instead: object

    def planted(self):
        real = getattr(self.owner, self.name)
        if not callable(self.instead):
            return patch.object(self.owner, self.name, self.instead)
        is_property = isinstance(real, property)

        def fake(*args, **terms):
            return self.instead(real.fget if is_property else real, *args, **terms)

        return patch.object(self.owner, self.name, property(fake) if is_property else fake)


def _returns(value):
    return lambda *_, **__: value


def _amended(**fields):
    return lambda real, *args, **terms: real(*args, **terms)._replace(**fields)


def _one_more(real, call):
    return [need._replace(limit=need.limit + 1) for need in real(call)]


def _with_an_old_fence(real, *args):
    granted = real(*args)
    return granted and granted._replace(fences=dict.fromkeys(granted.fences, 1))


def _removing_first(real, lines, move, waiter, *args):
    lines.link.ask([transitions.removal(waiter._replace(turn="")).batch])
    return real(lines, move, waiter, *args)


def _copying(real, waiting, message):
    """The copy has the header that it came with. One that had waited would leave a done marker."""
    if not waiting._header.waits:
        waiting._publish(message, waiting._pause())
    return real(waiting, message)


def _newest_first(real, request, view):
    waiter = real(request, view)
    return waiter if request.place.waiter else waiter._replace(rank=2**51 - view.now)


def _with_no_priority(real, *args):
    request = real(*args)
    return request._replace(waiter=request.waiter._replace(tier=Waiter._field_defaults["tier"]))


def _passing_every_line(real, attempt, lead):
    standing = real(attempt, lead)
    lines = [need.line for need in attempt.waiter.stages]
    return standing._replace(passes=lines) if attempt._has_turn else standing


def _passing_what_does_not_fit(real, waiter, need, view, standing):
    return ([], []) if need.kind == "key" else real(waiter, need, view, standing)


def _releasing_at_once(real, run):
    if interruption := real(run):
        (held,) = current_scope().held()
        held.lose("it is cancelled")
        run.store.locker.close(held)
    return interruption


def _with_items(change):
    return lambda real, collected, args, kwargs, items: real(collected, args, kwargs, change(items))


_CANCEL, _COLLECT = ("cancel",), ("collect",)
_SLOW_TO_STOP = [Sent("cancel", seconds=1, cleanup=0.2), Sent("cancel", 0.01)]
_QUEUE, _RATE, _QUOTA = ("queue",), ("rate",), ("quota", "heavy-quota")
_LONG = [Sent("retry", seconds=2 * TTL), Sent("retry", 0.001)]
_BUSY_KEYS = stream("queue", 20, 0.1, seconds=0.11) + stream("queue", 20, 0.1, seconds=0.13, a="y")
_TENANTS = [*stream("fair-slots", 16, 0.001, seconds=0.1), Sent("fair-slots", 0.05, "y")]
_ORDERED = [Sent("ordered-rate", n / 1000, "xy"[n % 2]) for n in range(1, 25)]

BUGS = {
    "a key admits one too many": Bug("exclusion", _QUEUE, Call, "own", _one_more),
    "a writer ignores a reader": Bug(
        "exclusion", ("reader", "queue"), Need, "weight", lambda real, need: max(real(need), 0)
    ),
    "no lease is renewed": Bug("exclusion", Case(_LONG), Renewer, "add", _returns(None)),
    "no lease is renewed for a child": Bug(
        "exclusion", Case(_LONG, prefork=True), children._Child, "renew_if_due", _returns(True)
    ),
    "a living child's key is released": Bug(
        "exclusion", Case(_LONG, prefork=True), children, "is_alive", _returns(False)
    ),
    "a holder is not told": Bug("loss", _QUEUE, HeldLease, "is_lost", _returns(False)),
    "a direct start has an old fence": Bug(
        "fences", _QUEUE, Gate, "_take_handover", _with_an_old_fence
    ),
    "a rate ignores its pause": Bug("pauses", _RATE, rules, "_unpaused", _returns((None, []))),
    "a direct start passes a pause": Bug(
        "pauses",
        Case(stream("queue", 2, 0.001, seconds=0.01), [Pause("x", 0.015, 0.5)], direct=True),
        Gate,
        "await_handovers",
        _returns(None),
    ),
    "a direct start passes a limit of 0": Bug(
        "exclusion",
        Case(
            stream("heavy", 2, 0.001, seconds=0.01),
            overrides=[Override("gpu", 0.015, 0, 0.5)],
            direct=True,
        ),
        Gate,
        "await_handovers",
        _returns(None),
    ),
    "a start is not counted": Bug("rates", _RATE, rates, "booking", _amended(micros=1)),
    "a late start is not booked again": Bug(
        "rates", Case(stream("slow-rate", 4, 0.001), slots=2), pacing, "_TOLERANCE", 100
    ),
    "an entry is removed before it is published": Bug(
        "outcomes", _QUEUE, Lines, "_send", _removing_first
    ),
    "a waiter parks and does not look": Bug("draining", _QUEUE, Gate, "_settle", _returns(None)),
    "a release wakes no one": Bug(
        "draining", _QUEUE, Gate, "release", lambda real, *x, **_: real(*x, wakes=False)
    ),
    "the sweep does nothing": Bug("draining", _QUEUE, Sweep, "run", _returns(None)),
    "a message is sent back twice": Bug("repeats", ("retry",), Waiting, "_send_back", _copying),
    "the store is not told of a start": Bug(
        "repeats", Case(stream("early-ack", 2, 0.001, seconds=0.2)), Gate, "begin", _returns(None)
    ),
    "a call is skipped for any holder": Bug(
        "rivals", ("skip", "queue"), Locker, "holders_run", _returns(True)
    ),
    "the oldest call supersedes": Bug(
        "rivals", ("coalesce",), Gate, "now", lambda real, gate: 2**52 - real(gate)
    ),
    "a reservation outlasts the start": Bug(
        "draining", ("dedupe",), Dedupe, "before_starting", _returns(None)
    ),
    "an old result is joined": Bug(
        "rivals", ("join",), join, "_is_news", lambda _, call, pointer: bool(pointer)
    ),
    "a success is forgotten": Bug("memory", ("remember",), Call, "memory", _returns(None)),
    "a retry goes last": Bug("order", ("ordered",), OutgoingCall, "earlier", _returns(Header(""))),
    "the newest waiter goes first": Bug("fairness", _QUEUE, arrival, "placed", _newest_first),
    "nothing is kept for a waiter": Bug(
        "starvation",
        Case([Sent("transfer", 0.05), *_BUSY_KEYS], slots=3),
        rules,
        "_keeps_place",
        _returns(False),
    ),
    "a turn passes every line": Bug(
        "starvation",
        Case([Sent("rate"), Sent("heavy-rate", 0.0005), *_ORDERED], slots=3),
        arrival.Attempt,
        "_standing_of",
        _passing_every_line,
    ),
    "a new call is not debounced": Bug(
        "debounce", ("debounce",), arrival, "placed", _amended(not_before=0)
    ),
    "all calls have one tenant": Bug(
        "turns", Case(_TENANTS, slots=3), FairBy, "of_call", _returns("one")
    ),
    "priority is ignored": Bug("priority", ("light",), Delivery, "_request", _with_no_priority),
    "a heavy call takes one slot": Bug(
        "exclusion", ("heavy", "light"), Need, "weight", _returns(1)
    ),
    "a heavy call counts as one start": Bug(
        "rates", ("heavy-rate",), rates, "booking", _amended(micros=50_000)
    ),
    "light calls pass a heavy one": Bug(
        "starvation",
        Case([Sent("heavy", 0.1), *stream("light", 30, 0.02, seconds=0.05)], slots=3),
        rules,
        "_ahead",
        _passing_what_does_not_fit,
    ),
    "a quota forgets too soon": Bug("quotas", _QUOTA, arrival, "Spend", _amended(micros=380_000)),
    "a heavy call spends one unit": Bug("quotas", _QUOTA, arrival, "Spend", _amended(weight=1)),
    "an override is ignored": Bug(
        "exclusion", ("slots",), limits, "in_force", lambda _, need, view: (need, [])
    ),
    "the end of an override wakes no one": Bug(
        "draining", ("light",), Lines, "reconsider", _returns(None)
    ),
    "an older call cancels": Bug(
        "successors", _CANCEL, Gate, "now", lambda real, gate: 2**52 - real(gate)
    ),
    "no run looks for a later call": Bug("cancelling", _CANCEL, cancel, "_INTERVAL", 100),
    "a sender cancels nothing": Bug("cancelling", _CANCEL, cancel, "_announce", _returns(None)),
    "a cancelled run's key is freed before it has stopped": Bug(
        "exclusion", Case(_SLOW_TO_STOP), cancel._Run, "take", _releasing_at_once
    ),
    "a run lacks its last item": Bug(
        "items", _COLLECT, Collected, "replaced", _with_items(lambda items: items[:-1])
    ),
    "a retry's list is added to its calls' own": Bug(
        "items", _COLLECT, collection, "label", _returns(None)
    ),
    "a collected call stays in line": Bug(
        "items", _COLLECT, collecting, "ending", _returns(Batch())
    ),
    "a revoked call is collected": Bug(
        "items", _COLLECT, collection.Collection, "_is_revoked", _returns(False)
    ),
    "a run gets its items backwards": Bug(
        "item_order", _COLLECT, Collected, "replaced", _with_items(lambda items: items[::-1])
    ),
    "a collected call is not ended": Bug(
        "outcomes", _COLLECT, collection, "run_traced", _returns(None)
    ),
    "a collected call succeeds though its run has failed": Bug(
        "results", _COLLECT, collection, "_raise", lambda _, error, __: str(error)
    ),
}
