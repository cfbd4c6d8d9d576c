"""Reads what a backend has on its keys, and changes nothing."""

import fnmatch
import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import click
from celery import Celery, Task
from kombu.utils import json

from celery_dlock._celery.locking import locked_tasks, locking_of
from celery_dlock._celery.worker.direct.copies import UNACKNOWLEDGED
from celery_dlock._conditions import reservation
from celery_dlock._core.holders import holder_of
from celery_dlock._holder import Holder
from celery_dlock._waitlist.dispatch import ASIDE
from celery_dlock._waitlist.waiter import read
from celery_dlock.backends import Backend, Entry, Name
from celery_dlock.backends._contract import LOCK

_PAGE = 200


@dataclass(frozen=True)
class Parked:
    """An entry without its message. One that can't be read has only its id."""

    entry: str
    task_name: str | None = None
    task_id: str | None = None
    broker: str | None = None

    @classmethod
    def of(cls, entry: Entry) -> "Parked":
        if waiter := read(entry):
            info = waiter.info
            return cls(entry.id, info.task_name, info.task_id, info.broker)
        return cls(entry.id)


@dataclass
class Summary:
    key: str
    holders: list[Holder] = field(default_factory=list)
    #: With those that are kept aside.
    waiting: int = 0


@dataclass
class Detail:
    key: str
    holders: list[Holder]
    reservation: Holder | None
    waiters: list[Parked]
    aside: list[Parked]


def summaries(backend: Backend, pattern: str) -> list[Summary]:
    matches = _matcher(pattern)
    holders = {
        name.key: [holder_of(tenure) for tenure in tenures]
        for name, tenures in backend.scan()
        if name.facet == LOCK and matches(name.key)
    }
    waiting: dict[str, int] = defaultdict(int)
    if backend.waitlist:
        names = waitlists(backend, pattern)
        for name, length in zip(names, backend.waitlist.lengths(names), strict=True):
            waiting[name.key] += length
    return [
        Summary(key, holders.get(key, []), waiting[key]) for key in sorted({*holders, *waiting})
    ]


def waitlists(backend: Backend, pattern: str) -> list[Name]:
    """Without the list of messages that have left their line."""
    matches = _matcher(pattern)
    names = backend.waitlist.names() if backend.waitlist else []
    return sorted(name for name in names if name != UNACKNOWLEDGED and matches(name.key))


def parked(backend: Backend, name: Name) -> list[Parked]:
    """The whole of one list, in order."""
    if backend.waitlist is None:
        return []
    # From the back: as waiters leave the front, the others move towards the pages yet to be read.
    found = {
        (entry.rank, entry.id): Parked.of(entry)
        for skip in reversed(range(0, backend.waitlist.length(name), _PAGE))
        for entry in backend.waitlist.first(name, _PAGE, skip)
    }
    return [found[place] for place in sorted(found)]


def look_up(app: Celery, backend: Backend, name: str, args: Any, kwargs: Any) -> list[Detail]:
    """The key with this name, or else the keys of a call of the task with this name."""
    is_call = args is not None or kwargs is not None
    as_key = _detail(backend, name)
    if not is_call and as_key != Detail(name, [], None, [], []):
        return [as_key]
    if task := next((each.task for each in locked_tasks(app) if each.task.name == name), None):
        return [_detail(backend, key) for key in _keys(task, args or [], kwargs or {})]
    if is_call:
        raise click.ClickException(f"this app has no exclusive task named {name!r}")
    return [as_key]


def _keys(task: Task, args: list[Any], kwargs: dict[str, Any]) -> list[str]:
    args, kwargs = json.loads(json.dumps([args, kwargs]))  # As a worker would read them.
    try:
        inspect.signature(task.run).bind(*args, **kwargs)
    except TypeError as error:  # No fault, if the key does not depend on what is missing.
        click.echo(f"Warning: this may be the key of no real call: {error}", err=True)
    try:
        return locking_of(task).options.keys(args, kwargs)
    except Exception as error:  # A key function may raise anything.
        raise click.ClickException(f"this call has no key: {error!r}") from None


def _detail(backend: Backend, key: str) -> Detail:
    return Detail(
        key,
        holders=[holder_of(tenure) for tenure in backend.inspect(Name(key))],
        reservation=next(map(holder_of, backend.inspect(Name(key, reservation.FACET))), None),
        waiters=parked(backend, Name(key)),
        aside=parked(backend, Name(key, ASIDE)) if key else [],
    )


def _matcher(pattern: str) -> Callable[[str], bool]:
    glob = re.compile(fnmatch.translate(pattern))
    return lambda key: key == pattern or bool(glob.match(key))
