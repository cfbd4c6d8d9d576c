"""The store or the broker does not answer."""

from tests.golden.world import pause


def _job(w, policy="skip", **options):
    return w.task(lock_key="k", on_conflict=policy, **options)


def the_store_is_down_at_acquire(w):
    job = _job(w)
    w.set_down("store")
    w.run(job)
    w.set_down("store", False)
    w.wait(0)
    w.hold(job)
    w.drain()


def the_reply_to_an_acquire_is_lost(w):
    job = _job(w)
    w.store.loses_reply_to = "acquire"
    w.run(job, inside=pause)


def the_store_is_down_at_release(w):
    holder = w.hold(_job(w))
    w.set_down("store")
    w.finish(holder)
    w.set_down("store", False)
    w.wait(1)


def the_store_is_down_for_a_whole_lease(w):
    w.hold(_job(w, lock_ttl=3))
    w.set_down("store")
    w.wait(1.1)
    with w.trace.muted():
        w.clock.sleep(1.8)
    w.wait(1)


def a_call_that_is_sent_back_arrives_and_the_reply_is_lost(w):
    """The copy that went out runs first. The one that stayed must find its done marker."""
    job = _job(w, "retry")
    holder = w.hold(job)
    job.delay()
    w.broker.loses_reply = True
    w.clock.after(0.01, lambda: (w.finish(holder), w.deliver()))
    w.deliver()


def the_broker_is_down_when_a_call_must_wait(w):
    job = _job(w, "retry")
    w.hold(job)
    job.delay()
    w.set_down("broker")
    w.clock.after(0.1, lambda: w.set_down("broker", False))
    w.deliver()


def the_broker_is_down_when_a_waiter_is_woken(w):
    job = _job(w, "queue")
    holder = w.hold(job)
    w.park(job)
    w.set_down("broker")
    w.finish(holder)
    w.set_down("broker", False)
    w.sweep()


def the_store_is_down_for_the_sweep(w):
    _job(w, "queue")
    w.set_down("store")
    w.sweep()
    w.sweep()
