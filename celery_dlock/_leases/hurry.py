"""Keeps a silent store from using up a task's time limit.

Celery starts a time limit before the key is acquired, and stops it after the release. A client
can't be interrupted, so when little time is left a helper thread makes the request.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import TypeVar, cast

from celery_dlock.backends import Answer, Backend, Claim, Name, StepBackend
from celery_dlock.backends._step import Alone, Put, Reply, Step
from celery_dlock.errors import BackendUnavailable

T = TypeVar("T")
#: One request may use this much of the time that is left.
_SHARE = 1 / 3
#: A request can take several exchanges, each with the store's timeout.
_EXCHANGES = 3


class Hurried:
    """Stands in for a `Backend`. It raises `BackendUnavailable` well before the deadline."""

    def __init__(self, backend: Backend, seconds: float, helpers: Executor) -> None:
        self._backend, self._helpers = backend, helpers
        self._deadline = time.monotonic() + seconds
        self._caller = threading.get_ident()
        self._overdue: Future[object] | None = None

    def __repr__(self) -> str:
        return repr(self._backend)

    def __getattr__(self, name: str) -> object:
        member = getattr(self._backend, name)
        if name == "old" and member:
            requests = ("lists", "entries", "remove")
            return SimpleNamespace(**{x: partial(self.ask, getattr(member, x)) for x in requests})
        return partial(self.ask, member) if name in ("release", "inspect", "renew") else member

    def apply(self, step: Step) -> Reply:
        before = self._overdue
        try:
            return self.ask(cast(StepBackend, self._backend).apply, step)
        finally:
            if self._overdue is not before and self._overdue:
                self._overdue.add_done_callback(lambda _: self._undo_leases(step))

    def apply_alone(self, alone: Alone) -> int | Reply:
        return StepBackend.apply_alone(cast(StepBackend, self), alone)

    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        before = self._overdue
        try:
            return self.ask(self._backend.acquire, name, claim, also)
        finally:
            if self._overdue is not before and self._overdue and name == Name(name.key):
                self._overdue.add_done_callback(lambda _: self._undo(name, claim.owner))

    def ask(self, request: Callable[..., T], *args: object, **kwargs: object) -> T:
        patience = (self._deadline - time.monotonic()) * _SHARE
        is_limited = threading.get_ident() == self._caller and patience > 0
        if not is_limited or patience > _EXCHANGES * self._backend.timeout:
            return request(*args, **kwargs)
        if self._overdue is None or self._overdue.done():
            answer = self._helpers.submit(request, *args, **kwargs)
            if wait([answer], patience).done:
                return answer.result()
            self._overdue = answer  # type: ignore[assignment]
        raise self._backend.unavailable("it did not answer well within the task's time limit")

    def _undo(self, name: Name, owner: str) -> None:
        with suppress(BackendUnavailable):
            self._backend.release(name, owner, keep_hold=False)

    def _undo_leases(self, step: Step) -> None:
        """No one has learnt of them."""
        for change in (change for batch in step.batches for change in batch.changes):
            if isinstance(change, Put) and change.name == Name(change.name.key):
                self._undo(change.name, change.owner)
