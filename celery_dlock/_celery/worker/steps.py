"""A worker's start, its background work and its end."""

import atexit
import gc
import os
from collections import deque
from contextlib import suppress
from functools import partial

from billiard.process import current_process
from billiard.util import register_after_fork
from celery import Task, bootsteps, signals
from celery.concurrency.prefork import TaskPool as Prefork

from celery_dlock._admission import migration
from celery_dlock._admission.couriers import BrokerUnavailable
from celery_dlock._admission.sweep import SWEEP_INTERVAL, Sweep
from celery_dlock._celery import internals
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker import source
from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.calls import postrun, replacing, unreadable
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.config import checks
from celery_dlock._celery.internals import pools
from celery_dlock._celery.locking import locked_tasks, locking_of
from celery_dlock._celery.types import ConnectedConsumer, TaskRequest, Worker
from celery_dlock._celery.worker import children, stopping, strategies
from celery_dlock._celery.worker.direct.setup import direct_start_of
from celery_dlock._celery.worker.loop import Loop
from celery_dlock._celery.worker.timers import ChildTimers
from celery_dlock._core.events import Event, logger
from celery_dlock._process.runtime import runtime
from celery_dlock.backends._connections import is_green
from celery_dlock.errors import BackendUnavailable, ConfigurationError

_UPKEEP_INTERVAL = 60.0


class Step(bootsteps.StartStopStep):
    """An error here stops the worker. One in a signal handler would only be logged."""

    name = "celery_dlock"
    requires = ("celery.worker.components:Pool",)

    def __init__(self, worker: Worker, **options: object) -> None:
        self._app, self._of_app = worker.app, runtime_of(worker.app)
        self._store = checks.check_app(worker.app)
        self._prefork = issubclass(worker.pool_cls, Prefork)
        if self._prefork and not self._store.capabilities.across_processes:
            raise ConfigurationError(
                "locks in memory:// exclude nothing between the processes of a prefork pool. "
                "Set dlock_backend_url to a shared store, or use --pool=solo or --pool=threads"
            )
        stopping.check_pool(worker)
        checks.refuse_forgetful(worker.app, self._store)
        internals.watch_soft_shutdown(worker)
        if is_green():
            pools.keep_greenlets_running()
        # Before the pool forks.
        if self._store.capabilities.waitlist:
            with suppress(BackendUnavailable):  # Otherwise it would count towards a time limit.
                migration.ensure(self._store.gate.lines.link)
        self._of_app.pinned = self._store
        limits = (worker.time_limit, worker.soft_time_limit)
        self._of_app.time_limit = min(filter(None, limits), default=None)
        direct_start_of(worker.app).open(worker.app, self._store)
        has_timers = self._prefork and self._store.capabilities.waitlist and os.name == "posix"
        self._timers = ChildTimers(self._store.gate.lines) if has_timers else None
        self._children = children.monitor_of(worker.app)
        self._loops: list[Loop] = []
        self._revoked: deque[tuple[Task, TaskRequest, bool]] = deque()
        self._assessed = self._failing = False

    def start(self, worker: Worker) -> None:
        store, broker = self._store, self._of_app.publisher.broker
        wide = {each.task.name for each in locked_tasks(self._app) if each.options.limit > 1}
        self._sweeper = (
            Sweep(store.gate.lines, broker, wide) if store.capabilities.waitlist else None
        )
        self._children.enabled = self._prefork
        self._loops.append(Loop(self._sweep, SWEEP_INTERVAL))
        self._loops.append(Loop(self._look_after_the_store, _UPKEEP_INTERVAL))
        if self._prefork:
            self._loops.append(Loop(self._children.tick, children.INTERVAL))
        if self._timers:
            self._loops.append(Loop(self._timers.receive, 0))
        signals.task_revoked.connect(self._on_revoked)
        signals.worker_shutdown.connect(self._on_shutdown, sender=worker)
        # Bodies in threads may outlive that signal, but not the interpreter's wait for them.
        atexit.register(runtime.release_all)

    def _on_revoked(
        self, sender: Task, request: TaskRequest, terminated: bool = False, **_: object
    ) -> None:
        # This is the event loop, which must not wait for a store or a broker.
        if sender.app is self._app and RECEIVED in (request.properties or {}):
            self._revoked.append((sender, request, terminated))
            self._loops[0].tick_now()

    def terminate(self, worker: Worker) -> None:
        """A cold shutdown sends no signal, but the process may live on, as in a user's tests."""
        internals.once_stopped(worker, self._stop_background_work)

    def _on_shutdown(self, **_: object) -> None:
        direct_start_of(self._app).give_back()
        self._stop_background_work()
        self._give_up_revoked()
        self._children.tick()

    def _stop_background_work(self) -> None:
        """It waits for no store and no broker."""
        signals.task_revoked.disconnect(self._on_revoked)
        direct_start_of(self._app).close(self._app)
        self._of_app.pinned = self._of_app.time_limit = None
        for loop in self._loops:
            loop.stop()

    def _give_up_revoked(self) -> None:
        while self._revoked:
            with suppress(Exception):  # A call with no key has nothing to give up.
                task, request, terminated = self._revoked.popleft()
                Delivery(locking_of(task), request).discard(may_be_running=terminated)

    def _look_after_the_store(self) -> None:
        """Apart from the sweep, since a user may lack the permissions for this alone."""
        backend = self._store.backend
        parking = any(locking.options.needs_a_line for locking in locked_tasks(self._app))
        with suppress(BackendUnavailable):  # The sweep reports an outage.
            for risk in () if self._assessed else backend.risks(parking=parking):
                logger.warning("%s", risk)
            self._assessed = True
        with suppress(BackendUnavailable):
            if any(locking.options.ordered for locking in locked_tasks(self._app)):
                names = self._of_app.publisher.names
                self._store.gate.lines.announce(names, 2 * _UPKEEP_INTERVAL)
        with suppress(BackendUnavailable):
            backend.purge()

    def _sweep(self) -> float | None:
        self._give_up_revoked()
        pause = None
        try:
            pause = self._sweeper.run() if self._sweeper else None
            self._failing = False
        except (BackendUnavailable, BrokerUnavailable) as error:
            if not self._failing:
                reason = f"the sweep is held up: {error}"
                self._store.events.emit(Event("backend_error", "", reason=reason))
            self._failing = True
        return pause


