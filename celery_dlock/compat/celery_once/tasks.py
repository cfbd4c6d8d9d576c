"""celery-once's task class."""

import copy
import inspect
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from celery import states
from celery.result import EagerResult

from celery_dlock._base.values import seconds
from celery_dlock._celery.config.options import Attributes
from celery_dlock._core.options import UNSET
from celery_dlock._holder import Holder
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock.compat._base import (
    Foreign,
    ForeignLocking,
    Unsent,
    for_lease,
    read_expiry,
    their_holder,
)
from celery_dlock.compat._canvas import Refusal, end_unsent
from celery_dlock.compat._once import AlreadyQueued
from celery_dlock.compat.celery_once._config import (
    backend_of,
    config_in,
    find_store,
    mapping,
    settings_in,
)
from celery_dlock.compat.celery_once.backends.file import File
from celery_dlock.compat.celery_once.helpers import queue_once_key
from celery_dlock.errors import ConfigurationError

__all__ = ["AlreadyQueued", "QueueOnce"]

_POLL_INTERVAL = 0.1


def _picks_arguments(task: Any) -> bool:
    return inspect.getattr_static(task, "_get_call_args") is not QueueOnce._get_call_args


class _Locking(ForeignLocking):
    finder = staticmethod(find_store)
    task: "QueueOnce"

    @staticmethod
    def translate(task: Any) -> Attributes:
        once = mapping(f"task {task.name}: once", task.once)
        read_expiry(f"task {task.name}: once['timeout']", once.get("timeout"))
        if once.get("keys") is None or _picks_arguments(task):
            return {"once": UNSET}
        return {"once": UNSET, "unique_on": once["keys"]}

    def their_key(self, args: Args, kwargs: Kwargs) -> str:
        arguments, names = self.task._get_call_args(args, kwargs), self.task.once.get("keys")
        if names is not None:
            parameters = self.task._signature.parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            arguments = {**defaults, **arguments}
        return queue_once_key(
            self.task.name, arguments, [names] if isinstance(names, str) else names
        )

    def once(self, options: Mapping[str, object]) -> dict[str, Any]:
        return {**self.task.once, **mapping(f"task {self.task.name}: once", options.get("once"))}

    def patience(self) -> float:
        settings = settings_in(self.task.once_config)
        if not settings.get("blocking") or isinstance(self.task.once_backend, File):
            return 0
        timeout = settings.get("blocking_timeout", 1)
        return math.inf if timeout is None else seconds("blocking_timeout", timeout)

    def key(self, args: Args, kwargs: Kwargs) -> str:
        return self.task.get_key(args, kwargs)

    def expiry(self, options: Mapping[str, object]) -> float | None:
        timeout = self.once(options).get("timeout", self.task.default_timeout)
        return read_expiry(f"task {self.task.name}: timeout", timeout)

    def locks_through_run(self) -> bool:
        return not self.task.unlock_before_run()

    def acquire(self, key: str, task_id: str, expiry: float | None) -> Holder | None:
        backend = self.task.once_backend
        if self.patience():  # `apply_async` waits instead, and notices a dead holder.
            backend = copy.copy(backend)
            backend.blocking = False
        try:
            backend.raise_or_lock(key, timeout=expiry)
        except Exception as error:
            # Ours, or that of celery-once itself, on which a backend may still be built.
            if (countdown := getattr(error, "countdown", None)) is None:
                raise
            return their_holder(expires_in=countdown)
        return None

    def clear(self, key: str) -> None:
        self.task.once_backend.clear_lock(key)

    def refusal(self, options: Mapping[str, object]) -> Refusal:
        return "drops" if self.once(options).get("graceful") else "raises"


class QueueOnce(Foreign):
    """A task that is not sent while an equal call is queued or running."""

    once: Mapping[str, Any] = {"graceful": False, "unlock_before_run": False}
    _dlock_class = _Locking
    _dlock: _Locking

    @property
    def config(self) -> Any:
        return self.app.conf

    @property
    def once_config(self) -> Mapping[str, Any]:
        return config_in(self.config)

    @property
    def once_backend(self) -> Any:
        """Has ``raise_or_lock(key, timeout)`` and ``clear_lock(key)``, for a key from `get_key`."""
        return backend_of(self.app, self.once_config)

    @property
    def default_timeout(self) -> Any:
        fallback = self.config.get("ONCE_DEFAULT_TIMEOUT", 3600)
        return settings_in(self.once_config).get("default_timeout", fallback)

    def unlock_before_run(self) -> bool:
        return bool(self.once.get("unlock_before_run"))

    def get_key(self, args: Any = None, kwargs: Any = None) -> str:
        """The key of the call's lock in `once_backend`."""
        args, kwargs = args or (), kwargs or {}
        if _picks_arguments(self):
            return self._dlock.their_key(args, kwargs)
        if for_lease.get():
            with suppress(ConfigurationError):  # An argument has no stable form.
                return self._dlock.own_options.keys(args, kwargs)[0]
        try:
            return self._dlock.their_key(args, kwargs)
        except (TypeError, KeyError):  # celery-once has no key for this call.
            return self._dlock.own_options.keys(args, kwargs)[0]

    def apply_async(self, *args: Any, **options: Any) -> Any:
        """As Celery's. ``once`` overrides ``graceful`` and ``timeout`` for this call."""
        graceful = self._dlock.refusal(options) == "drops"
        deadline = time.monotonic() + self._dlock.patience()
        while isinstance(sent := self._dlock_send(*args, **options), Unsent):
            if (left := deadline - time.monotonic()) > 0:
                time.sleep(min(left, _POLL_INTERVAL))
            elif graceful:
                end_unsent(self, options, *sent)
                return EagerResult(None, None, states.REJECTED)  # type: ignore[arg-type]
            else:
                raise AlreadyQueued(sent.pending.expires_in)
        return sent

    def _get_call_args(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """The arguments that make the key, by name. Subclasses override it."""
        return self._signature.bind(*args, **kwargs).arguments

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.run)

    @property
    def _siganture(self) -> inspect.Signature:
        """As celery-once 3.0.1 spells it."""
        return self._signature
