"""The main process's part: it receives steps, and acts for those that can't act for themselves."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from billiard.einfo import ExceptionInfo
from celery import Celery, Task, bootsteps, current_app, signals
from celery.concurrency import get_implementation
from celery.concurrency.prefork import TaskPool as Prefork
from celery.exceptions import InvalidTaskError, Terminated, TimeLimitExceeded
from celery.worker.request import Request
from kombu import Message

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import RECEIVED, ReceivedMessage
from celery_dlock._celery.config.checks import check_app
from celery_dlock._celery.internals import workflows as internals
from celery_dlock._celery.types import ConnectedConsumer, TaskRequest, Worker
from celery_dlock._celery.worker import children, steps
from celery_dlock._celery.workflow import entry, step
from celery_dlock._celery.workflow.header import ENTRY, HEADER, STEP, StepHeader
from celery_dlock._celery.workflow.leases import WorkflowLeases
from celery_dlock._core.events import logger
from celery_dlock._core.ids import token
from celery_dlock._leases.lease import RENEWALS_PER_TTL
from celery_dlock._process.runtime import runtime
from celery_dlock.errors import BackendUnavailable, ConfigurationError


class Receiver(bootsteps.StartStopStep):
    """Gives a step's message its task's name again, and has the pool run it as a step."""

    name = "celery_dlock.workflows"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, consumer: ConnectedConsumer) -> None:
        self._consumer = consumer
        self._strategies: dict[str, internals.Strategy] = {}
        internals.add_strategy(consumer, STEP, self._receive)

    def _receive(self, message: Message, *rest: object) -> None:
        if not (header := StepHeader.read(message.headers)):
            raise InvalidTaskError(f"header {HEADER!r} is damaged, or is from a later release")
        if not self._strategies:
            step.follow_publishing()
            signals.task_revoked.connect(_on_revoked)
        consumer, name = self._consumer, header.task_name
        message.headers["task"] = name
        try:
            if task := consumer.app.tasks.get(name):
                if name not in self._strategies:
                    self._strategies[name] = internals.strategy_with(task, consumer, self._submit)
                self._strategies[name](message, *rest)
            else:
                internals.refuse_unknown(consumer, message, name)
                with suppress(Exception):  # An unknown task's signature has not been checked.
                    message.decode()
                    _in_the_background(partial(_give_up, consumer.app, header))
        finally:
            message.headers["task"] = STEP  # Some transports requeue this very object.

    def _submit(self, _: object, args: tuple[Any, ...], **options: Any) -> object:
        request, content = args[2], args[3:]
        header = StepHeader.read(request)
        assert header
        if RECEIVED in request["properties"]:  # A locked task that waits comes back as a step.
            ReceivedMessage.of(request["properties"]).headers["task"] = STEP
        watch = _Watch(options["error_callback"].__self__, header)
        for name, ours in watch.callbacks.items():
            options[name] = partial(_both, ours, options[name])
        run = (watch.run, header, request, content)
        return self._consumer.pool.apply_async(step.run_in_pool, args=run, **options)


class _Watch:
    """A step's leases, for the child monitor: see `Watched`. And its message, if the run fails."""

    def __init__(self, request: Request, header: StepHeader) -> None:
        self.run, self.request, self._header = token(), request, header
        self._app = request.task.app
        self._interval = min(workflow.ttl for workflow in header.workflows) / RENEWALS_PER_TTL
        self._renewed, self.is_over = time.monotonic(), False
        #: Why Celery has given the run up. The body may still be running.
        self._failure: BaseException | None = None

    @property
    def callbacks(self) -> dict[str, Callable[..., None]]:
        return {
            "accept_callback": self._on_accepted,
            "callback": self._on_return,
            "error_callback": self._on_error,
            "timeout_callback": self._on_timeout,
        }

    def renew_if_due(self) -> bool:
        if (now := time.monotonic()) - self._renewed >= self._interval:
            for leases in self._leases():
                leases.renew(self.run)
            self._renewed = now
        return True

    def release(self) -> None:
        """Not here, since waking the next waiter may have to wait for the broker."""
        for leases in self._leases():
            end = partial(leases.store.locker.persist, partial(leases.end_run, self.run))
            _in_the_background(partial(end, leases.workflow.ttl))

    def _leases(self) -> list[WorkflowLeases]:
        store = runtime_of(self._app).store()
        is_work = self._header.task_name != internals.CHORD_POLLER
        return [step.leases_of(store, each, is_work=is_work) for each in self._header.workflows]

    def _on_accepted(self, pid: Any, *_: object) -> None:
        self.request.worker_pid = pid  # Celery notes it only after this.
        children.monitor_of(self._app).add(self)

    def _on_return(self, outcome: tuple[int, ExceptionInfo, float]) -> None:
        if outcome[0] and not isinstance(_error_of(outcome[1]), Exception):
            self._on_error(outcome[1])
        else:
            self.is_over = True

    def _on_error(self, info: ExceptionInfo) -> None:
        self._failure = self._failure or _error_of(info)
        self._settle_soon()

    def _on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._failure = TimeLimitExceeded(timeout)
            self._settle_soon()

    def _settle_soon(self) -> None:
        _in_the_background(self._settle, self, children.INTERVAL)

    def _settle(self) -> None:
        """Once the failed run has no lease left."""
        if self.is_over:
            return
        with suppress(BackendUnavailable):
            if not any(leases.is_running(self.run) for leases in self._leases()):
                self.is_over = True
                if not self._comes_again():
                    _give_up(self._app, self._header)
                return
        self._settle_soon()

    def _comes_again(self) -> bool:
        task, request = self.request.task, self.request.request_dict
        if isinstance(self._failure, Terminated):  # If it was revoked, `_on_revoked` knows.
            return bool(task.acks_late)
        if isinstance(self._failure, TimeLimitExceeded):
            acknowledges = getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout)
            return bool(task.acks_late and not acknowledges)
        if getattr(task, "retry_on_worker_lost", False):
            return task.max_retries is None or (request.get("retries") or 0) < task.max_retries
        return bool(task.acks_late and task.reject_on_worker_lost)