class ConsumerStep(bootsteps.StartStopStep):
    """Runs each time the worker connects to its broker."""

    name = "celery_dlock.consumer"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: ConnectedConsumer, **options: object) -> None:
        strategies.adopt_requests(consumer)
        unreadable.watch_decoding(consumer)
        unreadable.watch_unknown_tasks(consumer)

    def start(self, consumer: ConnectedConsumer) -> None:
        source.watch(consumer, checks.report_broadcast, partial(unreadable.on_returned, consumer))
        direct_start_of(consumer.app).resume(consumer)

    def stop(self, consumer: ConnectedConsumer) -> None:
        direct_start_of(consumer.app).pause()

    shutdown = stop


@signals.worker_init.connect
def _add_consumer_step(sender: Worker, **_: object) -> None:
    sender.app.steps["consumer"].add(ConsumerStep)


class _Refusal(bootsteps.Step):
    """For a worker that has no locked task, and so may lack `Step`."""

    name = "celery_dlock.refusal"

    def __init__(self, worker: Worker, **options: object) -> None:
        checks.refuse_unlocked(worker.app)


@signals.worker_init.connect
def refuse_unlocked_tasks(sender: Worker, **_: object) -> None:
    sender.app.steps["worker"].add(_Refusal)


@signals.worker_init.connect
def _protect_an_embedded_beat(sender: Worker, **_: object) -> None:
    """It closes the files that it inherits, and then opens its own under the same numbers.

    Garbage that still has such a number, as an unused broker connection does, would close the
    beat's file whenever it is collected. So it is collected first.
    """
    register_after_fork(sender, lambda worker: current_process() is worker.beat and gc.collect())


@signals.worker_process_shutdown.connect
def _before_a_child_exits(**_: object) -> None:
    """A pool's child leaves by ``os._exit``, which runs no ``atexit`` function."""
    runtime.release_all()


signals.task_postrun.connect(postrun.on_postrun)
signals.before_task_publish.connect(replacing.before_publish)
