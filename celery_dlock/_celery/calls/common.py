"""What a delivered message and a local call have in common."""

from contextvars import ContextVar
from functools import partial

from celery_dlock._admission.arrival import Request
from celery_dlock._celery.internals.autoretry import as_in_the_body
from celery_dlock._celery.locking import Locking
from celery_dlock._celery.types import TaskRequest
from celery_dlock._conditions.base import Body, SharedResult
from celery_dlock._core.call import Call, attempt_of
from celery_dlock._core.events import Event, Outcome, logger
from celery_dlock._core.header import HEADER, Header
from celery_dlock._core.holders import Busy, Caller
from celery_dlock._core.needs import Need
from celery_dlock._core.options import UNSET, Options
from celery_dlock._core.policies import POLICIES
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._leases.lease import HeldLease, Lease
from celery_dlock._leases.scope import ReentryScope
from celery_dlock._process.runtime import runtime
from celery_dlock.errors import (
    ConfigurationError,
    DuplicateTask,
    LockNotHeld,
    LockTimeout,
    TaskSkipped,
)

_lease: ContextVar[Lease | None] = ContextVar("celery_dlock.lease", default=None)
ERRORS = {
    "skipped": TaskSkipped,
    "cancelled": TaskSkipped,
    "raised": DuplicateTask,
    "timed_out": LockTimeout,
}


class _NoLease(LockNotHeld, AttributeError):
    """So that `inspect` and `mock.create_autospec` can walk a task's attributes."""


def current_lease() -> Lease:
    """The lease of the task whose body is running. Raises `LockNotHeld` anywhere else."""
    if lease := _lease.get():
        return lease
    raise _NoLease("there is no lease here: this is not the body of a locked task")


class Execution:
    """Carries one call out, in this thread."""

    #: Under ``lock_collect``: the rank of the last call that its run stands for.
    collected_until = 0

    def __init__(
        self, locking: Locking, request: TaskRequest, header: Header, args: Args, kwargs: Kwargs
    ) -> None:
        self.locking, self.task, self.request = locking, locking.task, request
        if header.fault:
            message = "%s[%s]: ignoring what is wrong in its header %r: %s"
            logger.warning(message, self.task.name, request.id, HEADER, header.fault)
        options = _under(locking.options_for(kwargs), header.on_conflict)
        attempt = attempt_of(request)
        self.headers = locking.headers_of(request)
        caller, keys = Caller(self.task.name, request.id), options.keys(args, kwargs, self.headers)
        self.call = Call(caller, options, keys, header, attempt, request.parent_id)
        if options.policy.coalesces:
            self.call = self.call._replace(peers=options.peers(self.task.name, self.headers))
        self.store = locking.store

    def find_needs(self, args: Args, kwargs: Kwargs) -> None:
        """Only where the call is to run, since ``lock_needs`` may be a function."""
        options, keys = self.call.options, self.call.keys
        try:
            options.check_policy(len(keys) > 1)
        except ConfigurationError as error:
            raise ConfigurationError(f"task {self.task.name}: {error}") from None
        if options.needs:
            with as_in_the_body(self.task, self.request):
                needs = options.needs.of_call(args, kwargs, keys, self.headers)
            self.call = self.call._replace(needs=needs)
        self.store.check_needs(self.task.name, len(keys) + len(self.call.needs))
        if options.collect:
            options.collect.items(args, kwargs)
            self.call = self.call._replace(items=options.collect.count(args, kwargs))
        if options.fair_by:
            with as_in_the_body(self.task, self.request):
                tenant = options.fair_by.of_call(args, kwargs, self.headers)
            self.call = self.call._replace(tenant=tenant)

    def arrive(self) -> None:
        for condition in self.locking.conditions:
            self.call = condition.when_arrived(self.call, self.store)

    def find_result(self, busy: Busy) -> SharedResult | None:
        found = (
            each.shared_result(self.call, self.store, busy) for each in self.locking.conditions
        )
        return next(filter(None, found), None)

    def share(self, result: SharedResult, busy: Busy, waited: float) -> object:
        reason = (
            f"it has the result of call {result.task_id or '(direct)'} on key {self.call.key!r}"
        )
        self.report("joined", busy._replace(need=self.call.own[0]), waited, reason)
        return result.body()

    def after_running(self) -> None:
        for condition in self.locking.conditions:
            condition.after_running(self.call, self.store)

    def acquire(
        self, request: Request, reenter: ReentryScope | None, waited: float
    ) -> list[HeldLease] | Busy:
        call = self.call
        for condition in self.locking.conditions:
            if busy := condition.may_try(call, self.store):
                return busy
        return self.store.locker.acquire(
            request,
            call.caller,
            reenter=reenter,
            max_hold=call.options.max_hold,
            admit=self._admit,
            waited=waited,
        )

    def _admit(self) -> Busy | None:
        """Once the call has its leases, ask its conditions."""
        call, store, conditions = self.call, self.store, self.locking.conditions
        for condition in conditions:
            if busy := condition.may_start(call, store):
                return busy
        for condition in conditions:
            condition.before_starting(call, store)
        return None

    def run_body(self, lease: Lease, body: Body) -> object:
        for condition in reversed(self.locking.conditions):
            body = partial(condition.around_body, self.call, self.store, lease, body)
        outer = _lease.set(lease)
        try:
            return body()
        finally:
            _lease.reset(outer)

    def end_as_skipped(self, skipped: Exception) -> object:
        if self.call.options.skip_result is not UNSET:
            return self.call.options.skip_result
        if self.request.called_directly:
            raise skipped from None
        raise self.locking.results.store_skipped(self.request, skipped) from None

    def report(self, outcome: Outcome, busy: Busy, waited: float, reason: str = "") -> None:
        reason, caller = reason or str(busy), self.call.caller
        if waited >= 0.1 and outcome != "timed_out":
            reason += f" (it has waited {waited:.1f} s)"
        event = Event("conflict", busy.key, *caller, waited, outcome, busy.holder, reason)
        self.store.events.emit(event)

    def report_outage(self, error: Exception) -> Busy:
        busy = Busy(Need(self.call.key), outage=str(error), final=True)
        self.store.events.emit(
            Event("backend_error", busy.key, *self.call.caller, reason=str(busy))
        )
        return busy

    def refusal(self, outcome: Outcome, busy: Busy, waited: float, reason: str = "") -> Exception:
        """Report the conflict, and return the exception that ends the call."""
        reason = reason or str(busy)
        if outcome == "timed_out":
            reason = f"after {waited:.1f} s, {reason}"
        self.report(outcome, busy, waited, reason)
        return ERRORS[outcome](reason, busy.key, busy.holder)


def execution_of(request: object) -> Execution | None:
    """From when the task is called until Celery has sent ``task_postrun``."""
    execution = runtime.calls.get(id(request))
    return execution if isinstance(execution, Execution) else None


def _under(options: Options, policy: str) -> Options:
    if not policy:
        return options
    if not any(policy.strip().lower() == known.name for known in POLICIES):
        raise ConfigurationError(
            f"the message asks for on_conflict={policy!r:.80}, which this worker does not know. "
            "Its sender probably has a newer celery-dlock: upgrade the workers first"
        )
    return options.under(policy)
