"""What celery-once and celery-singleton have in common, in our terms.

Both turn a duplicate away when it is sent, and run every message that reaches a worker. So the
reservation and their own lock do the turning away, and a message that finds its key taken waits.

A call has two keys: theirs, which `SendLock` acquires, and that of its lease and reservation.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from celery.exceptions import Retry

from celery_dlock._celery.app import site_of
from celery_dlock._celery.calls.common import Body
from celery_dlock._celery.config.options import Options, read_options
from celery_dlock._celery.task import SingletonTask
from celery_dlock._celery.worker.steps import CALL
from celery_dlock._conditions import reservation as reservations
from celery_dlock._conditions.reservation import Publish, Reservation, Terms, Timing
from celery_dlock._core.events import logger
from celery_dlock._core.header import Header
from celery_dlock._holder import Holder
from celery_dlock._keys.maker import KeyMaker
from celery_dlock._leases.locker import LONGEST_KEY, Locker, check_key
from celery_dlock._leases.markers import digest
from celery_dlock._values import seconds
from celery_dlock.backends import Name
from celery_dlock.compat._send_lock import SendLock
from celery_dlock.errors import BackendUnavailable

#: Celery sets one of these on a retry and on a step of a workflow, which must not be left hanging.
_UNDER_WAY = ("retries", "reply_to", "parent_id", "chain", "chord", "group_id")
_SHORTEST_TTL = 1.0
#: While true, ``get_key`` and ``generate_lock`` give the lease's key. So an override of one, with
#: its call of ``super()``, shapes both keys.
for_lease: ContextVar[bool] = ContextVar("celery_dlock.for_lease", default=False)


class _KeyFrom(KeyMaker):
    """Asks a method of the task, which a subclass may have overridden."""

    def __init__(self, method: Callable[[Any, Any], str]) -> None:
        self._method, self.several = method, False

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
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


def stranger(task_id: str | None = None, expires_in: float = 0.0) -> Holder:
    """The little that their backends tell of a holder."""
    return Holder(None, task_id, None, None, 0.0, expires_in, "running")


class Foreign(SingletonTask):
    abstract = True
    on_conflict = "retry"
    dedupe_on_send = True

    def _dlock_key(self, args: Any, kwargs: Any) -> str:
        raise NotImplementedError

    def _dlock_expiry(self, options: Mapping[str, Any]) -> float | None:
        """Their time limit on a lock, for a call that is sent with these options."""
        raise NotImplementedError

    def _dlock_acquire(self, key: str, task_id: str, expiry: float | None) -> Holder | None:
        """Acquire their lock, or say who has it."""
        raise NotImplementedError

    def _dlock_clear(self, key: str) -> None:
        raise NotImplementedError

    def _dlock_clear_after_run(self, key: str, args: Any, kwargs: Any) -> None:
        self._dlock_clear(key)

    def _dlock_through_run(self) -> bool:
        return True

    @cached_property
    def _dlock_own_options(self) -> Options:
        return read_options(self, self._dlock_translate(self))

    @cached_property
    def _dlock_options(self) -> Options:
        options = replace(self._dlock_own_options, keys=_KeyFrom(self._dlock_key))
        if self.lock_ttl is None and (expiry := self._dlock_expiry({})):
            # A dead holder must not block for longer than it used to.
            return replace(options, ttl=min(options.ttl, max(expiry, _SHORTEST_TTL)))
        return options

    @property
    def _dlock_locker(self) -> Locker:
        return site_of(self._get_app()).locker

    def _dlock_terms(self, header: Header, has_id: bool, options: dict[str, Any]) -> Terms | None:
        through_run = self._dlock_through_run()
        if options.get("retries") and not through_run:
            return None
        due, expires = Timing.of(self, options)
        expiry = self._dlock_expiry(options)
        insists = any(map(options.get, _UNDER_WAY))
        return Terms(
            min(expiry or due + self._dlock_options.reservation_ttl, expires),
            through_run=through_run and not insists,
            insists=insists,
            chosen_id=has_id,
            through_hold=True,
            send=partial(self._dlock_send, expiry),
        )

    def _dlock_send(
        self, expiry: float | None, reservation: Reservation, publish: Publish, *call: Any
    ) -> Any:
        lock = self._dlock_send_lock(self._dlock_key(*call), reservation.task_id, expiry)
        return lock.send(reservation, publish)

    def _dlock_send_lock(self, key: str, task_id: str, expiry: float | None = None) -> SendLock:
        acquire = partial(self._dlock_acquire, key, task_id, expiry)
        clear = partial(self._dlock_clear, key)
        return SendLock(self._dlock_locker.backend, key, self, task_id, acquire, clear, expiry)

    def _dlock_run(self, body: Body, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request = self.request
        direct = request.called_directly or CALL in request.__dict__
        if (direct or request.is_eager) and not self._dlock_has_store():
            return body()
        if not direct:
            body = partial(self._dlock_run_and_clear, body, args, kwargs)
        return super()._dlock_run(body, args, kwargs)

    def _dlock_has_store(self) -> bool:
        """Neither library needs one for a direct call, and users' unit tests rely on that."""
        try:
            self._dlock_locker.backend.inspect(Name(self.name))
        except Exception as error:  # Finding the store may run a backend class of the user's.
            logger.warning("%s is called directly and runs unlocked, since %s", self.name, error)
            return False
        return True

    def _dlock_run_and_clear(self, body: Body, args: Any, kwargs: Any) -> Any:
        """Under the lease, so their lock is gone before the result is stored."""
        request, lease_key = self.request, self.lease.key
        lock = self._dlock_send_lock(self._dlock_key(args, kwargs), request.id)
        lock.clear = partial(self._dlock_clear_after_run, lock.key, args, kwargs)
        if request.is_eager:  # No worker has done so.
            reservations.end(lock.store, lease_key, request.id)
        if not self._dlock_through_run():
            lock.release()
            return body()
        goes_on = False
        try:
            return body()
        except Retry:
            goes_on = request.is_eager or self._dlock_is_reserved(lease_key)
            raise
        finally:
            if not goes_on:
                lock.release()

    def _dlock_is_reserved(self, key: str) -> bool:
        """Whether this call's retry has the same key."""
        with suppress(BackendUnavailable):
            tenures = self._dlock_locker.backend.inspect(Name(key, reservations.FACET))
            return any(tenure.owner == self.request.id for tenure in tenures)
        return True
