"""``dedupe_on_send``: a lease that says "this call is on its way". No exclusion rests on it.

It is taken for one ``lock_ttl``, and renewed for its full lifetime once the message is published.
So a sender that dies blocks briefly, and no caller is handed the id of a message that never left.
The worker ends it after taking the lock. From then on the lock itself shows that the call runs.
"""

import json
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from celery import states
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_dlock._celery.config.options import Options
from celery_dlock._celery.results import stored_state
from celery_dlock._core.events import Event, emit
from celery_dlock._core.holders import Caller, holder_of
from celery_dlock._holder import Holder
from celery_dlock._leases.locker import Locker
from celery_dlock.backends import Backend, Claim, Name, Tenure
from celery_dlock.backends._contract import LOCK
from celery_dlock.errors import BackendUnavailable

FACET = "reservation"
#: How long to wait for another sender to finish publishing, before sending as well.
_PATIENCE = 5.0
_NEVER = datetime.max.year * 366 * 86400

Publish = Callable[[], Any]


def end(backend: Backend, key: str, task_id: str) -> None:
    backend.release(Name(key, FACET), task_id)


def extend(backend: Backend, key: str, task_id: str, ttl: float) -> bool:
    (held,) = backend.renew([(Name(key, FACET), task_id, max(ttl, 0.001))], backend.timeout)
    return bool(held)


def keep(backend: Backend, key: str, task_name: str, task_id: str, ttl: float) -> None:
    """Extend a waiting call's reservation, or reserve anew if it lapsed, as in an outage."""
    if ttl <= 0 or extend(backend, key, task_id, ttl):
        return
    claim = Claim(task_id, max(ttl, 0.001), Caller(task_name, task_id).info())
    answer = backend.acquire(Name(key, FACET), claim, LOCK)
    if any(_info(tenure).get("id") == task_id for tenure in answer.also):
        end(backend, key, task_id)  # Another delivery of it has started meanwhile.
    elif answer.fence:
        extend(backend, key, task_id, ttl)


class Timing(NamedTuple):
    """Seconds from now."""

    due: float
    expires: float

    @classmethod
    def of(cls, task: Any, options: dict[str, Any]) -> "Timing":
        def from_now(moment: Any) -> float:
            if isinstance(moment, str | datetime):
                aware = maybe_make_aware(maybe_iso8601(moment), task._get_app().timezone)
                return float(aware.timestamp()) - time.time()
            return float(moment)

        due = from_now(options.get("countdown") or options.get("eta") or 0)
        expires = options.get("expires", task.expires)
        return cls(max(due, 0), math.inf if expires is None else from_now(expires))


class Terms(NamedTuple):
    """On which a call reserves its key."""

    #: Seconds from now.
    lifetime: float
    #: Seconds from now. The call is sent if that is before the pending one, or long after it.
    due: float = 0.0
    #: A call is still pending while its body runs.
    through_run: bool = False
    #: It is sent in any case, and takes the reservation over.
    insists: bool = False
    #: The caller chose the task id, so a result under that id may be an earlier call's.
    chosen_id: bool = False
    #: A call that has run is still pending for the rest of its minimum hold.
    through_hold: bool = False
    #: Stands in for `Reservation.send`, and is also given the call's arguments.
    send: "Callable[[Reservation, Publish, Any, Any], Any] | None" = None


