"""Each `on_conflict` policy, with a free key and with a held one."""


def _free_then_held(w, **options):
    job = w.task(lock_key="k", **options)
    w.run(job)
    holder = w.hold(job)
    w.run(job)
    return holder


def skip(w):
    _free_then_held(w, on_conflict="skip")


def raise_an_error(w):
    _free_then_held(w, on_conflict="raise")


def retry(w):
    holder = _free_then_held(w, on_conflict="retry")
    w.deliver()
    w.finish(holder, recorded=False)
    w.drain()


def queue(w):
    w.finish(_free_then_held(w, on_conflict="queue"))
    w.drain()


def coalesce(w):
    holder = _free_then_held(w, on_conflict="coalesce")
    w.wait(1)
    w.run(w.app.tasks["job"])
    w.deliver()
    w.finish(holder)
    w.drain()


def skip_result(w):
    job = w.task(lock_key="k", on_conflict="skip", skip_result=None)
    w.hold(job)
    w.run(job)


def a_skip_ends_the_chain_and_only_a_raise_calls_errbacks(w):
    job = w.task(lock_key="k", on_conflict="skip")
    w.hold(job)
    w.step("a chain of two, with an errback")
    (job.si(1).on_error(job.si("errback")) | job.si(2)).delay()
    w.deliver()
    w.run(job, on_conflict="raise", link_error=w.app.signature("errback", immutable=True))


def on_conflict_for_one_call_and_its_retry(w):
    job = w.task(lock_key="k", on_conflict="raise")
    holder = w.hold(job)
    w.run(job, on_conflict="retry")
    w.finish(holder, recorded=False)
    w.deliver(inside=lambda task: task.retry(countdown=1))


def a_message_without_the_header(w):
    job = w.task(lock_key="k", on_conflict="retry")
    w.hold(job)
    w.app.send_task("job")
    w.deliver()


def track_started(w):
    _free_then_held(w, on_conflict="skip", track_started=True)


def ignore_result(w):
    job = w.task(lock_key="k", on_conflict="skip", ignore_result=True)
    w.hold(job)
    w.run(job)
    w.run(job, on_conflict="retry")
