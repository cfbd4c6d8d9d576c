"""Runs one step of an exclusive workflow, and makes steps of the messages that continue it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any, TypeVar, cast

from celery import Task, current_app, signals
from celery.canvas import Signature
from celery.exceptions import Reject

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.internals import workflows as internals
from celery_dlock._celery.internals.subscriptions import allow_nested_unsubscribing
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._celery.results import NotStarted, Skipped, unix_time
from celery_dlock._celery.types import TaskRequest
from celery_dlock._celery.workflow.header import HEADER, STEP, StepHeader, Workflow
from celery_dlock._celery.workflow.joint import JointLeases
from celery_dlock._celery.workflow.leases import LONGEST_REPEAT, WorkflowLeases, message_name
from celery_dlock._celery.workflow.separate import SeparateLeases
from celery_dlock._core.events import Event
from celery_dlock._core.holders import Caller
from celery_dlock._core.needs import Need
from celery_dlock._leases.lease import HeldLease, Holding
from celery_dlock._leases.scope import current_scope
from celery_dlock._process.store import Store
from celery_dlock.errors import BackendUnavailable, DlockError, LockLost

T = TypeVar("T")
_OUTAGE_PAUSE = 0.25
#: How long the last step waits for the steps before it to release their leases.
_LAST_STEP_PATIENCE, _LAST_STEP_PAUSE = 1.0, 0.005

_current: ContextVar["Step | None"] = ContextVar("celery_dlock.step", default=None)


class _StepLease(HeldLease):
    is_reported = False
    is_of_workflow = True

    def __init__(self, leases: WorkflowLeases, run: str, caller: Caller, started: float) -> None:
        self._leases, self._run, workflow = leases, run, leases.workflow
        need = Need(workflow.key, limit=workflow.limit)
        holding = Holding(leases.owner_of(run), caller, workflow.ttl, math.inf)
        super().__init__(leases.store.env, need, workflow.fence, holding, started)

    def on_answer(self, asked: float, renewed: bool | None) -> None:
        try:
            super().on_answer(asked, renewed and self._leases.confirm(self._run))
        except BackendUnavailable as error:
            self.on_no_answer(asked, error)


class Step:
    """One run of a task, as a member of any number of workflows."""

    def __init__(self, task: Task, task_id: str, run: str, worker: str | None) -> None:
        self._task, self._task_id, self._run, self._worker = task, task_id, run, worker
        self._caller, self._store = Caller(task.name, task_id), runtime_of(task.app).store()
        self._polls = task.name == internals.CHORD_POLLER
        #: The workflows that its messages belong to, and its lease in each unless that is lost.
        self._members: dict[WorkflowLeases, HeldLease | None] = {}
        #: Messages to unlist as it ends: its own, and any that it could not send.
        self._to_unlist: dict[str, list[WorkflowLeases]] = {}
        #: Messages that are listed and not yet sent, and how many have been sent.
        self._spare: list[str] = []
        self._sent = 0
        self._refusal: Exception | None = None
        self._body_has_ended = False
        self._own_message = ""

    @contextmanager
    def running(self) -> Iterator[None]:
        follow_publishing()
        allow_nested_unsubscribing(self._task)
        outer = _current.set(self)
        try:
            yield
        finally:
            _current.reset(outer)
            for leases in list(self._members):
                self._leave(leases)

    def has_key(self, key: str) -> bool:
        return any(leases.workflow.key == key for leases in self._members)

    def enter(self, workflow: Workflow, message: str = "") -> None:
        """Also unlists ``message``. Raises `LockLost` if the workflow no longer has its key."""
        store = self._store
        leases = leases_of(store, workflow, is_work=not self._polls)

        def attempt() -> HeldLease | None:
            held = _StepLease(leases, self._run, self._caller, store.clock.now())
            entered = leases.enter(self._run, self._caller, self._worker, message)
            return held if entered else None

        self._members[leases] = held = self._persevere(attempt, workflow, workflow.max_idle)
        if held:
            store.renewer.add(held)
            current_scope().add(held)
        elif not self._polls:  # The poller must go on, so that the chord's body gets to fail.
            raise self._loss_of(workflow)

    def begin(self, header: StepHeader, *, may_come_again: bool) -> None:
        """An error is kept for `around_body`, where Celery makes it the task's result."""
        self._own_message = header.token
        # Once its message is unlisted, the death of this worker frees the key in one TTL.
        stays_listed = may_come_again or self._polls
        try:
            for workflow in header.workflows:
                self.enter(workflow, "" if stays_listed else header.token)
        except Exception as error:
            self._refusal = error
        if self._refusal:  # Its error callbacks are to run, and so are no steps.
            for leases in list(self._members):
                self._leave(leases)
            for workflow in header.workflows:
                give_up_message(self._store, workflow, header.token)
        elif stays_listed:
            self._to_unlist[header.token] = list(self._members)

    def around_body(
        self, body: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        try:
            if self._refusal:
                self._free_its_place()
                raise self._refusal
            result = body(*args, **kwargs)
        except BaseException as error:
            if _leaves_the_message_open(error):
                self._to_unlist.pop(self._own_message, None)
            raise
        finally:
            self._body_has_ended = True
        for leases in [each for each in self._members if each.workflow.task_id == self._task_id]:
            self._end_workflow(leases)
        return result

    def send(self, canvas: Signature) -> None:
        """Send the rest of the workflow, as the last act of the body."""
        self._body_has_ended = True
        canvas.delay()

    def on_publish(self, headers: dict[str, Any]) -> None:
        """Celery continues a canvas after the body. What a body sends of itself is no step."""
        is_retry = str(headers["id"]) == self._task_id
        continues = is_retry or self._body_has_ended or self._polls
        if not (self._members and (continues or internals.is_extending_the_canvas())):
            return
        workflows = tuple(leases.workflow for leases in self._members)
        eta = headers["task"] != internals.CHORD_POLLER and headers.get("eta")
        if eta or not self._spare:
            due = unix_time(eta, self._task.app.timezone) if eta else 0
            self._list_messages(due, is_retry=is_retry)
        header = StepHeader(headers["task"], str(headers["id"]), self._spare.pop(), workflows)
        headers.update({"task": STEP, HEADER: header.as_stored()})
        self._sent += 1

    def on_published(self, header: StepHeader) -> None:
        self._to_unlist.pop(header.token, None)

    def _list_messages(self, due: float, *, is_retry: bool) -> None:
        """The next message. Once it has sent many, the step lists ahead, to save requests.

        A body that goes on does not, or its worker's death would keep the key for ``max_idle``.
        """
        most = min(leases.most_listed for leases in self._members)
        ahead = 0 if due or not self._is_ending() else min(self._sent // 2, most)
        names = usable = [message_name(due) for _ in range(max(ahead, 1))]
        self._to_unlist |= {name: list(self._members) for name in names}
        for leases in [leases for leases, held in self._members.items() if held]:
            if self._polls and not is_retry:  # The chord's body gets the whole of max_idle.
                leases = leases_of(self._store, leases.workflow)
            request = partial(_list_messages, leases, names)
            if not self._persevere(request, leases.workflow, leases.workflow.ttl):
                usable = names[:1]
        self._spare += usable

    def _is_ending(self) -> bool:
        return self._body_has_ended or internals.is_replacing()

    def _free_its_place(self) -> None:
        """A locked task may have a turn, or a place in an ordered line, on a key of its own."""
        if is_locked(self._task):
            with suppress(DlockError):  # A call with no key has nothing to give up.
                Delivery(locking_of(self._task), cast(TaskRequest, self._task.request)).discard()

    def _end_workflow(self, leases: WorkflowLeases) -> None:
        """Whoever gets the result, and whatever follows the workflow, is to find the key free."""
        self._leave(leases)
        clock = self._store.clock
        deadline = clock.now() + _LAST_STEP_PATIENCE
        with suppress(BackendUnavailable):
            while leases.has_others_running() and clock.now() < deadline:
                clock.sleep(_LAST_STEP_PAUSE)

    def _leave(self, leases: WorkflowLeases) -> None:
        messages = [message for message, listing in self._to_unlist.items() if leases in listing]
        leases.leave(self._run, self._members.pop(leases), messages)

    def _persevere(self, request: Callable[[], T], workflow: Workflow, patience: float) -> T | None:
        """Repeat the request while the store is away, for so many seconds at most."""
        clock, reported = self._store.clock, False
        deadline = clock.now() + patience
        while True:
            try:
                return request()
            except BackendUnavailable as error:
                if not reported:
                    event = Event("backend_error", workflow.key, *self._caller, reason=str(error))
                    self._store.events.emit(event)
                if clock.now() >= deadline:
                    return None
                reported = True
                clock.sleep(_OUTAGE_PAUSE)

    def _loss_of(self, workflow: Workflow) -> LockLost:
        reason = (
            f"the workflow no longer has key {workflow.key!r}: it has ended, no task of it ran for "
            f"max_idle ({workflow.max_idle:g} s), a worker was lost, or the lock was broken"
        )
        self._store.events.emit(Event("lost", workflow.key, *self._caller, reason=reason))
        return LockLost(reason)


@lru_cache(maxsize=64)
def leases_of(store: Store, workflow: Workflow, *, is_work: bool = True) -> WorkflowLeases:
    return (JointLeases if workflow.is_joint else SeparateLeases)(store, workflow, is_work=is_work)


def _list_messages(leases: WorkflowLeases, names: list[str]) -> bool:
    leases.list_messages(names)
    return True


def current_step() -> Step | None:
    return _current.get()


def give_up_message(store: Store, workflow: Workflow, message: str) -> None:
    request = partial(leases_of(store, workflow).give_up_message, message)
    store.locker.persist(request, LONGEST_REPEAT)


def run_in_pool(
    run: str, header: StepHeader, request: dict[str, Any], content: internals.Content
) -> object:
    task = current_app.tasks[header.task_name]
    step = Step(task, header.task_id, run, request.get("hostname"))
    with step.running():
        # A locked task may leave to wait for a key of its own.
        again = task.acks_late or is_locked(task) or getattr(task, "retry_on_worker_lost", False)
        step.begin(header, may_come_again=bool(again))
        return internals.run_traced(task, request, content, step.around_body)


@cache
def follow_publishing() -> None:
    """Only a process that has had a step pays for the signals."""
    signals.before_task_publish.connect(_before_publish)
    signals.after_task_publish.connect(_after_publish)


def _before_publish(headers: dict[str, Any], **_: object) -> None:
    if (step := _current.get()) and "id" in headers:
        step.on_publish(headers)
    elif StepHeader.read(headers):  # The main process retries a step whose child has died.
        headers["task"] = STEP


def _after_publish(headers: dict[str, Any], **_: object) -> None:
    if (step := _current.get()) and (header := StepHeader.read(headers)):
        step.on_published(header)


def _leaves_the_message_open(error: BaseException) -> bool:
    """Whether the message will run again, or only the main process can tell."""
    if isinstance(error, NotStarted):
        return not isinstance(error, Skipped)
    is_requeued = isinstance(error, Reject) and getattr(error, "requeue", False)
    return bool(is_requeued) or not isinstance(error, Exception)
