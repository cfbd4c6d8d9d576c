"""What each asyncio task holds. Tasks share a thread, so the thread's scope can't say."""

import asyncio
from typing import Any

from celery_dlock._leases.lease import HeldLease
from celery_dlock._leases.scope import ReentryScope
from celery_dlock._process.runtime import runtime


def current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # No loop is running.
        return None


def scope_of(task: asyncio.Task[Any]) -> ReentryScope:
    return runtime.state_of(task, _new_scope)


def held_by_current_task() -> list[HeldLease]:
    return scope_of(task).held() if (task := current_task()) else []


def _new_scope(task: asyncio.Task[Any]) -> ReentryScope:
    scope = ReentryScope()
    task.add_done_callback(lambda _: scope.abandon())
    return scope