def _error_of(info: ExceptionInfo) -> BaseException:
    return cast(BaseException, getattr(info.exception, "exc", None) or info.exception)


def _both(
    ours: Callable[..., None], celerys: Callable[..., object], *args: object, **kwargs: object
) -> object:
    ours(*args, **kwargs)
    return celerys(*args, **kwargs)


def _in_the_background(work: Callable[[], None], name: object = None, delay: float = 0.0) -> None:
    """The event loop must not wait for the store."""

    def run() -> None:
        try:
            work()
        except Exception:  # The other timers must still run.
            logger.exception("Looking after a step of a workflow failed")

    runtime.timers.set(name or token(), delay, run)


def _give_up(app: Celery, header: StepHeader) -> None:
    for workflow in header.workflows:
        step.give_up_message(runtime_of(app).store(), workflow, header.token)


def _on_revoked(sender: Task, request: TaskRequest, **_: object) -> None:
    if header := StepHeader.read(vars(request)):
        _in_the_background(partial(_give_up, sender.app, header))


@signals.worker_init.connect
def _prepare(sender: Worker, **_: object) -> None:
    """Any worker may be sent a workflow, even if all of its tasks are plain ones."""
    app = sender.app
    entry.register(app)
    app.steps["consumer"].add(Receiver)
    with suppress(ConfigurationError):  # Then the entry fails with this error, if one ever comes.
        if runtime_of(app).store().capabilities.across_processes or not _forks(sender):
            check_app(app)
            app.steps["worker"].add(steps.Step)


@signals.worker_process_init.connect
def _prepare_child(sender: str | None, **_: object) -> None:
    """A child that is spawned, and not forked, has only the tasks that its imports define."""
    if ENTRY not in current_app.tasks:
        internals.prepare_for_pool(entry.register(current_app), sender)


def _forks(worker: Worker) -> bool:
    return issubclass(get_implementation(worker.pool_cls), Prefork)