class Reservation:
    def __init__(
        self, task: Any, options: Options, locker: Locker, key: str, task_id: str, terms: Terms
    ) -> None:
        self.key, self.task_id, self.terms = key, task_id, terms
        self._task, self._options, self._locker = task, options, locker
        self._backend, self._name = locker.backend, Name(key, FACET)
        # Zero for "now", so that the common case does not compare two hosts' clocks.
        self._due = time.time() + terms.due if terms.due else 0.0

    def send(self, publish: Publish) -> Any:
        """Returns what ``publish`` does, or else the `Holder` of the pending call."""
        try:
            pending = self.acquire()
        except BackendUnavailable as error:
            self.report(error)
            return publish()
        return pending or self.publish(publish)

    def report(self, error: Exception) -> None:
        reason = f"sent without de-duplication: {error}"
        emit(Event("backend_error", self.key, self._task.name, self.task_id, reason=reason))

    def publish(self, publish: Publish) -> Any:
        try:
            result = publish()
        except BaseException:
            self.release()
            raise
        with suppress(BackendUnavailable):  # Then it lapses early, and a duplicate is sent.
            extend(self._backend, self.key, self.task_id, self.terms.lifetime)
        return result

    def release(self) -> None:
        self._locker.persist(partial(end, self._backend, self.key, self.task_id), self._options.ttl)

    def insist(self) -> None:
        self.terms = self.terms._replace(insists=True, through_run=False)
        self.acquire()

    def acquire(self) -> Holder | None:
        """The pending call that this one duplicates. If there is none, this one is to be sent."""
        clock, terms = self._locker.renewer, self.terms
        deadline, replacing = clock.now() + min(_PATIENCE, self._options.ttl), ""
        ttl = max(min(self._options.ttl, terms.lifetime), 0.001)
        info = Caller(self._task.name, self.task_id).info(due=self._due, chosen=terms.chosen_id)
        # The lock is read after the reservation, and the worker takes it before it ends that.
        also = LOCK if terms.through_run and not self._is_long_after(0) else ""
        while True:
            claim = Claim(self.task_id, ttl, info, replacing=replacing)
            answer = self._backend.acquire(self._name, claim, also)
            is_mine = bool(answer.fence) and not answer.repeated
            if running := next(filter(self._is_pending, answer.also), None):
                if is_mine:
                    self.release()
                return holder_of(running)
            # Repeated: the caller chose the task id, and has sent it before.
            rivals = self._backend.inspect(self._name) if answer.repeated else answer.holders
            if is_mine or (answer.repeated and terms.insists):
                return None
            if not rivals:
                continue
            rival = rivals[0]
            if not rival.renewed and _info(rival) and clock.now() < deadline:
                clock.sleep(random.uniform(0.002, 0.02))
            elif self._comes_after(rival):
                # A much later call leaves the reservation to the one that is due first.
                return None if self._is_long_after(_due_of(rival)) else holder_of(rival)
            elif answer.repeated:
                self.release()
            else:
                replacing = rival.owner

    def _comes_after(self, rival: Tenure) -> bool:
        ahead = self.terms.insists or max(self._due, time.time()) < _due_of(rival)
        return rival.renewed and not ahead and self._is_pending(rival)

    def _is_long_after(self, due: float) -> bool:
        return self._due > max(due, time.time()) + self._options.reservation_ttl

    def _is_pending(self, tenure: Tenure) -> bool:
        info = _info(tenure)
        task_id = info.get("id")
        if info.get("task") != self._task.name or not (task_id and isinstance(task_id, str)):
            return False
        if not tenure.running:
            return self.terms.through_hold
        if self._task._get_app().conf.task_always_eager:  # No state is stored.
            return True
        # A call that is revoked while it is queued has its final state before any worker sees it.
        if stored_state(self._task, task_id) not in states.READY_STATES:
            return True
        # Two hosts' clocks are compared only if the id may have been used before.
        may_be_reused = tenure.owner != task_id or info.get("chosen") is True
        return may_be_reused and _ended_at(self._task, task_id) < tenure.since


def _info(tenure: Tenure) -> dict[str, Any]:
    """Empty if it is damaged, or was written by another program."""
    try:
        info = json.loads(tenure.info)
    except (ValueError, RecursionError):
        return {}
    return info if isinstance(info, dict) else {}


def _due_of(tenure: Tenure) -> float:
    due = _info(tenure).get("due", 0)
    # If it can't be read, the call is never due, and so stands in for no other.
    return due if isinstance(due, int | float) and due < _NEVER else math.inf


def _ended_at(task: Any, task_id: str) -> float:
    """Unix time of the stored result. Infinite if that is not known."""
    try:
        ended = task.backend.get_task_meta(task_id, cache=False)["date_done"]
        return float(maybe_make_aware(maybe_iso8601(ended)).timestamp())
    except Exception:  # Each result backend has its own errors.
        return math.inf
