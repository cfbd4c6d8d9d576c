"""The task that acquires a workflow's key as any locked task does, and hands it to the workflow."""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, TypedDict, cast

from celery import Celery
from celery.backends.base import DisabledBackend
from celery.canvas import Signature, group
from celery.exceptions import Ignore

from celery_dlock._base.values import count
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.calls.common import Execution, execution_of
from celery_dlock._celery.config.checks import check_app
from celery_dlock._celery.internals import tracer
from celery_dlock._celery.internals import workflows as internals
from celery_dlock._celery.internals.canvas import Node
from celery_dlock._celery.locking import Locking
from celery_dlock._celery.results import Expected
from celery_dlock._celery.task import SingletonTask
from celery_dlock._celery.workflow import canvas
from celery_dlock._celery.workflow.header import ENTRY, Workflow
from celery_dlock._celery.workflow.step import Step, current_step, leases_of
from celery_dlock._core.ids import token
from celery_dlock._core.options import Options
from celery_dlock._keys.limits import LARGEST_LIMIT
from celery_dlock._keys.maker import Kwargs
from celery_dlock._leases.lease import TAKEN_AWAY, parts_of
from celery_dlock.errors import ConfigurationError, DuplicateTask, TaskSkipped


class Terms(TypedDict):
    """The entry's own argument. All of its others are for the workflow's first tasks."""

    key: str
    limit: int
    max_idle: float
    workflow: Node


class _EntryLocking(Locking):
    def options_for(self, kwargs: Kwargs) -> Options:
        terms = cast(Terms, kwargs["dlock_exclusive"])
        if (limit := read_limit(terms.get("limit", 1))) > 1:
            self.store.check_waitlist(f"exclusive: limit={limit}")
        return replace(self.options, limit=limit)


def read_limit(limit: object) -> int:
    return count("limit", limit, least=1, most=LARGEST_LIMIT)


class Entry(SingletonTask):
    _dlock_class = _EntryLocking
    on_conflict = "skip"
    track_started = False
    throws = (DuplicateTask, TaskSkipped)

    @staticmethod
    def lock_key(*args: object, dlock_exclusive: Terms, **kwargs: object) -> str:
        return dlock_exclusive["key"]

    @classmethod
    def bind(cls, app: Celery) -> Any:
        """Every worker has this task, so it must not make an app need a store, or choose one."""
        return super(SingletonTask, cls).bind(app)

    def on_replace(self, sig: Signature) -> Any:
        for each in canvas.walk(sig):
            each.options.pop(internals.REPLACED, None)  # A replacement would never be skipped.
        return super().on_replace(sig)


def register(app: Celery) -> Entry:
    define = app.task(name=ENTRY, base=Entry, bind=True, shared=False, lazy=False)
    return define(_start)


def _start(self: Entry, /, *args: object, dlock_exclusive: Terms, **kwargs: object) -> object:
    request, app = self.request, self.app
    workflow = canvas.copy_of(dlock_exclusive["workflow"], app, args, kwargs)
    if request.called_directly or RECEIVED not in (request.properties or ()):
        return canvas.run_here(workflow, app, self.lease.check)
    _check_worker(app)
    with ExitStack() as stack:
        if not (step := current_step()):
            step = Step(self, str(request.id), token(), request.hostname)
            stack.enter_context(step.running())
        if not step.has_key(dlock_exclusive["key"]):  # Else an enclosing workflow has it.
            _hand_over(self, step, dlock_exclusive["max_idle"])
        return _send(self, workflow, step)


def _check_worker(app: Celery) -> None:
    """A worker with no locked task of its own starts even if it can't lock."""
    if not (runtime_of(app).pinned or check_app(app).capabilities.across_processes):
        raise ConfigurationError(
            "exclusive: locks in memory:// exclude nothing between the processes of a prefork "
            "pool. Set dlock_backend_url to a shared store"
        )


def _hand_over(task: Entry, step: Step, max_idle: float) -> None:
    (held,), store = parts_of(task.lease), runtime_of(task.app).store()
    store.check_ttl("max_idle", max_idle)
    ttl, task_id = min(held.ttl, max_idle), str(task.request.id)
    workflow = Workflow(held.name.key, held.owner, task_id, held.fence, max_idle, ttl, time.time())
    workflow = workflow._replace(limit=held.need.limit, is_joint=store.capabilities.waitlist)
    claim = cast(Execution, execution_of(task.request)).call.claim("")._replace(owner=held.owner)
    if not leases_of(store, workflow).take_over(claim):
        held.lose(TAKEN_AWAY)
    task.lease.check()
    step.enter(workflow)
    held.is_reported = False  # The last step reports the release.


def _send(task: Entry, workflow: Signature, step: Step) -> object:
    request = task.request
    for each in canvas.tasks_of(workflow):
        each.options["reply_to"] = request.reply_to  # Where rpc:// sends results.
    if request.stamps:
        workflow.stamp(**request.stamps)
    is_awaited = request.chain or request.callbacks or request.errbacks
    ends_in_group = isinstance(canvas.last_of(workflow), group)
    if ends_in_group and isinstance(task.backend, DisabledBackend) and not is_awaited:
        step.send(workflow)  # No one can ask for the result, and gathering it needs a backend.
    else:
        workflow = canvas.with_one_end(workflow, task.app)
        canvas.last_of(workflow).options.pop("task_id", None)  # It inherits the entry's.
        with suppress(Ignore):
            return task.replace(workflow)
    tracer.omit_traceback_of(Expected)  # The app may have no locked task of its own.
    raise Expected("Replaced by its workflow")
