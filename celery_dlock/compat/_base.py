"""What celery-once and celery-singleton have in common, in our terms.

Both turn a duplicate away when it is sent, and run every message that reaches a worker. So the
reservation and their own lock do the turning away, and a message that finds its key held waits.

A call has two keys: theirs, which `SendLock` acquires, and that of its lease and reservation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from celery import states
from celery.exceptions import Retry

from celery_dlock._base.values import seconds
from celery_dlock._celery.calls.common import execution_of
from celery_dlock._celery.config.options import read_options
from celery_dlock._celery.locking import Locking
from celery_dlock._celery.task import SingletonTask
from celery_dlock._conditions import reservation
from celery_dlock._conditions.base import Body, Condition, Outgoing, Send
from celery_dlock._conditions.dedupe import Dedupe
from celery_dlock._conditions.reservation import Reservation, Terms
from celery_dlock._core.events import Outcome, logger
from celery_dlock._core.ids import digest
from celery_dlock._core.options import Options
from celery_dlock._holder import Holder
from celery_dlock._keys.limits import LONGEST_KEY, check_key
from celery_dlock._keys.maker import NO_HEADERS, Args, Headers, Inputs, Kwargs
from celery_dlock._leases.lease import parts_of
from celery_dlock.backends import Name
from celery_dlock.compat._canvas import Refusal, must_be_sent
from celery_dlock.compat._send_lock import SendLock
from celery_dlock.errors import BackendUnavailable, DlockError, DuplicateTask

_SHORTEST_TTL = 1.0
#: While true, ``get_key`` and ``generate_lock`` give the lease's key. So an override of one, with
#: its call of ``super()``, shapes both keys.
for_lease: ContextVar[bool] = ContextVar("celery_dlock.for_lease", default=False)


class _KeyFrom:
    """Asks a method of the task, which a subclass may have overridden."""

    def __init__(self, method: Callable[[Args, Kwargs], str]) -> None:
        self._method, self.several = method, False

    def __call__(self, args: Args, kwargs: Kwargs, headers: Headers = NO_HEADERS) -> list[str]:
        outer = for_lease.set(True)
        try:
            key = self._method(args, kwargs)
        finally:
            for_lease.reset(outer)
        if isinstance(key, str) and len(key) > LONGEST_KEY:
            key = key[: LONGEST_KEY // 2] + digest(key)
        return [check_key(key)]


def read_expiry(option: str, value: object) -> float | None:
    if not value:
        return None
    expiry = seconds(option, value, least=0.1)
    return int(expiry) if expiry.is_integer() else expiry  # Redis takes no "60.0".


def their_holder(task_id: str | None = None, expires_in: float = 0.0) -> Holder:
    """The little that their backends tell of a holder."""
    return Holder(None, task_id, None, None, 0.0, expires_in, "running")


class Unsent(NamedTuple):
    """A duplicate that was turned away."""

    key: str
    pending: Holder


class ForeignLocking(Locking, ABC):
    task: "Foreign"

    @abstractmethod
    def key(self, args: Args, kwargs: Kwargs) -> str: ...

    @abstractmethod
    def expiry(self, options: Mapping[str, object]) -> float | None:
        """Their time limit on a lock, for a call that is sent with these options."""

    @abstractmethod
    def acquire(self, key: str, task_id: str, expiry: float | None) -> Holder | None:
        """Acquire their lock, or say who has it."""

    @abstractmethod
    def clear(self, key: str) -> None: ...

    @abstractmethod
    def refusal(self, options: Mapping[str, object]) -> Refusal: ...

    def clear_after_run(self, key: str, args: Args, kwargs: Kwargs) -> None:
        self.clear(key)

    def locks_through_run(self) -> bool:
        return True

    @cached_property
    def own_options(self) -> Options:
        """With the keys that a `SingletonTask` would have."""
        return read_options(self.task, self.translate(self.task))

    @cached_property
    def options(self) -> Options:
        options = replace(self.own_options, keys=_KeyFrom(self.key), inputs=Inputs())
        if self.task.lock_ttl is None and (expiry := self.expiry({})):
            # A dead holder must not block for longer than it used to.
            return replace(options, ttl=min(options.ttl, max(expiry, _SHORTEST_TTL)))
        return options

    @cached_property
    def conditions(self) -> list[Condition]:
        return [_TheirDedupe(self) if isinstance(c, Dedupe) else c for c in super().conditions]

    def check_dedupe(self) -> None:
        """Both libraries accept every result backend."""

    def send_lock(self, key: str, task_id: str, expiry: float | None = None) -> SendLock:
        acquire, clear = partial(self.acquire, key, task_id, expiry), partial(self.clear, key)
        return SendLock(self.store.backend, key, self, task_id, acquire, clear, expiry)

    def has_store(self) -> bool:
        """Neither library needs one for a direct call, and users' unit tests rely on that."""
        try:
            self.store.backend.inspect(Name(self.task.name))
        except Exception as error:  # Finding the store may run a backend class of the user's.
            message = "%s is called directly and runs unlocked, since %s"
            logger.warning(message, self.task.name, error)
            return False
        return True

    def run_and_clear(self, body: Body, args: Args, kwargs: Kwargs) -> object:
        """Under the lease, so their lock is gone before the result is stored."""
        request, lease = self.task.request, self.task.lease
        assert request.id
        lock = self._lock_of_run(request.id, args, kwargs)
        if request.is_eager:  # No worker has done so.
            reservation.end(lock.store, lease.key, request.id)
        if not self.locks_through_run():
            lock.release()
            return body()
        goes_on = False
        try:
            return body()
        except Retry:
            goes_on = request.is_eager or self._is_reserved(lease.key)
            raise
        finally:
            if not goes_on:
                # A lease that was only entered outlasts this call.
                lock.release(next((x for x in parts_of(lease) if x.depth == 1), None))

    def clear_unstarted(self, task_id: str, args: Args, kwargs: Kwargs) -> None:
        """For a call that failed before its task was called, as in ``before_start``."""
        with suppress(DlockError):
            reservation.end(self.store.backend, self.options.keys(args, kwargs)[0], task_id)
            self._lock_of_run(task_id, args, kwargs).release()

    def _lock_of_run(self, task_id: str, args: Args, kwargs: Kwargs) -> SendLock:
        lock = self.send_lock(self.key(args, kwargs), task_id)
        lock.clear = partial(self.clear_after_run, lock.key, args, kwargs)
        return lock

    def _is_reserved(self, key: str) -> bool:
        """Whether this call's retry has the same key."""
        with suppress(BackendUnavailable):
            tenures = self.store.backend.inspect(Name(key, reservation.FACET))
            return any(tenure.owner == self.task.request.id for tenure in tenures)
        return True


