"""One call of a task at its lock: what a delivery and a local call have in common."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from celery_dlock._celery.app import site_of
from celery_dlock._celery.config.options import POLICIES, Options
from celery_dlock._core.events import Event, Outcome, emit, logger
from celery_dlock._core.header import HEADER, Header
from celery_dlock._core.holders import Busy, Caller, info_of
from celery_dlock._leases import markers as marks
from celery_dlock._leases.lease import Lease
from celery_dlock.backends import Claim, Name, Tenure
from celery_dlock.errors import (
    ConfigurationError,
    DuplicateTask,
    LockNotHeld,
    LockTimeout,
    TaskSkipped,
)

Body = Callable[[], Any]
_lease: ContextVar[Lease | None] = ContextVar("celery_dlock.lease", default=None)
_ERRORS = {"skipped": TaskSkipped, "raised": DuplicateTask, "timed_out": LockTimeout}


class _NoLease(LockNotHeld, AttributeError):
    """So that `inspect` and `mock.create_autospec` can walk a task's attributes."""


def current_lease() -> Lease:
    """The lease of the task whose body is running. Raises `LockNotHeld` anywhere else."""
    if lease := _lease.get():
        return lease
    raise _NoLease("there is no lease here: this is not the body of a locked task")


def within(lease: Lease, body: Body) -> Any:
    outer = _lease.set(lease)
    try:
        return body()
    finally:
        _lease.reset(outer)


def _under(options: Options, policy: str) -> Options:
    if not policy:
        return options
    if policy.strip().lower() not in POLICIES:
        raise ConfigurationError(
            f"the message asks for on_conflict={policy!r:.80}, which this worker does not know. "
            "Its sender probably has a newer celery-dlock: upgrade the workers first"
        )
    return options.under(policy)


def _count(header: object) -> int:
    """One of Celery's counters, which another client may have sent as text."""
    return int(str(header)) if str(header).isdecimal() and len(str(header)) < 10 else 0


class Call:
    def __init__(
        self,
        task: Any,
        request: Any,
        header: Header,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.task, self.request, self.header = task, request, header
        options: Options = task._dlock_options
        if header.fault:
            message = "%s[%s]: ignoring what is wrong in its header %r: %s"
            logger.warning(message, task.name, request.id, HEADER, header.fault)
        self.options = _under(options, header.on_conflict)
        self.keys = self.options.keys(args, kwargs)
        self.site = site_of(task._get_app())
        self.locker = self.site.locker
        self.caller = Caller(task.name, request.id)
        self.attempt = [_count(request.get(n)) for n in ("replaced_task_nesting", "retries")]
        #: It is a retry or a replacement, which carries on a call that has already begun.
        self.continues = any(self.attempt)
        #: The same for all deliveries of one attempt.
        self.tag = marks.digest(f"{task.name} {request.id} {self.attempt}") if request.id else ""

    def claim(self, owner: str, replacing: str = "", fair: bool = False) -> Claim:
        last = {"last": self.keys[-1]} if len(self.keys) > 1 else {}
        info = self.caller.info(sending=self.header.sending, attempt=self.attempt, **last)
        options = self.options
        return Claim(
            owner, options.ttl, info, options.limit, options.min_hold, self.tag, replacing, fair
        )

    def own_hold(self, busy: Busy) -> Tenure | None:
        """The minimum hold that an earlier attempt of this call has left."""
        resting = (tenure for tenure in busy.holders if not tenure.running)
        return next((t for t in resting if self.continues and self.has_my_id(t)), None)

    def is_settled(self, busy: Busy) -> bool:
        """Whether those who have the key run or have run. No call is skipped for any other."""
        return bool(busy.holders) and all(self._runs(busy.key, t) for t in busy.holders)

    def _runs(self, key: str, tenure: Tenure) -> bool:
        info, inspect = info_of(tenure), self.locker.backend.inspect
        if "rank" in info:  # The key is kept for a woken call, which may have been revoked.
            return False
        if tenure.renewed or not tenure.running:
            return True
        if "last" in info:  # It gives this key up again unless it gets all the others.
            return any(other.owner == tenure.owner for other in inspect(Name(info["last"])))
        # A copy of a message that is done has the key while it finds that out.
        marker = Name(key, marks.facet(tenure.tag, info.get("sending", "")))
        return not (tenure.tag and inspect(marker))

    def has_my_id(self, tenure: Tenure) -> bool:
        return bool(self.request.id) and info_of(tenure).get("id") == self.request.id

    def tell(self, outcome: Outcome, busy: Busy, waited: float, reason: str = "") -> None:
        reason = reason or str(busy)
        emit(Event("conflict", busy.key, *self.caller, waited, outcome, busy.holder, reason))

    def refusal(self, outcome: Outcome, busy: Busy, waited: float, reason: str = "") -> Exception:
        """Report the conflict, and return the exception that ends the call."""
        reason = reason or str(busy)
        if outcome == "timed_out":
            reason = f"after {waited:.1f} s, {reason}"
        self.tell(outcome, busy, waited, reason)
        return _ERRORS[outcome](reason, busy.key, busy.holder)
