"""The line: parking, waking and the sweep."""

import time

from tests.golden.world import pause


def _held(w, policy="queue", **options):
    job = w.task(lock_key="k", on_conflict=policy, **options)
    return job, w.hold(job)


def a_new_call_does_not_pass_a_waiter_whose_holder_died(w):
    job, holder = _held(w)
    w.park(job)
    w.die(holder)
    w.wait(30)
    w.run(job)
    w.sweep()


def a_call_that_misses_its_turn_keeps_its_rank_and_gets_a_longer_one(w):
    job, holder = _held(w)
    w.park(job)
    w.finish(holder, recorded=False)
    w.wait(30)
    w.hold(job)
    w.deliver()


def an_older_call_takes_the_turn_of_a_younger_one(w):
    job, holder = _held(w)
    w.park(job)
    w.park(job)
    w.finish(holder, recorded=False)
    w.wait(30)
    w.sweep()
    w.deliver(inside=pause)


def each_free_slot_wakes_one_waiter(w):
    job, holder = _held(w, lock_limit=2)
    w.hold(job)
    w.park(job)
    w.park(job)
    w.finish(holder)


def a_woken_call_gives_way_to_a_later_one_under_coalesce(w):
    job, holder = _held(w, "coalesce")
    w.park(job)
    w.finish(holder, recorded=False)
    w.park(job)
    w.deliver()


def a_message_too_large_to_park(w):
    job, _ = _held(w)
    w.store.largest_message = 100_000
    w.run(job, "x" * 200_000)


def a_full_waitlist(w):
    job, _ = _held(w)
    w.park(job)
    with w.harness.without_room_in_lines():
        w.run(job)


def damaged_entries_are_set_aside(w):
    job, holder = _held(w)
    w.park(job)
    w.step("its message is cut short, and an entry that can't be read is put ahead of it")
    w.harness.damage_the_line()
    w.finish(holder)


def a_parked_call_expires(w):
    job, _ = _held(w)
    w.park(job, expires=5)
    w.wait(6)
    w.sweep()
    w.drain()


def a_parked_call_is_revoked(w):
    job, holder = _held(w)
    w.revoke(w.park(job))
    w.finish(holder, recorded=False)
    w.drain()
    w.sweep()


def a_parked_call_was_revoked_before_the_worker_started(w):
    job, holder = _held(w)
    w.app.backend.mark_as_revoked(w.park(job).id)
    w.finish(holder, recorded=False)
    w.harness.set_worker_start(time.time())
    w.drain()


def the_sweep_runs_once_a_second_and_sends_each_waiter_to_a_worker_every_hour(w):
    job, _ = _held(w, lock_ttl=86400)
    w.park(job)
    w.wait(3601)
    w.sweep()
    w.deliver()
    w.sweep()


def a_waiter_from_a_broker_with_no_workers_is_set_aside(w):
    job, holder = _held(w)
    w.park(job)
    w.step("its entry names another broker")
    w.harness.change_the_waiter(broker="other://")
    w.finish(holder)
    with w.trace.muted():
        w.sweep()
    w.wait(11)
    w.sweep()
