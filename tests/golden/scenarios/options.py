"""The options that choose a call's keys and the terms of its lease."""

from tests.golden.world import pause


def keys(w):
    w.trace.verbatim = True
    for name, options in {
        "all": {},
        "one": {"unique_on": "a"},
        "none": {"unique_on": []},
        "template": {"lock_key": "order:{a[id]}:{b}", "on_conflict": "skip"},
        "function": {"lock_key": lambda a, b=2: [f"z{b}", f"y{a['id']}"], "on_conflict": "skip"},
    }.items():
        job = w.task(name, **options)
        w.trace.append(f"{job.keys_for({'id': 7})} {job.keys_for(b=3, a={'id': 7})}")


def unique_on(w):
    job = w.task(unique_on="a")
    w.hold(job, 1, "x")
    w.run(job, 1, "y")
    w.run(job, 2, "x")


def a_list_of_keys_is_acquired_whole_or_not_at_all(w):
    job = w.task(lock_key=["k{b}", "k{a}"], on_conflict="retry")
    holder = w.hold(job, 2, 3)
    w.run(job, 1, 2)
    w.finish(holder)
    w.drain()


def a_key_that_cannot_be_made_fails_the_call(w):
    w.task(lock_key="k{a[id]}", on_conflict="skip")
    w.app.send_task("job", [{}])
    w.deliver()


def lock_ttl_is_renewed_until_the_lease_is_lost(w):
    job = w.task(lock_key="k", on_conflict="skip", lock_ttl=9)

    def inside(task):
        w.call("lease.key", lambda: task.lease.key)
        w.wait(7)
        w.call("lease.check()", task.lease.check)
        w.break_key("k")
        w.wait(3)
        w.call("lease.check()", task.lease.check)

    w.run(job, inside=inside)


def dlock_ttl_is_the_default(w):
    w.app.conf.dlock_ttl = 7
    w.run(w.task(), inside=pause)


def lock_ttl_frees_the_key_of_a_dead_holder(w):
    job = w.task(lock_key="k", on_conflict="skip", lock_ttl=9)
    holder = w.hold(job)
    w.die(holder)
    w.wait(9)
    w.run(job, inside=pause)
    w.finish(holder)


def lock_limit(w):
    job = w.task(lock_key="k", on_conflict="raise", lock_limit=2)
    w.hold(job)
    w.run(job, inside=pause)
    w.run(job)


def lock_min_hold_lets_only_its_own_retry_pass(w):
    job = w.task(lock_key="k", on_conflict="skip", lock_min_hold=60)
    w.run(job, inside=lambda task: task.retry(countdown=1))
    w.run(job)
    w.deliver()
    w.wait(60)
    w.run(job, inside=pause)


def lock_max_hold(w):
    job = w.task(lock_key="k", on_conflict="skip", lock_ttl=9, lock_max_hold=10)
    w.run(job, inside=lambda task: w.wait(11))


def lock_max_wait_under_retry(w):
    job = w.task(lock_key="k", on_conflict="retry", lock_max_wait=0.25)
    w.hold(job)
    job.delay()
    w.drain()


def lock_max_wait_under_queue(w):
    job = w.task(lock_key="k", on_conflict="queue", lock_max_wait=5)
    w.hold(job)
    w.run(job)
    w.wait(6)
    w.sweep()
    w.drain()
