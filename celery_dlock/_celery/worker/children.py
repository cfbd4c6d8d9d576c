"""Under prefork, the main process looks after the leases of its children.

It renews for a child that lives, since a C call may be keeping the child's own thread from it. It
releases for a child that is dead, and never sooner: a body can swallow SIGTERM and run on.
"""

import os
import time
from contextlib import suppress
from functools import cached_property
from typing import Protocol, cast
from weakref import WeakSet

from celery import Celery
from celery.worker.request import Request

from celery_dlock._admission.terms import Taken
from celery_dlock._celery import internals
from celery_dlock._celery.broker.messages import RECEIVED
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.locking import locking_of
from celery_dlock._celery.types import TaskRequest
from celery_dlock._core.events import logger
from celery_dlock._core.needs import line_of
from celery_dlock._leases.lease import RENEWALS_PER_TTL
from celery_dlock._process.runtime import runtime

INTERVAL = 0.1


def is_alive(request: Request) -> bool:
    pid = cast(int, request.worker_pid)
    # Celery may take seconds to reap a child. Not every system can peek at a zombie.
    with suppress(AttributeError, ChildProcessError):
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


class Watched(Protocol):
    """What a child holds for one request."""

    request: Request

    @property
    def is_over(self) -> bool:
        """The child has finished with the request, and has released for itself."""

    def renew_if_due(self) -> bool:
        """The child is alive. Returns false if there is no more need to watch it."""

    def release(self) -> bool | None:
        """The child is dead. Returns true to be asked again."""


class _Child:
    """The leases of a locked task. See `Watched`."""

    #: Celery counts the request as ended, though its body may still be running.
    given_up = False
    #: Celery has reported the child's death.
    failed = False
    #: And it has stored that.
    is_settled = False
    _has_reported = False

    def __init__(self, request: Request) -> None:
        self.request, self._locking = request, locking_of(request.task)
        self._options = self._locking.options
        self._started = time.monotonic() - INTERVAL  # At the earliest, just after the last tick.
        self._due = self._started + self._options.ttl / RENEWALS_PER_TTL

    @cached_property
    def _delivery(self) -> Delivery | None:
        try:
            return Delivery(self._locking, TaskRequest(self.request.request_dict))
        except Exception:  # Then it failed in the child too, which acquired nothing.
            return None

    @property
    def is_over(self) -> bool:
        return not (internals.is_running(self.request) or self.given_up or self.failed)

    def renew_if_due(self) -> bool:
        now, ttl = time.monotonic(), self._options.ttl
        term = min(ttl, self._started + self._options.max_hold - now)
        if now < self._due or term <= 0:
            return True
        leases = [(name, owner, term) for name, owner, _ in self._leases()]
        if leases:
            self._locking.store.backend.renew(leases, ttl / RENEWALS_PER_TTL)
        self._due = now + ttl / RENEWALS_PER_TTL
        if leases and self._delivery and not self._has_reported:
            self._delivery.report_start()
            self._has_reported = True
        return bool(leases) or internals.is_running(self.request)

    def release(self) -> bool:
        task, store, leases = self.request.task, self._locking.store, self._leases()
        if not (self.given_up or (task.acks_late and task.reject_on_worker_lost)):
            if not (leases or self.is_settled):
                return True  # It may not have started, so it is lost if this process dies now.
            self.leave_the_line(had_leases=bool(leases))
        if leases:
            store.locker.gate.release(leases, wakes=False)  # This may be the event loop.
        for lease in leases if store.capabilities.waitlist else ():
            store.gate.lines.advance_later((line_of(lease.name),))
        return False

    def leave_the_line(self, *, had_leases: bool = False) -> None:
        """A call that has waited has failed for good. Its entry would make it run again."""
        if self._delivery:
            self._delivery.leave_the_line(
                may_be_running=is_alive(self.request), had_leases=had_leases
            )

    def _leases(self) -> list[Taken]:
        if not (delivery := self._delivery):
            return []
        own, gate = [need.name for need in delivery.call.own], self._locking.store.locker.gate
        return gate.leases_of(own, delivery.call.tag, delivery.received.token)


class ChildMonitor:
    def __init__(self, app: Celery) -> None:
        #: Only under prefork is a request's "pid" a child process.
        self.enabled = False
        self._children: dict[Request, _Child] = {}
        #: Celery may report a child's end after its `_Child` is gone. That is no failure for good.
        self._given_up = WeakSet[Request]()
        #: Oldest first.
        self._watched: dict[Watched, None] = {}

    def add(self, watched: Watched) -> None:
        if self.enabled:
            self._watched[watched] = None

    def keep_watching(self, request: Request) -> None:
        """Celery is about to forget the request, but its child may run on."""
        if self.enabled and request.worker_pid:
            self._given_up.add(request)
            self._watch(request)

    def release_if_dead(self, request: Request) -> None:
        if self.enabled and request.worker_pid and not is_alive(request):
            (child := self._watch(request)).failed = True
            self._look_after(child)

    def on_failure_stored(self, request: Request) -> None:
        if (child := self._children.get(request)) and child.failed:
            child.is_settled = True
            self._look_after(child)

    def on_time_limit(self, request: Request) -> None:
        self.keep_watching(request)
        task = request.task
        if self.enabled and getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout):
            self._watch(request).leave_the_line()

    def tick(self) -> None:
        if not self.enabled:
            return
        for request in internals.running_requests():  # Found here, so a brief task costs nothing.
            if RECEIVED in request.request_dict["properties"]:
                self._watch(request)
        for watched in self._watched.copy():
            self._look_after(watched)

    def _watch(self, request: Request) -> _Child:
        child = self._children.get(request) or self._children.setdefault(request, _Child(request))
        if request in self._given_up:
            child.given_up = True
        self.add(child)
        return child

    def _look_after(self, watched: Watched) -> None:
        try:
            if not watched.is_over:
                if not is_alive(watched.request):
                    if watched.release():
                        return
                elif watched.renew_if_due():
                    return
        except Exception as error:  # The other children still need their renewals.
            logger.debug("Could not renew or release for %s: %s", watched.request, error)
            return
        self._watched.pop(watched, None)
        if isinstance(watched, _Child):
            self._children.pop(watched.request, None)


def monitor_of(app: Celery) -> ChildMonitor:
    return runtime.state_of(app, ChildMonitor)
