"""The exceptions.

Each is rebuilt from its ``args``, which are plain data, so it survives pickle and JSON results.
"""

from dataclasses import asdict
from typing import Any

from celery.exceptions import TaskRevokedError

from celery_dlock._holder import Holder

__all__ = [
    "BackendUnavailable",
    "ConfigurationError",
    "DlockError",
    "DuplicateTask",
    "LockLost",
    "LockNotHeld",
    "LockTimeout",
    "TaskSkipped",
]


class DlockError(Exception):
    """The base of every exception here."""


class ConfigurationError(DlockError):
    """An option, a setting or a key can't be used as given."""


class BackendUnavailable(DlockError):
    """The store did not answer, or refused. The request may still have taken effect."""


class LockNotHeld(DlockError, RuntimeError):
    """The caller does not hold the lock that it tried to release or to read."""


class LockLost(DlockError):
    """The lease ended while its holder was at work."""


class _Conflict(DlockError):
    def __init__(
        self, message: str, key: str | None = None, holder: Holder | dict[str, Any] | None = None
    ) -> None:
        self.key = key
        self.holder = Holder(**holder) if isinstance(holder, dict) else holder
        super().__init__(message, key, asdict(self.holder) if self.holder else None)

    def __str__(self) -> str:
        return str(self.args[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.args[0]!r})"


class DuplicateTask(_Conflict):
    """The key was held, under ``on_conflict="raise"``. Has ``key`` and ``holder``."""


class LockTimeout(_Conflict):
    """The key did not come free in time. Has ``key`` and ``holder``."""


class TaskSkipped(_Conflict, TaskRevokedError):
    """The call was skipped for another. Has ``key`` and ``holder``."""
