"""Explains what beats, joins, debounces and workflows have stored on a key."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from celery import Celery

from celery_dlock._admin import wording, workflows
from celery_dlock._admin.facts import Waiting
from celery_dlock._admin.wording import duration, moment
from celery_dlock._celery.beat.record import Record
from celery_dlock._celery.locking import is_locked, locking_of
from celery_dlock._conditions import join
from celery_dlock._core.holders import holder_of, info_of
from celery_dlock.backends import Tenure
from celery_dlock.backends._contract import LOCK
from celery_dlock.errors import ConfigurationError

_MOST_STEPS = 5

Facets = Mapping[str, Sequence[Tenure]]


def on_key(app: Celery, facets: Facets, waiters: Sequence[Waiting]) -> list[str]:
    return [*_workflow(facets), *_debounces(app, waiters), *_join(facets)]


def on_tick(record: Record) -> str:
    beat, tick = record.sender, record.tick
    state = "is being sent" if tick.unconfirmed else "was sent"
    return (
        f"The last tick of the beat entry {tick.entry!r}, {wording.call(beat)}, {state} by the "
        f"beat on {beat.host}, pid {beat.pid}, {duration(record.age)} ago."
    )


def _workflow(facets: Facets) -> Iterator[str]:
    if not (leases := [x for x in facets.get(LOCK, ()) if workflows.workflow_of(x)]):
        return
    listed = (each for facet, each in facets.items() if _lists_messages(facet))
    steps, queued = workflows.running_steps(leases), sum(map(len, listed))
    by_id = {
        id: [x for x in leases if workflows.workflow_of(x) == id]
        for id in map(workflows.workflow_of, leases)
    }
    are_several = len(by_id) > 1
    who = f"{len(by_id)} exclusive workflows hold" if are_several else "An exclusive workflow holds"
    tasks = "Their tasks" if are_several else "Its tasks"
    yield f"{who} the key. {tasks}: {len(steps)} running, {queued} queued."
    for id, its in by_id.items():
        title = f"Running in {id}" if are_several else "Running"
        for step in workflows.running_steps(its)[:_MOST_STEPS]:
            yield f"{title}: {wording.holder(step)}."
    if not steps:
        left = duration(max(lease.remaining for lease in leases))
        yield f"Unless one of them starts, the workflow loses the key in {left}."


def _lists_messages(facet: str) -> bool:
    return facet.startswith("workflow.") and not facet.endswith((".end", ".running", ".idle"))


def _debounces(app: Celery, waiters: Sequence[Waiting]) -> Iterator[str]:
    for waiter in (who.stored for who in waiters if who.stored and who.stored.order):
        if (due := waiter.not_before / 1e6 - time.time()) > 0:
            latest = waiter.first / 1e6 + _longest_debounce(app, waiter.task_name) - time.time()
            bound = f", and in {duration(latest)} at the latest" if latest < math.inf else ""
            yield (
                f"{waiter.task_name} is debounced. "
                f"It is due in {duration(due)} unless another call comes{bound}."
            )


def _longest_debounce(app: Celery, task_name: str) -> float:
    with suppress(ConfigurationError):
        if (task := app.tasks.get(task_name)) and is_locked(task):
            return locking_of(task).options.debounce_max
    return math.inf


def _join(facets: Facets) -> Iterator[str]:
    for timer in facets.get(join.RETRY, ()):
        yield f"Joiners wait for the retry of {wording.call(holder_of(timer))}."
    for pointer in facets.get(join.POINTER, ()):
        ended = "failed" if info_of(pointer).get("failed") else "succeeded"
        run = wording.call(holder_of(pointer))
        yield f"The last run, {run}, {ended} at {moment(pointer.since)}. Its joiners end as it did."
