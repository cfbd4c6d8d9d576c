"""Applies a task's ``autoretry_for`` to an error that its body did not raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import Task
from celery.app.autoretry import add_autoretry_behaviour
from celery.app.task import Context

from celery_dlock.errors import ConfigurationError


class _Failing:
    """The task, with a body that only raises. Celery adds its own retry rules to it."""

    def __init__(self, task: Task, error: Exception) -> None:
        self._task, self._error = task, error

    def __getattr__(self, name: str) -> Any:
        if name in ("_orig_run", "override_max_retries"):
            raise AttributeError(name)
        return getattr(self._task, name)

    def run(self) -> None:
        raise self._error


@contextmanager
def as_in_the_body(task: Task, request: Context) -> Iterator[None]:
    """For the user's ``lock_key`` and ``lock_needs`` functions, which run before the body."""
    try:
        yield
    except Exception as error:
        if request.called_directly or isinstance(error, ConfigurationError):
            raise
        add_autoretry_behaviour(failing := _Failing(task, error))
        failing.run()
