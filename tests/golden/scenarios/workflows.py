"""`exclusive`: one key from a workflow's first task to its last."""

from celery_dlock import exclusive


def _start(w, label, **options):
    if "job" not in w.app.tasks:
        w.task()
    job = w.app.tasks["job"]
    workflow = exclusive(job.si(f"{label}1") | job.si(f"{label}2"), "k", **options)
    w.call(f"exclusive({label}1 | {label}2).delay()", workflow.delay)
    w.deliver(-1)


def _fail(task):
    raise ValueError("no")


def a_second_workflow_is_skipped_between_the_tasks_of_the_first(w):
    _start(w, "a")
    w.deliver()
    _start(w, "b")
    w.drain()


def under_queue_it_starts_when_the_first_has_ended(w):
    _start(w, "a")
    _start(w, "b", on_conflict="queue")
    w.drain()


def a_failure_frees_the_key(w):
    _start(w, "a")
    w.deliver(inside=_fail)
    _start(w, "b", on_conflict="raise")


def after_max_idle_the_key_is_free_and_the_rest_fails(w):
    _start(w, "a", max_idle=5)
    w.deliver()
    w.wait(6)
    _start(w, "b", on_conflict="raise")
    w.deliver()
