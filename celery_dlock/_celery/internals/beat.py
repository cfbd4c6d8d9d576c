"""Every private API of Celery's beat, and of django-celery-beat, that we use."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING, Protocol, TypeVar

from celery import Celery
from celery.local import Proxy

if TYPE_CHECKING:
    from celery.beat import ScheduleEntry, Scheduler

T = TypeVar("T")


class Service(Protocol):
    app: Celery
    scheduler: Scheduler


def unwrapped(app: Celery) -> Celery:
    """The app itself, if this is ``current_app``."""
    return app._get_current_object() if issubclass(type(app), Proxy) else app


def altered(entry: T, **attributes: object) -> T:
    """A shallow copy. `copy.copy` would call the constructor, whose arguments vary by class."""
    other = object.__new__(type(entry))
    vars(other).update(vars(entry), **attributes)
    return other


def one_off_revision(entry: ScheduleEntry) -> str:
    """For a one-off entry of django-celery-beat, a text that changes when it is enabled again."""
    model = getattr(entry, "model", None)
    return str(model.date_changed) if getattr(model, "one_off", False) else ""


def sync(scheduler: Scheduler) -> None:
    scheduler._do_sync()


def rebuild_heap(scheduler: Scheduler) -> None:
    scheduler._heap = None


def postpone(scheduler: Scheduler, entry: ScheduleEntry, seconds: float) -> float | None:
    """Before 5.7, an entry that is first in the heap and not due holds up all the others.

    Returns the seconds until the entry that is first now, or ``None`` if this one was not first.
    """
    heap = scheduler._heap
    if not heap or heap[0].entry is not entry:
        return None
    heapq.heapreplace(heap, heap[0]._replace(time=scheduler._when(entry, seconds)))
    return min(max(heap[0].time - scheduler._when(entry, 0), 0), scheduler.max_interval or 0)
