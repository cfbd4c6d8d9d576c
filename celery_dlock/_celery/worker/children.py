"""Under prefork, the main process stands in for its children.

It renews for a child that lives, whose own thread a C call may be starving. It releases for a
child that is dead, and never before: a body can swallow SIGTERM and run on.
"""

import os
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from celery.worker.state import active_requests

from celery_dlock._celery.app import site_of
from celery_dlock._celery.broker.messages import RECEIVED, ReceivedMessage
from celery_dlock._celery.config.options import Options
from celery_dlock._core.events import logger
from celery_dlock._leases.lease import RENEWALS_PER_TTL
from celery_dlock.backends import Backend, Name

INTERVAL = 0.1


def _is_alive(pid: int) -> bool:
    # Celery may take seconds to reap a child. Not every system can peek at a zombie.
    with suppress(AttributeError, ChildProcessError):
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


class _Ward:
    #: Celery counts it as ended, though the body may still be running.
    doomed = False

    def __init__(self, request: Any) -> None:
        self.request = request
        self._options: Options = request.task._dlock_options
        self._started = time.monotonic() - INTERVAL  # At the earliest, just after the last tick.
        self._due = self._started + self._options.ttl / RENEWALS_PER_TTL

    @cached_property
    def _backend(self) -> Backend:
        return site_of(self.request.app).locker.backend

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
        for name, owner in self._leases():
            self._backend.release(name, owner)

    def _leases(self) -> list[tuple[Name, str]]:
        request = self.request
        token = ReceivedMessage.of(request.request_dict["properties"]).token
        try:
            names = [Name(key) for key in self._options.keys(request.args, request.kwargs)]
        except Exception:  # Then it failed in the child too, which took nothing.
            return []
        return [
            (name, tenure.owner)
            for name in names
            for tenure in self._backend.inspect(name)
            if tenure.running and tenure.owner.startswith(token)
        ]


class _Wards:
    #: Only under prefork is a request's "pid" a child process.
    enabled = False

    def __init__(self) -> None:
        self._by_request: dict[Any, _Ward] = {}

    def doom(self, request: Any) -> None:
        if self.enabled and request.worker_pid:
            self._watch(request).doomed = True

    def release_if_dead(self, request: Any) -> None:
        if self.enabled and request.worker_pid and not _is_alive(request.worker_pid):
            self.doom(request)
            self._tend(request)

    def tick(self) -> None:
        if not self.enabled:
            return
        # Looked for here, so that a brief task costs nothing. Only the inner set copies atomically.
        for reference in active_requests.data.copy():
            if (request := reference()) and RECEIVED in request.request_dict["properties"]:
                self._watch(request)
        for request in self._by_request.copy():
            self._tend(request)

    def _watch(self, request: Any) -> _Ward:
        return self._by_request.get(request) or self._by_request.setdefault(request, _Ward(request))

    def _tend(self, request: Any) -> None:
        if (ward := self._by_request.get(request)) is None:
            return
        active = request in active_requests
        try:
            if not (active or ward.doomed):
                done = True
            elif _is_alive(request.worker_pid):
                done = not (ward.renew_if_due() or active)
            else:
                ward.release()
                done = True
        except Exception as error:  # The other children still need their renewals.
            logger.debug("Could not stand in for %s: %s", request, error)
            return
        if done:
            self._by_request.pop(request, None)


wards = _Wards()
