"""Calls that are never skipped, and messages that arrive twice."""

from celery.exceptions import Reject

from tests.golden.world import pause


def _job(w, **options):
    return w.task(lock_key="k", on_conflict="skip", **options)


def _raise(error):
    def inside(task):
        raise error

    return inside


def a_body_that_fails(w):
    w.run(_job(w), inside=_raise(ValueError("no")))


def a_retry_waits(w):
    job = _job(w)
    with w.trace.muted():
        w.run(job, inside=lambda task: task.retry(countdown=0))
    w.hold(job)
    w.deliver()


def a_replacement_waits(w):
    job = _job(w)
    w.run(job, inside=lambda task: task.replace(job.s("new")))
    w.hold(job)
    w.deliver()


def a_call_sent_by_the_holder_waits(w):
    job = _job(w)
    w.run(job, inside=lambda task: (job.delay(), w.app.send_task("job"), pause(task)))
    w.deliver()
    w.deliver()


def a_duplicate_during_the_run_is_dropped_after_it(w):
    holder = w.hold(_job(w))
    w.deliver(holder.message)
    w.finish(holder)
    w.drain()
    w.deliver(holder.message)


def a_duplicate_after_a_run_that_met_none_runs_again(w):
    job = _job(w)
    with w.trace.muted():
        first = w.run(job)
    w.deliver(first.message)


def a_duplicate_of_an_earlier_attempt_is_dropped(w):
    job = _job(w)
    with w.trace.muted():
        first = w.run(job, inside=lambda task: task.retry(countdown=0))
    w.deliver(inside=pause)
    w.deliver(first.message)


def a_redelivery_runs_once_the_dead_holders_lease_ends(w):
    holder = w.hold(_job(w, acks_late=True))
    w.die(holder)
    w.deliver(holder.message, redelivered=True)
    w.wait(30)
    w.drain()


def a_requeued_message_passes_its_own_minimum_hold(w):
    job = _job(w, acks_late=True, lock_min_hold=60)
    first = w.run(job, inside=_raise(Reject("later", requeue=True)))
    w.deliver(first.message, redelivered=True, inside=pause)


def the_main_process_renews_for_a_frozen_child_and_releases_for_a_dead_one(w):
    w.pool = "prefork"
    holder = w.hold(_job(w))
    w.harness.stop_renewing()
    w.harness.monitor_children()
    w.wait(10)
    w.harness.monitor_children()
    w.die(holder)
    w.worker.child_is_dead = True
    w.worker.report_lost(holder)


def an_unknown_field_of_the_header_is_kept(w):
    job = w.task(on_conflict="coalesce")
    holder = w.hold(job)
    header = {"v": 1, "id": "fixed", "sending": "once", "sent": 1893456001.0, "unknown": "kept"}
    w.app.send_task("job", task_id="fixed", headers={"dlock": header})
    w.deliver()
    w.finish(holder)


def a_second_message_with_the_running_calls_id_is_a_duplicate(w):
    job = _job(w)
    w.run(job, task_id=w.hold(job).id)
