"""Finds the app that a `Lock` belongs to. Celery's current app is known to one thread only."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import _state

from celery_dlock.errors import ConfigurationError


def this_thread_s_app() -> Any:
    return _state._tls.current_app


def find_app(what_matters: Callable[[Any], object]) -> Any:
    """Of several configured apps any will do, if ``what_matters`` is the same for all."""
    if app := this_thread_s_app():
        return app
    if (app := _state.default_app) and app.main != "default":  # Not one that Celery made up.
        return app
    candidates = {}
    for app in list(_state._get_active_apps()):
        with suppress(ConfigurationError):
            place = repr(what_matters(app))  # First, since reading a setting loads them all.
            if any(app.conf.changes.values()) or app._config_source:
                candidates[place] = app
    if len(candidates) > 1:
        names = ", ".join(sorted(repr(app.main) for app in candidates.values()))
        raise ConfigurationError(
            f"this thread has no current Celery app, and the process has several ({names}) that "
            "lock in different places. Call set_default() on the one that Lock should use"
        )
    return candidates.popitem()[1] if candidates else _state.get_current_app()


def running_request() -> object:
    """The request of the innermost task that a worker or ``apply()`` runs in this thread."""
    for task in reversed(_state._task_stack.stack):
        for request in reversed(task.request_stack.stack):
            if not request.called_directly:
                return request
    return None
