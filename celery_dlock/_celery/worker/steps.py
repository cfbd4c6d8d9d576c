"""A worker's start, background work and end."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from celery import bootsteps, signals, states
from celery.concurrency.prefork import TaskPool as Prefork

from celery_dlock._celery.app import Site, site_of
from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.broker.publisher import publisher_of
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.config.options import stray_options
from celery_dlock._celery.config.settings import refuse_misspelt
from celery_dlock._celery.worker import children as wards
from celery_dlock._core.events import Event, emit, logger
from celery_dlock._leases.renewer import all_renewers
from celery_dlock._lock import settle_locks
from celery_dlock._waitlist.line import SWEEP_INTERVAL, BrokerUnavailable
from celery_dlock.backends._memory import MemoryBackend
from celery_dlock.errors import BackendUnavailable, ConfigurationError

#: The attribute of a request that holds its `Call`.
CALL = "_dlock_call"
_UPKEEP_INTERVAL = 60.0


def locked_tasks(app: Any) -> list[Any]:
    return [task for task in app.tasks.values() if hasattr(type(task), "_dlock_options")]


def unlocked_tasks(app: Any) -> Iterator[str]:
    """A warning for each task that has our options and not our base class."""
    for name, task in sorted(app.tasks.items()):
        if not hasattr(type(task), "_dlock_options") and (options := stray_options(task)):
            yield (
                f"task {name} has {', '.join(options)}, but it is no SingletonTask and runs "
                "unlocked. Define it with base=SingletonTask, which task_annotations can't set. "
                "To lock a task of another package, register a subclass: app.register_task("
                f"type('Locked', (SingletonTask, type(app.tasks[{name!r}])), {{}}))"
            )


def check_app(app: Any) -> Site:
    """Raise `ConfigurationError` for whatever would keep a task from being locked."""
    refuse_misspelt(app.conf)
    site = site_of(app)
    for task in locked_tasks(app):
        site.check(task.name, task._dlock_options)
    return site


class _Loop:
    """Calls ``tick`` on a thread, since the consumer's timer stops during a warm shutdown.

    Under gevent and eventlet it is a green one: a real one would fight the hub for import locks.
    """

    def __init__(self, tick: Callable[[], None], interval: float) -> None:
        self.woken = threading.Event()
        self.stopped = False
        threading.Thread(target=self._run, args=(tick, interval), daemon=True).start()

    def _run(self, tick: Callable[[], None], interval: float) -> None:
        while not self.stopped:
            try:
                tick()
            except Exception:
                logger.exception("Background work failed")
            self.woken.wait(interval)
            self.woken.clear()


class Step(bootsteps.StartStopStep):
    """An error here stops the worker, where one in a signal handler would only be logged."""

    name = "celery_dlock"
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Any, **options: Any) -> None:
        self._app = worker.app
        self._site = check_app(worker.app)
        self._parking = any(task._dlock_options.parks for task in locked_tasks(worker.app))
        self._prefork = issubclass(worker.pool_cls, Prefork)
        if self._prefork and isinstance(self._site.locker.backend, MemoryBackend):
            raise ConfigurationError(
                "locks in memory:// exclude nothing between the processes of a prefork pool. "
                "Set dlock_backend_url to a shared store, or use --pool=solo or --pool=threads"
            )
        limit = min(filter(None, (worker.time_limit, worker.soft_time_limit)), default=None)
        self._app._dlock_site = self._site._replace(time_limit=limit)  # Before the pool forks.
        self._loops: list[_Loop] = []
        self._assessed = self._failing = False
        self._revoked: deque[Callable[[], None]] = deque()

    def start(self, worker: Any) -> None:
        wards.wards.enabled = self._prefork
        self._loops.append(_Loop(self._sweep, SWEEP_INTERVAL))
        self._loops.append(_Loop(self._look_after_the_store, _UPKEEP_INTERVAL))
        if self._prefork:
            self._loops.append(_Loop(wards.wards.tick, wards.INTERVAL))
        signals.task_revoked.connect(self._on_revoked)
        signals.worker_shutdown.connect(self._on_shutdown, sender=worker)
        # Bodies in threads may outlive that signal, but not the interpreter's wait for them.
        atexit.register(_release_the_rest)

    def _on_revoked(self, sender: Any, request: Any, **_: Any) -> None:
        # This is the event loop, which must not wait for a backend or a broker.
        if sender.app is self._app and RECEIVED in (request.properties or {}):
            self._revoked.append(lambda: Delivery(sender, request).give_up())
            self._loops[0].woken.set()

    def _on_shutdown(self, **_: Any) -> None:
        signals.task_revoked.disconnect(self._on_revoked)
        self._app._dlock_site = None
        for loop in self._loops:
            loop.stopped = True
        self._give_up_revoked()
        wards.wards.tick()

    def _give_up_revoked(self) -> None:
        while self._revoked:
            with suppress(Exception):  # A call with no key has nothing to give up.
                self._revoked.popleft()()

    def _look_after_the_store(self) -> None:
        """Apart from the sweep, since a user may lack the permissions for this alone."""
        backend = self._site.locker.backend
        with suppress(BackendUnavailable):  # The sweep reports an outage.
            for risk in () if self._assessed else backend.risks(parking=self._parking):
                logger.warning("%s", risk)
            self._assessed = True
        with suppress(BackendUnavailable):
            backend.purge()

    def _sweep(self) -> None:
        self._give_up_revoked()
        locker = self._site.locker
        try:
            if self._site.can_park:
                locker.handover.sweep(publisher_of(self._app).broker)
            self._failing = False
        except (BackendUnavailable, BrokerUnavailable) as error:
            if not self._failing:
                emit(Event("backend_error", "", reason=f"the sweep is held up: {error}"))
            self._failing = True


@signals.celeryd_after_setup.connect
def _warn_of_unlocked_tasks(instance: Any, **_: Any) -> None:
    for warning in unlocked_tasks(instance.app):
        logger.warning("%s", warning)


@signals.task_postrun.connect
def _on_postrun(task: Any, state: str | None = None, **_: Any) -> None:
    settle_locks(task, failed=state != states.SUCCESS)
    if isinstance(call := task.request.__dict__.get(CALL), Delivery):
        call.after_result(state)


@signals.worker_process_shutdown.connect
def _release_the_rest(**_: Any) -> None:
    """No body will run again. The renewer does it, since I/O here would resume greenlets."""
    for renewer in all_renewers():
        for grant in renewer.grants.copy():
            renewer.release_later(grant, 0)
        renewer.finish()
