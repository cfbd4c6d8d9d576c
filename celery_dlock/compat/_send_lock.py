"""The lock that both libraries acquire when a call is sent, under their key and in their backend.

Programs read, acquire and clear it by hand, and old senders share it. But it has no owner and is
not renewed, so no exclusion rests on it. A *receipt* in our store says which call acquired it:

====== ======= ============ ==========================================================
lock   receipt call pending meaning
====== ======= ============ ==========================================================
held   yes     no           The call was lost or revoked, or its worker died. Clear it.
held   no      no           It was acquired by hand or by an old sender. Respect it.
free   yes     yes          It was cleared by hand. Send the next call.
free   no      yes          It has expired, but the call goes on. Send no other.
====== ======= ============ ==========================================================
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from celery import states
from celery.exceptions import NotRegistered

from celery_dlock._base.values import LONGEST
from celery_dlock._celery.locking import Locking
from celery_dlock._conditions.base import Send
from celery_dlock._conditions.reservation import FACET, Reservation
from celery_dlock._core.events import Event
from celery_dlock._core.ids import digest
from celery_dlock._holder import Holder
from celery_dlock._leases.lease import HeldLease
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Backend, Claim, Name, Tenure
from celery_dlock.backends._leases import as_stored, delete
from celery_dlock.backends._step import Batch
from celery_dlock.errors import ConfigurationError

RECEIPT = "compat.receipt"
#: A receipt ends this long before its lock, or an expiry would look like a clearing by hand.
_MARGIN = 0.05
#: Seconds for which a call keeps its lock after a worker has failed it as unregistered.
_GRACE = 1.0
_LONGEST_NAME = 200


def name_of(key: str, facet: str) -> Name:
    """Their keys have no limit on length. The start is kept, since locks are cleared by prefix."""
    return Name(key if len(key) <= _LONGEST_NAME else key[:_LONGEST_NAME] + digest(key), facet)


def receipt_of(store: Backend, key: str) -> Tenure | None:
    """Its owner is the call's task id, and its info is the call's own key, in hex."""
    return next(iter(store.inspect(name_of(key, RECEIPT))), None)


def lease_key_in(receipt: Tenure) -> str:
    return bytes.fromhex(receipt.info).decode(errors="surrogatepass")


def is_abandoned(store: Backend, key: str, task_id: str) -> bool:
    """Whether that call acquired the lock, and is now neither queued nor running."""
    receipt = receipt_of(store, key)
    if receipt is None or receipt.owner != task_id:
        return False
    # In this order, since a worker acquires the lease before it ends the reservation.
    lease_key = lease_key_in(receipt)
    return not (store.inspect(Name(lease_key, FACET)) or store.inspect(Name(lease_key)))


@dataclass
class SendLock:
    store: Backend
    key: str
    locking: Locking
    task_id: str
    #: Returns who has the lock, or ``None`` if it was acquired.
    acquire: Callable[[], Holder | None]
    clear: Callable[[], object]
    expiry: float | None = None

    def send(self, reservation: Reservation, publish: Send) -> object:
        """As `Reservation.send`."""
        pending = None
        with self._tolerating("sent without de-duplication"):
            pending = reservation.acquire()
            # Mostly their lock is free, and then the receipt need not be read.
            if pending or reservation.terms.insists or self._take(reservation, None):
                receipt = receipt_of(self.store, self.key)
                # A task that sends itself may have cleared a lock for which it has no receipt.
                known = receipt and receipt.owner, self.locking.task.request.id
                if not pending or pending.task_id in known:
                    pending = self._contend(reservation, pending, receipt)
        if pending:
            return pending
        try:
            return reservation.publish(publish)
        except BaseException:
            self.release()
            raise

    def release(self, ending: HeldLease | None = None) -> None:
        """Clear the lock, unless another call has acquired it.

        The receipt goes afterwards, with the lease ``ending`` if that is about to be released.
        """
        with self._tolerating("its lock was not cleared"):
            receipt, name = receipt_of(self.store, self.key), name_of(self.key, RECEIPT)
            if receipt is None or receipt.owner == self.task_id:
                self.clear()
            if receipt and ending and self.store.capabilities.waitlist:
                ending.with_release += (Batch((), delete(name, as_stored(self.task_id))),)
            elif receipt:
                self.store.release(name, self.task_id)

    def _contend(
        self, reservation: Reservation, pending: Holder | None, receipt: Tenure | None
    ) -> Holder | None:
        insists = reservation.terms.insists
        if receipt and insists:
            return None  # A retry keeps its lock, and a step that must be sent needs none.
        if receipt and not (pending or self._is_just_refused(receipt)):
            with self._tolerating("a stale lock was not cleared"):
                self.clear()
        if rival := self._take(reservation, receipt, is_displacing=bool(pending)):
            if insists:
                return None
            if not pending:
                reservation.release()
        return rival

    def _take(
        self, reservation: Reservation, receipt: Tenure | None, *, is_displacing: bool = False
    ) -> Holder | None:
        """Acquire the lock and store its receipt, or else say who has it."""
        began = time.monotonic()
        if rival := self.acquire():
            return rival
        if is_displacing:
            reservation.insist()
        ttl = max((self.expiry or LONGEST) - (time.monotonic() - began) - _MARGIN, 0.001)
        info = reservation.key.encode(errors="surrogatepass").hex()
        name = name_of(self.key, RECEIPT)
        claim = Claim(self.task_id, ttl, info, replacing=receipt.owner if receipt else "")
        if not (answer := self.store.acquire(name, claim)).fence and answer.holders:
            self.store.acquire(name, claim._replace(replacing=answer.holders[0].owner))
        return None

    def _is_just_refused(self, receipt: Tenure) -> bool:
        """A worker that does not know the task would fail an immediate duplicate too."""
        if abs(time.time() - receipt.since) > _GRACE:
            return False
        failed = self.locking.results.state(receipt.owner) == states.FAILURE
        return failed and isinstance(
            self.locking.task.backend.get_result(receipt.owner), NotRegistered
        )

    @contextmanager
    def _tolerating(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except ConfigurationError:
            raise
        except Exception as error:  # A backend of the user's may raise anything.
            reason = f"{consequence}: {type(error).__name__}: {error}"
            runtime.events.emit(
                Event("backend_error", "", self.locking.task.name, self.task_id, reason=reason)
            )
