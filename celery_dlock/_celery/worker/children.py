"""Under prefork, the main process looks after the leases of its children.

It renews for a child that lives, since a C call may be keeping the child's own thread from it. It
releases for a child that is dead, and never sooner: a body can swallow SIGTERM and run on.
"""

import os
import time
from contextlib import suppress
from functools import cached_property
from typing import cast

from celery import Celery
from celery.worker.request import Request

from celery_dlock._celery import internals
from celery_dlock._celery.broker.messages import RECEIVED, ReceivedMessage
from celery_dlock._celery.calls import holdings
from celery_dlock._celery.calls.delivery import Delivery
from celery_dlock._celery.locking import locking_of
from celery_dlock._celery.types import TaskRequest
from celery_dlock._core.events import logger
from celery_dlock._leases.lease import RENEWALS_PER_TTL
from celery_dlock._runtime import runtime
from celery_dlock.backends import Backend, Name
from celery_dlock.errors import ConfigurationError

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


class _Child:
    """A child process, while it works on one request."""

    #: Celery counts the request as ended, though its body may still be running.
    given_up = False
    #: Celery has reported the child's death.
    failed = False

    def __init__(self, request: Request) -> None:
        self._request, self._locking = request, locking_of(request.task)
        self._options = self._locking.options
        self._started = time.monotonic() - INTERVAL  # At the earliest, just after the last tick.
        self._due = self._started + self._options.ttl / RENEWALS_PER_TTL

    @cached_property
    def _backend(self) -> Backend:
        return self._locking.store.backend

    def renew_if_due(self) -> bool:
        """Returns false if the child turns out to hold nothing."""
        now, ttl = time.monotonic(), self._options.ttl
        term = min(ttl, self._started + self._options.max_hold - now)
        if now < self._due or term <= 0:
            return True
        leases = [(name, owner, term) for name, owner in self._leases()]
        if leases:
            self._backend.renew(leases, ttl / RENEWALS_PER_TTL)
        self._due = now + ttl / RENEWALS_PER_TTL
        return bool(leases)

    def release(self) -> None:
        if not (self.given_up or self._request.task.reject_on_worker_lost):
            self.leave_the_line()
        for name, owner in self._leases():
            if self._backend.release(name, owner).waiting:
                self._locking.store.line.wake_later(name)

    def leave_the_line(self) -> None:
        """An ordered call has failed for good. Its entry would make it run again."""
        if self._options.ordered:
            Delivery(self._locking, TaskRequest(self._request.request_dict)).done()

    def _leases(self) -> list[tuple[Name, str]]:
        request = self._request
        token = ReceivedMessage.of(request.request_dict["properties"]).token
        return [
            (name, tenure.owner)
            for name in self._names(token)
            for tenure in self._backend.inspect(name)
            if tenure.running and tenure.owner.startswith(token)
        ]

    def _names(self, token: str) -> list[Name]:
        if self._options.needs:
            return holdings.recorded(self._backend, token)
        try:
            request = self._request
            keys = self._options.keys(request.args, request.kwargs, request.message.headers or {})
            return [Name(key) for key in keys]
        except Exception:  # Then it failed in the child too, which acquired nothing.
            return []


class ChildMonitor:
    def __init__(self, app: Celery) -> None:
        #: Only under prefork is a request's "pid" a child process.
        self.enabled = False
        self._children: dict[Request, _Child] = {}

    def keep_watching(self, request: Request) -> None:
        """Celery is about to forget the request, but its child may run on."""
        if self.enabled and request.worker_pid:
            self._watch(request).given_up = True

    def release_if_dead(self, request: Request) -> None:
        if self.enabled and request.worker_pid and not is_alive(request):
            self._watch(request).failed = True
            self._look_after(request)

    def on_time_limit(self, request: Request) -> None:
        self.keep_watching(request)
        task = request.task
        if self.enabled and getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout):
            with suppress(ConfigurationError):  # A call with no key is in no line.
                self._watch(request).leave_the_line()

    def tick(self) -> None:
        if not self.enabled:
            return
        for request in internals.running_requests():  # Found here, so a brief task costs nothing.
            if RECEIVED in request.request_dict["properties"]:
                self._watch(request)
        for request in self._children.copy():
            self._look_after(request)

    def _watch(self, request: Request) -> _Child:
        return self._children.get(request) or self._children.setdefault(request, _Child(request))

    def _look_after(self, request: Request) -> None:
        if (child := self._children.get(request)) is None:
            return
        running = internals.is_running(request)
        try:
            if not (running or child.given_up or child.failed):
                done = True
            elif is_alive(request):
                done = not (child.renew_if_due() or running)
            else:
                child.release()
                done = True
        except Exception as error:  # The other children still need their renewals.
            logger.debug("Could not renew or release for %s: %s", request, error)
            return
        if done:
            self._children.pop(request, None)


def monitor_of(app: Celery) -> ChildMonitor:
    return runtime.state_of(app, ChildMonitor)
