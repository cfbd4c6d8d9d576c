"""`lock_needs`, and pauses."""

import celery_dlock
from celery_dlock import Quota, Rate, Shared, Slots
from tests.golden.world import pause


def _job(w, *needs, name="job", **options):
    return w.task(name, **{"lock_key": [], "lock_needs": list(needs), **options})


def _later(w, seconds):
    w.wait(seconds)
    w.sweep()
    w.drain()


def a_call_waits_for_a_slot(w):
    job = _job(w, Slots("s", 2))
    holder = w.hold(job, 1)
    w.hold(job, 2)
    w.run(job, 3)
    w.finish(holder)
    w.drain()


def a_waiting_call_does_not_hold_its_key_and_is_not_skipped(w):
    job = _job(w, Slots("s", 1), lock_key="k{a}", on_conflict="skip")
    holder = w.hold(job, 1)
    w.run(job, 2)
    w.call("Lock('k2').holders()", celery_dlock.Lock("k2").holders)
    w.finish(holder)
    w.drain()


def a_rate_spaces_the_starts(w):
    job = _job(w, Rate("r", "1/s"))
    for label in 1, 2, 3:
        w.run(job, label)
    _later(w, 0.98)
    _later(w, 0.98)


def a_quota_frees_its_units_after_its_period(w):
    job = _job(w, Quota("q", 5, per=10, cost=2))
    for label in 1, 2, 3:
        w.run(job, label)
    _later(w, 9)
    _later(w, 1.2)


def a_writer_waits_for_the_readers_and_later_readers_wait_for_it(w):
    reader = _job(w, Shared("k"), name="reader")
    writer = w.task("writer", lock_key="k", on_conflict="queue")
    first = w.hold(reader, 1)
    w.run(writer)
    w.park(reader, 2)
    w.park(reader, 3)
    w.finish(first)
    w.deliver()
    w.deliver(inside=pause)
    w.drain()


def a_pause_makes_even_a_skipping_task_wait(w):
    job = w.task(lock_key="k", on_conflict="skip")
    w.call("pause('k', 60)", celery_dlock.pause, "k", 60)
    w.run(job)
    w.call("resume('k')", celery_dlock.resume, "k")
    w.drain()
