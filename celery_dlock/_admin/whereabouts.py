"""Finds one call by its task id."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from celery import Celery, states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from celery_dlock._admin import wording
from celery_dlock._admin.facts import Break, Trouble, Waiting
from celery_dlock._admin.lists import read_all
from celery_dlock._admin.survey import Caller, Survey
from celery_dlock._admin.wording import duration
from celery_dlock._admission import limits, rules, state
from celery_dlock._admission.rules import Lack, Standing
from celery_dlock._admission.state import View
from celery_dlock._celery.workflow.header import ENTRY
from celery_dlock._core.needs import CALLS, Need
from celery_dlock._holder import Holder

#: A call can show in several ways at once. The first of these says the most.
STATES = {
    "running": "is running",
    "overdue": "holds a lease that is no longer being renewed. Its worker may have died",
    "woken": "was woken, and is on its way to a worker",
    "waiting": "is waiting in line",
    "retrying": "is waiting in the broker, and tries again every few seconds",
    "aside": "is out of line, and stays in the store until a worker takes its message",
    "workflow": "stands for a whole exclusive workflow, whose last step has this id",
    "pending": "was sent and has not started. Equal calls are not sent meanwhile",
    "ended": "has run, and its minimum hold goes on",
    "elsewhere": "holds no key and waits for none",
}
_JOINS = "It joins the running call, and ends with the result of that."
_BY_HOLDER = {"running": "running", "shared": "running", "turn": "woken", "hold": "ended"}
_BY_WAITER = {"woken": "woken", "retrying": "retrying", "away": "aside"}
#: A call, as Celery's log names it.
_AS_LOGGED = re.compile(r"[^\[]*\[(.+)\]")
_MOST_HOLDERS = 5

C = TypeVar("C", Holder, Waiting)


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
    #: Seconds, for a timer or a pause.
    left: float | None
    #: Why the call can't have it now, if its holders and the waiters ahead do not say that.
    cause: str = ""

    @property
    def position(self) -> str:
        if self.need.kind in ("timer", "unpaused"):
            return f"{duration(self.left or 0)} left"
        if self.place:
            return f"place {self.place} of {self.length}"
        return "not in its line" if self.holders or self.cause or self.length else "free"


@dataclass
class Whereabouts:
    task_id: str
    task_name: str | None = None
    state: str = "elsewhere"
    #: Unix time since which it is in that state, if that is known.
    since: float | None = None
    queue: str | None = None
    priority: int = 0
    tenant: str | None = None
    trouble: Trouble | None = None
    #: By key: its leases.
    holds: dict[str, Holder] = field(default_factory=dict)
    waits_for: list[Place] = field(default_factory=list)
    #: By key: who broke its lease.
    broken: dict[str, Break] = field(default_factory=dict)
    #: What the result backend says, if the store does not know the call.
    result: str | None = None
    #: Sentences about it, and about its keys.
    notes: list[str] = field(default_factory=list)


def id_in(text: str) -> str:
    """The id in ``name[id]``, or else the text itself."""
    return found[1] if (found := _AS_LOGGED.fullmatch(text)) else text


def find(survey: Survey, text: str) -> Whereabouts | None:
    """``None`` if the store has no trace of it. A UUID may be in either case."""
    ids = dict.fromkeys((text, id_in(text), id_in(text).lower()))
    return next(filter(None, (_find(survey, id) for id in ids)), None)


def told(call: Whereabouts) -> Iterator[tuple[int, str]]:
    """The answer in sentences, each with its depth."""
    name = f"{call.task_name}[{call.task_id}]" if call.task_name else call.task_id
    yield 0, f"Call {name} {STATES[call.state]}."
    if call.since:
        yield 1, f"Since {wording.moment(call.since)}, for {wording.age(call.since)}"
    facts = {"queue": call.queue, "priority": call.priority, "group": call.tenant}
    if said := ", ".join(f"{name} {value}" for name, value in facts.items() if value):
        yield 1, said[0].upper() + said[1:]
    for key, holder in call.holds.items():
        yield 1, f"Key {key}: {wording.holder(holder)}"
    for place in call.waits_for:
        yield 1, f"Needs {wording.need(place.need)}: {place.position}"
        yield from [(2, place.cause)] if place.cause else ()
        yield from [(2, f"Behind {wording.call(place.behind)}")] if place.behind else ()
        yield from ((2, f"Held by {wording.holder(x)}") for x in place.holders[:_MOST_HOLDERS])
        if (more := len(place.holders) - _MOST_HOLDERS) > 0:
            yield 2, f"Held by {more} more"
    for key, record in call.broken.items():
        yield 1, f"Key {key} was broken {wording.broken(record)}"
    yield from ((1, note) for note in call.notes)
    if call.result:
        yield 1, f"The result backend says {call.result}"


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


def _find(survey: Survey, task_id: str) -> Whereabouts | None:
    found, order = Whereabouts(task_id), list(STATES)
    keys = survey.keys_with(lambda who: who.task_id == task_id)
    traces = list(_traces(survey, keys, task_id))
    found.broken = {k: x for k in survey.leases for x in survey.breaks(k) if x.task_id == task_id}
    if not traces:
        found.task_name = next((x.task_name for x in found.broken.values()), None)
        return found if found.broken else None
    found.state, who = min(traces, key=lambda trace: order.index(trace[0]))
    found.task_name, found.since = who.task_name, who.since
    if isinstance(who, Waiting):
        found.queue, found.priority, found.tenant = who.queue, who.priority, who.tenant
        found.trouble = who.trouble
        found.notes = [f"Warning: {wording.trouble(who)}."] if who.trouble else []
    if isinstance(who, Waiting) and found.state in ("waiting", "retrying"):
        found.waits_for = list(_places(survey, who))
        found.notes += [_JOINS] * who.joins
    else:
        found.holds = {k: x for k in keys for x in _leases(survey, k) if x.task_id == task_id}
    found.notes += [note for key in keys for note in survey.detail(key, 1).notes]
    return found


def _leases(survey: Survey, key: str) -> list[Holder]:
    return [*filter(None, [survey.reservation(key)]), *survey.holders(key), *survey.steps(key)]


def _traces(survey: Survey, keys: list[str], task_id: str) -> Iterator[tuple[str, Caller]]:
    def its(callers: Iterable[C | None]) -> list[C]:
        return [who for who in callers if who and who.task_id == task_id]

    holders = [x for key in keys for x in (*survey.holders(key), *survey.steps(key))]
    holders = its([*holders, *(x for key in survey.leases for x in survey.keyless(key))])
    waiters = its([*survey.lists.everyone, *(x for k in keys for x in survey.retrying.get(k, ()))])
    # First, since a woken call's entry says more than its turn.
    for waiter in map(survey.as_of_now, waiters):
        if waiter.state != "running":
            yield _BY_WAITER.get(waiter.state, "waiting"), waiter
    yield from ((_state_of(holder), holder) for holder in holders)
    yield from (("pending", x) for x in its(map(survey.reservation, keys)))


def _state_of(holder: Holder) -> str:
    if holder.task_name == ENTRY:
        return "workflow"
    return "overdue" if holder.overdue else _BY_HOLDER.get(holder.state, "running")


def _places(survey: Survey, who: Waiting) -> Iterator[Place]:
    """The rules themselves say what it lacks."""
    if not who.stored:
        yield from (_place(survey, who, need) for need in who.needs)
        return
    view = read_all(survey.store, list(dict.fromkeys(state.reads_of_waiter(who.stored))))
    waiter = limits.as_last_asked(who.stored, view)
    lacks = {lack.need: lack for lack in rules.check(waiter, view, Standing(0))[0]}
    for own in (lack for lack in lacks.values() if lack.need not in waiter.stages):
        yield Place(wording.timer_of(waiter), None, 0, None, [], own.seconds)
    for asked in (need for need in waiter.needs if need.facet != CALLS):
        place, lack = _place(survey, who, limits.in_force(asked, view)[0]), lacks.get(asked)
        is_timer = asked.kind in ("timer", "unpaused")
        if lack and (is_timer or (lack.closed and lack.timed)):
            place.left = lack.seconds
        if lack and not is_timer:
            place.cause = _cause(lack, place.need, view)
        if lack or not is_timer:
            yield place


def _place(survey: Survey, who: Waiting, need: Need) -> Place:
    line = [x for x in survey.waiters(need.key) if x.is_waiting and _shares(x, need)]
    index = next((n for n, other in enumerate(line) if other.entry == who.entry), None)
    return Place(
        need,
        place=None if index is None else index + 1,
        length=len(line),
        behind=line[index - 1] if index else None,
        holders=[] if need.kind == "timer" else survey.holders(need.key),
        left=None,
    )


def _shares(who: Waiting, need: Need) -> bool:
    return any(each.name == need.name for each in who.needs)


def _cause(lack: Lack, need: Need, view: View) -> str:
    if lack.closed and lack.timed:
        return f"It is paused for another {duration(lack.seconds)}"
    if lack.closed:
        is_set = view[state.limits_of(need.key)].get(state.OVERRIDE)
        return f"Its limit is {need.limit}" + (", by an override" if is_set else "")
    if need.kind == "rate":
        return f"Its next start is due in {duration(lack.seconds)}" if lack.seconds else ""
    if need.kind == "quota" or (need.kind == "key" and need.limit > 1):
        return f"{max(view[need.name].load, 0):,} of {need.limit:,} are taken"
    return ""
