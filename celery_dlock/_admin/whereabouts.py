"""Finds one call by its task id."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from celery import Celery, states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from celery_dlock._admin.facts import Break, Waiting
from celery_dlock._admin.survey import Caller, Survey
from celery_dlock._admin.wording import duration
from celery_dlock._celery.worker.direct.copies import UNACKNOWLEDGED
from celery_dlock._core.needs import Need
from celery_dlock._holder import Holder
from celery_dlock._waitlist.dispatch import ASIDE
from celery_dlock._waitlist.needs import time_left
from celery_dlock.backends import Name

#: A call can show in several ways at once. The first of these says the most.
STATES = {
    "running": "is running",
    "handed": "was handed to a worker, which has not acknowledged it yet",
    "woken": "was woken, and is on its way to a worker",
    "waiting": "is waiting in line",
    "retrying": "is waiting in the broker, and tries again every few seconds",
    "aside": "is kept aside, since it can't be published",
    "pending": "was sent and has not started. Equal calls are not sent meanwhile",
    "ended": "has run, and its minimum hold goes on",
    "elsewhere": "holds no key and waits for none",
}
_JOINS = "It joins the running call, and ends with the result of that."
_BY_HOLDER = {"running": "running", "shared": "running", "turn": "woken", "hold": "ended"}
_BY_WAITER = {"running": "running", "woken": "woken", "retrying": "retrying"}


@dataclass
class Place:
    """One thing that a waiting call needs."""

    need: Need
    #: From 1. ``None`` if the call is not in this line.
    place: int | None
    length: int
    #: The waiter just ahead of it.
    behind: Waiting | None
    holders: list[Holder]
    #: Seconds, for a timer.
    left: float | None

    @property
    def position(self) -> str:
        if self.left is not None:
            return f"{duration(self.left)} left"
        return f"place {self.place} of {self.length}" if self.place else "not in its line"


@dataclass
class Whereabouts:
    task_id: str
    task_name: str | None = None
    state: str = "elsewhere"
    #: Unix time since which it is in that state, if that is known.
    since: float | None = None
    #: By key: its leases.
    holds: dict[str, Holder] = field(default_factory=dict)
    waits_for: list[Place] = field(default_factory=list)
    #: By key: who broke its lease.
    broken: dict[str, Break] = field(default_factory=dict)
    #: What the result backend says, if the store does not know the call.
    result: str | None = None
    #: Sentences about it, and about its keys.
    notes: list[str] = field(default_factory=list)


def find(survey: Survey, task_id: str) -> Whereabouts | None:
    """``None`` if the store has no trace of it."""
    found, order = Whereabouts(task_id), list(STATES)
    keys = survey.keys_with(lambda who: who.task_id == task_id)
    traces = [(state, who) for state, who in _traces(survey, keys) if who.task_id == task_id]
    found.broken = {k: x for k in survey.leases for x in survey.breaks(k) if x.task_id == task_id}
    if not traces:
        found.task_name = next((x.task_name for x in found.broken.values()), None)
        return found if found.broken else None
    found.state, who = min(traces, key=lambda trace: order.index(trace[0]))
    found.task_name, found.since = who.task_name, who.since
    if isinstance(who, Waiting) and found.state in ("waiting", "retrying"):
        places = (_place(survey, who, need) for need in who.needs)
        found.waits_for = [place for place in places if place.left != 0]  # A timer has ended.
        found.notes = [_JOINS] * who.joins
    else:
        found.holds = {k: x for k in keys for x in _leases(survey, k) if x.task_id == task_id}
    found.notes += [note for key in keys for note in survey.detail(key).notes]
    return found


def result_of(app: Celery, task_id: str) -> str | None:
    """Its state, with the error if it has one. Never its value. ``None`` for PENDING."""
    if isinstance(app.backend, DisabledBackend | RPCBackend):
        return None
    meta = app.backend.get_task_meta(task_id, cache=False)
    if meta["status"] == states.PENDING:
        return None
    error = meta.get("result")
    when = f" at {meta['date_done']}" if meta.get("date_done") else ""
    return f"{meta['status']}{when}" + (f": {error!r}" if isinstance(error, Exception) else "")


def _leases(survey: Survey, key: str) -> list[Holder]:
    return [*filter(None, [survey.reservation(key)]), *survey.steps(key), *survey.holders(key)]


def _traces(survey: Survey, keys: list[str]) -> Iterator[tuple[str, Caller]]:
    for key in keys:
        yield from ((_BY_HOLDER.get(x.state, "running"), x) for x in survey.holders(key))
        yield from (("running", x) for x in survey.steps(key))
        for waiter in (*survey.waiters(key), *survey.retrying.get(key, ())):
            yield _BY_WAITER.get(waiter.state, "waiting"), waiter
        yield from (("aside", x) for x in survey.entries(Name(key, ASIDE)))
        yield from (("pending", x) for x in filter(None, [survey.reservation(key)]))
    yield from (("running", x) for key in survey.leases for x in survey.keyless(key))
    yield from (("handed", x) for x in survey.entries(UNACKNOWLEDGED))


def _place(survey: Survey, who: Waiting, need: Need) -> Place:
    line = survey.entries(need.name)
    index = next((n for n, other in enumerate(line) if other.id == who.id), None)
    is_timer = need.kind == "timer"
    return Place(
        need,
        place=None if index is None else index + 1,
        length=len(line),
        behind=line[index - 1] if index else None,
        holders=[] if is_timer else survey.holders(need.key),
        left=max(time_left(survey.backend, need), 0) if is_timer else None,
    )
