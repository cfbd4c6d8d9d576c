"""A reservation is a lease that says "this call is on its way". It excludes no one from running.

It is acquired for one ``lock_ttl``, and renewed for its full lifetime once the message is
published. So a sender that dies blocks others only briefly, and no caller gets the id of a message
that never left. The worker ends it after acquiring the key, which then shows that the call runs.
"""

import json
import math
import random
import time
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import NamedTuple

from celery_dlock._conditions.base import Outgoing, Results, Send
from celery_dlock._core.call import Call
from celery_dlock._core.events import Event
from celery_dlock._core.holders import Caller, holder_of, info_of
from celery_dlock._holder import Holder
from celery_dlock.backends import Answer, Backend, Claim, Name, Tenure
from celery_dlock.backends._contract import LOCK
from celery_dlock.errors import BackendUnavailable

FACET = "reservation"
#: How long to wait for another sender to finish publishing, before sending as well.
_PATIENCE = 5.0
_NEVER = datetime.max.year * 366 * 86400


def end(backend: Backend, key: str, task_id: str) -> None:
    backend.release(Name(key, FACET), task_id)


def extend(backend: Backend, key: str, task_id: str, ttl: float) -> bool:
    (held,) = backend.renew([(Name(key, FACET), task_id, max(ttl, 0.001))], backend.timeout)
    return bool(held)


def keep(backend: Backend, call: Call, ttl: float) -> None:
    """Extend a waiting call's reservation, or reserve anew if it lapsed, as in an outage."""
    key, task_id = call.keys[0], call.header.id
    if ttl <= 0 or extend(backend, key, task_id, ttl):
        return
    claim = Claim(task_id, max(ttl, 0.001), call.caller.info())
    answer = backend.acquire(Name(key, FACET), claim, LOCK)
    if any(call.has_my_id(tenure) for tenure in answer.also):
        end(backend, key, task_id)  # Another delivery of it has started meanwhile.
    elif answer.fence:
        extend(backend, key, task_id, ttl)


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


class Reservation:
    def __init__(self, call: Outgoing, results: Results, terms: Terms) -> None:
        self.key, self.task_id, self.terms = call.keys[0], call.header.id, terms
        self._call, self._results, self._options = call, results, call.options
        self._store = call.store
        self._backend, self._name = self._store.backend, Name(self.key, FACET)
        # Zero for "now", so that the common case does not compare two hosts' clocks.
        self._due = time.time() + terms.due if terms.due else 0.0

    def send(self, publish: Send) -> object:
        """Returns what ``publish`` does, or else the `Holder` of the pending call."""
        try:
            pending = self.acquire()
        except BackendUnavailable as error:
            self.report(error)
            return publish()
        return pending or self.publish(publish)

    def report(self, error: Exception) -> None:
        reason = f"sent without de-duplication: {error}"
        caller = Caller(self._call.task_name, self.task_id)
        self._store.events.emit(Event("backend_error", self.key, *caller, reason=reason))

    def publish(self, publish: Send) -> object:
        try:
            result = publish()
        except BaseException:
            self.release()
            raise
        with suppress(BackendUnavailable):  # Then it lapses early, and a duplicate is sent.
            extend(self._backend, self.key, self.task_id, self.terms.lifetime)
        return result

    def release(self) -> None:
        release = partial(end, self._backend, self.key, self.task_id)
        self._store.locker.persist(release, self._options.ttl)

    def insist(self) -> None:
        self.terms = self.terms._replace(insists=True, through_run=False)
        self.acquire()

    def acquire(self) -> Holder | None:
        """The pending call that this one duplicates. If there is none, this one is to be sent."""
        clock, replacing = self._store.clock, ""
        deadline = clock.now() + min(_PATIENCE, self._options.ttl)
        while True:
            answer = self._ask(replacing)
            is_mine = bool(answer.fence) and not answer.repeated
            if running := next(filter(self._is_pending, answer.also), None):
                return self._give_way(running, is_mine)
            # Repeated: the caller chose the task id, and has sent it before.
            rivals = self._backend.inspect(self._name) if answer.repeated else answer.holders
            if is_mine or (answer.repeated and self.terms.insists):
                return None
            if not rivals:
                continue
            rival = rivals[0]
            if not rival.renewed and _info(rival) and clock.now() < deadline:
                clock.sleep(random.uniform(0.002, 0.02))  # Its sender is still publishing.
            elif self._comes_after(rival):
                # A much later call leaves the reservation to the one that is due first.
                return None if self._is_long_after(_due_of(rival)) else holder_of(rival)
            elif answer.repeated:
                self.release()
            else:
                replacing = rival.owner

    def _ask(self, replacing: str) -> Answer:
        terms = self.terms
        ttl = max(min(self._options.ttl, terms.lifetime), 0.001)
        info = Caller(self._call.task_name, self.task_id).info(
            due=self._due, chosen=terms.chosen_id
        )
        # The key is read after the reservation, and the worker acquires it before it ends that.
        also = LOCK if terms.through_run and not self._is_long_after(0) else ""
        claim = Claim(self.task_id, ttl, info, replacing=replacing)
        return self._backend.acquire(self._name, claim, also)

    def _give_way(self, running: Tenure, has_reserved: bool) -> Holder:
        if has_reserved:
            self.release()
        return holder_of(running)

    def _comes_after(self, rival: Tenure) -> bool:
        ahead = self.terms.insists or max(self._due, time.time()) < _due_of(rival)
        return rival.renewed and not ahead and self._is_pending(rival)

    def _is_long_after(self, due: float) -> bool:
        return self._due > max(due, time.time()) + self._options.reservation_ttl

    def _is_pending(self, tenure: Tenure) -> bool:
        info = info_of(tenure)
        if info.get("task") != self._call.task_name or not (task_id := info.get("id")):
            return False
        if not tenure.running:
            return self.terms.through_hold
        if self._call.is_eager:  # No state is stored.
            return True
        # A call that is revoked while it is queued has its final state before any worker sees it.
        if not self._results.has_ended(task_id):
            return True
        # Two hosts' clocks are compared only if the id may have been used before.
        may_be_reused = tenure.owner != task_id or _info(tenure).get("chosen") is True
        return may_be_reused and self._results.ended_at(task_id) < tenure.since


def _info(tenure: Tenure) -> dict[str, object]:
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