class _TheirDedupe(Dedupe):
    def __init__(self, locking: ForeignLocking) -> None:
        super().__init__(locking.results)
        self._locking = locking

    def terms(self, call: Outgoing) -> Terms | None:
        through_run, options = self._locking.locks_through_run(), call.celery_options
        if options.get("retries") and not through_run:
            return None
        due, expires = call.timing
        insists = must_be_sent(options, self._locking.refusal(options))
        return Terms(
            min(self._locking.expiry(options) or due + call.options.reservation_ttl, expires),
            through_run=through_run and not insists,
            insists=insists,
            chosen_id=call.has_id,
            through_hold=True,
        )

    def send(self, reservation: Reservation, call: Outgoing, send: Send) -> object:
        locking = self._locking
        key, expiry = locking.key(call.args, call.kwargs), locking.expiry(call.celery_options)
        return locking.send_lock(key, reservation.task_id, expiry).send(reservation, send)

    def on_duplicate(self, error: DuplicateTask, pending: Holder, outcome: Outcome) -> object:
        return Unsent(str(error.key), pending)


class Foreign(SingletonTask):
    abstract = True
    on_conflict = "retry"
    dedupe_on_send = True
    _dlock: ForeignLocking

    def apply_async(self, *args: Any, **options: Any) -> Any:
        """What ``super(QueueOnce, self)`` and ``super(Singleton, self)`` reach: it always sends."""
        # With a policy of its own, a call is not checked for duplicates.
        options["on_conflict"] = options.get("on_conflict") or self._dlock.options.policy.name
        return super().apply_async(*args, **options)

    def after_return(
        self, status: str, retval: Any, task_id: str, args: Any, kwargs: Any, einfo: Any
    ) -> None:
        request = self.request
        if status == states.FAILURE and request.id == task_id and not execution_of(request):
            self._dlock.clear_unstarted(task_id, args or (), kwargs or {})
        super().after_return(status, retval, task_id, args, kwargs, einfo)

    def _dlock_send(self, *args: Any, **options: Any) -> Any:
        """Send the call under their lock, or else return `Unsent`."""
        return super().apply_async(*args, **options)

    def _dlock_run(self, body: Body, args: Args, kwargs: Kwargs) -> object:
        request = self.request
        direct = request.called_directly or execution_of(request)
        if (direct or request.is_eager) and not self._dlock.has_store():
            return body()
        if not direct:
            body = partial(self._dlock.run_and_clear, body, args, kwargs)
        return super()._dlock_run(body, args, kwargs)
