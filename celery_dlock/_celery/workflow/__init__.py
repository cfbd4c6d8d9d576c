"""`exclusive`: a lock around a workflow."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery.canvas import Signature

from celery_dlock._base.values import seconds, wrong
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._celery.workflow import canvas, entry, worker  # noqa: F401 (it connects a signal)
from celery_dlock._keys.limits import check_key
from celery_dlock.errors import ConfigurationError

_POLICIES = ("skip", "raise", "queue")


def exclusive(
    workflow: Signature,
    key: str,
    *,
    on_conflict: str = "skip",
    limit: int = 1,
    max_idle: float | timedelta = 3600,
) -> Signature:
    """A signature that runs ``workflow`` and holds ``key`` from its first task to its last.

    ``limit`` workflows may hold the key at once.

    If no task of the workflow has been running for ``max_idle``, the key comes free, and the
    remaining tasks fail with `LockLost`. A task's countdown does not count.
    """
    try:
        _check_type(workflow)
        policy = str(on_conflict).strip().lower()
        if policy not in _POLICIES:
            raise wrong("on_conflict", on_conflict, 'use "skip", "raise" or "queue"')
        key, idle = check_key(key), seconds("max_idle", max_idle, least=0.1)
        limit = entry.read_limit(limit)
        workflow = canvas.copy_of(workflow, app := workflow.app)
        if app.conf.task_protocol == 1:
            raise wrong("task_protocol", 1, "its messages have no headers. Use 2, the default")
        if not (tasks := canvas.tasks_of(workflow)):
            raise ConfigurationError("the workflow has no task")
        for task in tasks:
            _check_order(task, key)
    except ConfigurationError as error:
        raise ConfigurationError(f"exclusive: {error}") from None
    terms = entry.Terms(key=key, limit=limit, max_idle=idle, workflow=workflow)
    # The logs are to show the key, and not arguments that the tasks may have redacted.
    options: dict[str, Any] = {
        "on_conflict": policy,
        "argsrepr": "()",
        "kwargsrepr": repr({"key": key}),
    }
    if serializer := _serializer_of(tasks[0]):
        options["serializer"] = serializer
    if task_id := canvas.last_of(canvas.with_one_end(workflow, app)).options.get("task_id"):
        options["task_id"] = task_id
    return entry.register(app).s(dlock_exclusive=terms).clone(**options)


def _check_type(workflow: object) -> None:
    if not isinstance(workflow, Signature):
        raise ConfigurationError(
            f"the workflow is {workflow!r:.80}: give a signature, such as task.s(), a chain, a "
            "group or a chord"
        )


def _check_order(task: Signature, key: str) -> None:
    """An ordered call waits in its key's line, which stands still until the workflow has ended."""
    keys = []
    with suppress(KeyError, ConfigurationError):  # An unknown task, or arguments still to come.
        if is_locked(task.type) and (options := locking_of(task.type).options).ordered:
            headers = locking_of(task.type).current_headers(task.options.get("headers"))
            keys = options.keys(task.args, task.kwargs, headers)
    if key in keys:
        raise ConfigurationError(
            f"task {task.task} has lock_ordered on the workflow's own key {key!r}, so it would "
            "wait for the workflow to end. Give one of them another key"
        )


def _serializer_of(first: Signature) -> str | None:
    """In a chain too, the first task's message carries all the others."""
    with suppress(KeyError):
        return str(first.options.get("serializer") or first.type.serializer)
    return None
