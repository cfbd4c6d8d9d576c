"""Calls that no worker receives, and `Lock`."""

from celery_dlock import Lock


def _job(w, policy="skip", name="job", **options):
    return w.task(name, lock_key="k", on_conflict=policy, **options)


def _enter(lock):
    with lock as lease:
        return lease.key


def a_direct_call(w):
    job = _job(w)
    w.call("job(), which calls itself", job, inside=lambda task: task("inner"))
    w.hold(job)
    w.call("job()", job)
    w.call("job.run()", job.run)
    w.call("raises()", _job(w, "raise", "raises"))
    w.call("has_result()", _job(w, "skip", "has_result", skip_result="busy"))
    w.set_down("store")
    w.call("job()", job)


def a_direct_call_blocks_under_a_waiting_policy(w):
    job = _job(w, "queue", lock_max_wait=1)
    holder = w.hold(job)
    w.call("job()", job)
    w.clock.after(0.5, lambda: w.finish(holder, recorded=False))
    w.call("job()", job)


def apply(w):
    job = _job(w)
    w.call("apply()", job.apply)
    w.hold(job)
    w.call("apply()", job.apply)
    w.call("apply(on_conflict='raise')", job.apply, on_conflict="raise")


def eager_mode(w):
    w.app.conf.task_always_eager = True
    job = _job(w, lock_min_hold=60)
    w.call("delay(), which retries", job.delay, inside=lambda task: task.retry(countdown=0))
    w.call("delay()", job.delay)


def a_lock_is_reentrant_and_renewed(w):
    lock = Lock("k", ttl=9)
    w.call("acquire()", lock.acquire)
    w.call("acquire()", lock.acquire)
    w.call("job()", _job(w))
    w.call("release()", lock.release)
    w.wait(4)
    w.call("release()", lock.release)
    w.call("release()", lock.release)


def a_lock_with_a_limit_or_a_timeout(w):
    w.hold(_job(w))
    w.call("Lock(limit=2)", _enter, Lock("k", limit=2))
    w.call("acquire(blocking=False)", Lock("k").acquire, blocking=False)
    w.call("acquire(timeout=1)", Lock("k").acquire, timeout=1)
    w.call("Lock(wait=0)", _enter, Lock("k", wait=0))


def a_lock_wakes_a_waiter(w):
    job, lock = _job(w, "queue"), Lock("k")
    w.call("acquire()", lock.acquire)
    w.park(job)
    w.call("release()", lock.release)


def a_lock_while_the_store_is_down(w):
    lock = Lock("k")
    w.call("acquire()", lock.acquire)
    w.set_down("store")
    w.call("release()", lock.release)
    w.call("acquire()", lock.acquire)
    w.set_down("store", False)
    w.wait(1)
