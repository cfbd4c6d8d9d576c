"""Join and debounce."""


def _fail(task):
    raise ValueError("no")


def _joining(w, **options):
    w.app.backend.backend = "shared"  # This worker has one process, so its memory will do.
    return w.task(on_conflict="join", **options)


def two_calls_join_a_run(w):
    job = _joining(w)
    holder = w.hold(job)
    w.run(job)
    w.park(job)
    w.finish(holder)
    w.drain()


def a_minimum_hold_shares_a_value_and_no_failure(w):
    job = _joining(w, lock_min_hold=60)
    w.run(job, 1)
    w.run(job, 1)
    w.run(job, 2, inside=_fail)
    w.run(job, 2)


def a_joiner_waits_for_the_retry(w):
    job = _joining(w)
    w.run(job, inside=lambda task: task.retry(countdown=10))
    w.run(job)
    w.deliver()
    w.drain()


def a_burst_is_debounced(w):
    job = w.task(unique_on="b", on_conflict="coalesce", lock_debounce=2, lock_debounce_max=3)
    w.run(job, 1)
    w.wait(1.5)
    w.run(job, 2)
    w.deliver()
    w.wait(1.6)
    w.sweep()
    w.drain()
