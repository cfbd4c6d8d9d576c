"""Looks for what would keep an app's tasks from being locked. Workers and the command both ask."""

from contextlib import suppress

from celery import Celery, Task
from kombu import Queue

from celery_dlock._celery import internals
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.source import broadcast_problem, exchanges_of
from celery_dlock._celery.config.settings import refuse_misspelt
from celery_dlock._celery.config.stray import stray_options
from celery_dlock._celery.locking import is_locked, locked_tasks
from celery_dlock._core.events import logger
from celery_dlock._process.store import Store
from celery_dlock.errors import BackendUnavailable, ConfigurationError


def check_app(app: Celery) -> Store:
    """Raises `ConfigurationError`, or returns the app's store."""
    refuse_misspelt(app.conf)
    refuse_unlocked(app)
    store = runtime_of(app).store()
    for locking in locked_tasks(app):
        store.check(locking.task.name, locking.options)
        locking.check_conditions(across_processes=store.capabilities.across_processes)
        locking.check_dedupe()
    return store


def refuse_forgetful(app: Celery, store: Store) -> None:
    """Raises `ConfigurationError` if the store would lose waiting calls that the broker keeps."""
    driver = app.connection_for_write().transport.driver_type
    if driver in ("amqp", "sqs") and any(x.options.needs_a_line for x in locked_tasks(app)):
        with suppress(BackendUnavailable):  # A worker also starts while its store is away.
            for refusal in store.backend.refusals(parking=True):
                raise ConfigurationError(refusal)


def refuse_unlocked(app: Celery) -> None:
    """Raises `ConfigurationError` for a task that has our options and not our base class."""
    for name, task in sorted(app.tasks.items()):
        if not is_locked(task) and (options := stray_options(task)):
            raise ConfigurationError(
                f"task {name} has {', '.join(options)}, but it is no SingletonTask and would run "
                "unlocked. Define it with base=SingletonTask, which task_annotations can't set. "
                "To lock a task of another package, register a subclass: app.register_task("
                f"type('Locked', (SingletonTask, type(app.tasks[{name!r}])), {{}}))"
            )


def report_broadcast(app: Celery, queue: Queue) -> None:
    """Log an error for each task that may have to wait and is routed to this broadcast queue."""
    for locking in locked_tasks(app):
        if locking.options.policy.waits and _is_routed_to(locking.task, queue):
            problem = broadcast_problem(internals.known_name(queue))
            logger.error("task %s: %s", locking.task.name, problem)


def _is_routed_to(task: Task, queue: Queue) -> bool:
    route = {}
    with suppress(Exception):  # A router function may need a call's arguments.
        route = internals.configured_route(task)
    target = (
        getattr(task, "queue", None)
        or getattr(task, "exchange", None)
        or route.get("queue")
        or route.get("exchange")
        or task.app.conf.task_default_queue
    )
    names = (
        queue.name,
        internals.known_name(queue),
        *(exchange.name for exchange in exchanges_of(queue)),
    )
    return getattr(target, "name", target) in names
