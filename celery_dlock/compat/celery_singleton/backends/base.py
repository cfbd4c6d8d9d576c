"""What a backend of celery-singleton provides."""

from abc import ABC, abstractmethod


class BaseBackend(ABC):
    """Is built from ``singleton_backend_url`` and ``singleton_backend_kwargs``."""

    @abstractmethod
    def lock(self, lock: str, task_id: str, expiry: float | None = None) -> bool:
        """Store the task id for ``expiry`` seconds, if the lock is free. Says whether it was."""

    @abstractmethod
    def unlock(self, lock: str) -> None:
        """Free the lock."""

    @abstractmethod
    def get(self, lock: str) -> str | None:
        """The task id that the lock has."""

    @abstractmethod
    def clear(self, key_prefix: str) -> None:
        """Free every lock that starts so."""
