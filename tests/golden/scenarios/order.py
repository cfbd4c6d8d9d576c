"""`lock_ordered`: calls run in the order in which they were sent."""

from tests.golden.world import pause


def _job(w, **options):
    return w.task(lock_key="k", on_conflict="queue", lock_ordered=True, **options)


def _send(w, job, *labels, **options):
    return [w.call(f"delay({x})", job.apply_async, (x,), **options) for x in labels]


def _fail(task):
    raise ValueError("no")


def only_the_first_call_is_published(w):
    _send(w, _job(w), 1, 2, 3)
    w.drain()


def a_failure_lets_the_next_call_run(w):
    _send(w, _job(w), 1, 2)
    w.deliver(inside=_fail)
    w.drain()


def a_retry_keeps_its_place(w):
    _send(w, _job(w), 1, 2)
    w.deliver(inside=lambda task: task.retry(countdown=1))
    w.drain()
    w.wait(1.1)
    w.sweep()
    w.drain()


def a_lost_message_is_sent_again_and_no_call_passes_it(w):
    _send(w, _job(w), 1, 2)
    w.step("the broker loses the message")
    late = w.broker.messages.pop()
    w.wait(31)
    w.sweep()
    w.drain()
    w.deliver(late)


def under_acks_late_a_call_whose_worker_died_runs_again_before_the_next(w):
    _send(w, _job(w, acks_late=True), 1, 2)
    run = w.deliver(inside=pause)
    w.wait(1)
    w.die(run)
    w.wait(31)
    w.sweep()
    w.drain()


def a_revoked_call_is_passed_over(w):
    first, _ = _send(w, _job(w), 1, 2)
    w.revoke(first)
    w.deliver()
    w.sweep()
    w.drain()


def a_call_is_not_sent_while_the_store_is_down(w):
    job = _job(w)
    w.set_down("store")
    _send(w, job, 1)
