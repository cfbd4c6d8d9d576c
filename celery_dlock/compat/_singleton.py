"""celery-singleton's exceptions. Stored results name this module, so it must not move."""

from celery_dlock.errors import DlockError


class CelerySingletonException(DlockError):
    """The base of `DuplicateTaskError`."""


class DuplicateTaskError(CelerySingletonException):
    """An equal call is queued or running, and has the id ``task_id``."""

    def __init__(self, message: str, task_id: str) -> None:
        super().__init__(message, task_id)
        self.task_id = task_id

    def __str__(self) -> str:
        return str(self.args[0])
