"""Broken builds, patched into a worker, that the checker must catch."""

from celery_dlock._admission import arrival, changes, rules, state, transitions
from celery_dlock._admission.gate import Gate
from celery_dlock._admission.lines import Lines
from celery_dlock._admission.plan import Plan
from celery_dlock._admission.sweep import SWEEP_INTERVAL, Sweep
from celery_dlock._celery.calls.collecting import Collection
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._conditions.cancel import Cancel
from celery_dlock._conditions.remember import Remember
from celery_dlock._core.decisions import Skip
from celery_dlock.backends._step import Delete
from tests.faults.taps import around


def renewal(store):
    """A renewal of a lock is confirmed, and never sent."""

    @around(store.backend, "renew")
    def renew(original, leases, hurry):
        return [name.facet == "lock" or original([(name, *x)], hurry)[0] for name, *x in leases]


def owner_check(store):
    """A renewal or a release that finds its lease gone acts on another's."""

    def anyone(name, owner):
        owners = [tenure.owner for tenure in store.backend.inspect(name)]
        return owner if owner in owners or not owners else owners[0]

    @around(store.backend, "renew")
    def renew(original, leases, hurry):
        return original([(name, anyone(name, owner), ttl) for name, owner, ttl in leases], hurry)

    @around(Gate, "release")
    def release(original, gate, taken, *rest, **options):
        taken = [each._replace(owner=anyone(each.name, each.owner)) for each in taken]
        return original(gate, taken, *rest, **options)


def wake_up(store):
    """A release wakes no one. Nor does the sweep, which would make up for it."""
    around(Lines, "plan")(lambda original, lines, view, _: original(lines, view, ()))
    around(Sweep, "run")(lambda *_: SWEEP_INTERVAL)


def woken_message(store):
    """A waiter leaves the store and is never published, which no sweep can make up for.

    It stays in the backlog's count.
    """
    around(changes, "removed")(
        lambda original, waiter: [x for x in original(waiter) if x.name.facet != state.BACKLOG]
    )

    @around(Lines, "_send")
    def send(original, lines, move, waiter, *_):
        lines.link.ask([transitions.removal(waiter).batch])


def conditions(store):
    """The last in line goes first, no rate or debounce is kept, and "skip" needs no rival.

    A parked call is not counted in the backlog.
    """
    around(changes, "counted")(lambda _, waiter: Delete(state.backlog_of(waiter), waiter.id))
    rules._CHECKS["rate"] = lambda *_: (None, [])
    around(rules, "rates_of")(lambda *_: [])
    around(rules, "_ahead")(lambda *_: ([], []))
    around(arrival, "placed")(lambda original, *call: original(*call)._replace(not_before=0))

    @around(Plan, "_judge")
    def last(original, plan, line, _):
        return original(plan, line, plan.view[line].rows[-1])

    @around(Delivery, "_decide")
    def decide(original, delivery, said):
        skips = delivery.task.name == "skip"
        return Skip(delivery.call.header) if skips else original(delivery, said)


def duplicates(store):
    """No run is cancelled, no success is remembered, and collected calls stay in line."""
    for condition in Cancel, Remember:
        around(condition, "around_body")(lambda *arguments: arguments[-1]())
    around(Collection, "_end_all")(lambda *_: None)


BUILDS = {
    build.__name__.replace("_", "-"): build
    for build in (renewal, owner_check, wake_up, woken_message, conditions, duplicates)
}
