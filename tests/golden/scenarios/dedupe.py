"""`dedupe_on_send` and `reservation_ttl`."""

from tests.golden.world import pause


def _job(w, **options):
    return w.task(unique_on=[], dedupe_on_send=True, **options)


def _before_and_during_the_run(w, policy):
    job = _job(w, on_conflict=policy)
    w.call("delay()", job.delay)
    w.call("delay()", job.delay)
    w.deliver(inside=pause)
    w.call("delay()", job.delay)
    return job


def under_skip(w):
    _before_and_during_the_run(w, "skip")


def under_raise(w):
    _before_and_during_the_run(w, "raise")


def under_retry(w):
    _before_and_during_the_run(w, "retry")
    w.deliver()


def under_queue(w):
    job = _job(w, on_conflict="queue")
    w.hold(job)
    w.run(job)
    w.call("delay()", job.delay)


def reservation_ttl(w):
    job = _job(w, on_conflict="retry", reservation_ttl=100)
    w.call("apply_async(countdown=20)", job.apply_async, countdown=20)
    w.wait(120)
    w.call("apply_async(expires=50)", job.apply_async, expires=50)


def calls_that_are_always_sent(w):
    job = _job(w, on_conflict="retry")
    with w.trace.muted():
        job.apply_async(countdown=20)
    w.call("with a task id", job.apply_async, task_id="chosen")
    w.call("with a link", job.apply_async, link=job.s())
    w.call("with on_conflict", job.apply_async, on_conflict="skip")
    w.call("due before the pending call", job.delay)
    w.set_down("store")
    w.call("delay()", job.delay)


def a_failed_publish_ends_the_reservation(w):
    job = _job(w)
    w.set_down("broker")
    w.call("delay()", job.delay)


def a_revoked_call_ends_its_reservation(w):
    job = _job(w)
    with w.trace.muted():
        result = job.delay()
    w.revoke(result)
    w.deliver()
    w.sweep()


def the_body_does_not_run_until_its_reservation_has_ended(w):
    job = _job(w, on_conflict="retry")
    with w.trace.muted():
        job.delay()
    w.store.loses_reply_to = "release"
    w.deliver()
