"""Broken builds, patched into a worker, that the checker must catch."""

from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._conditions.debounce import Debounce
from celery_dlock._conditions.order import Order
from celery_dlock._conditions.rate import Rates
from celery_dlock._core.decisions import Skip
from celery_dlock._waitlist.sweep import Sweep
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

    @around(store.backend, "release")
    def release(original, name, owner, **options):
        return original(name, anyone(name, owner), **options)


def wake_up(store):
    """A release wakes no one. Nor does the sweep, which would make up for it."""
    around(store.line, "advance")(lambda *_, **__: None)
    around(Sweep, "run")(lambda *_: None)


def woken_message(store):
    """A waiter leaves its list and is never published, which no sweep can make up for."""

    @around(store.line.dispatcher, "send")
    def send(original, name, waiter, publish, wake):
        return original(name, waiter, lambda *_: None, wake)


def conditions(store):
    """The last in line goes first, no rate or debounce is kept, and "skip" needs no rival."""
    for condition in Order, Rates, Debounce:
        around(condition, "may_start")(lambda *_: None)

    @around(Delivery, "_decide")
    def decide(original, delivery, said):
        skips = delivery.task.name == "skip"
        return Skip(delivery.call.header) if skips else original(delivery, said)

    @around(store.backend.waitlist, "first")
    def last(original, name, count, skip=0):
        return original(name, 1000)[::-1][skip : skip + count]


BUILDS = {
    build.__name__.replace("_", "-"): build
    for build in (renewal, owner_check, wake_up, woken_message, conditions)
}
