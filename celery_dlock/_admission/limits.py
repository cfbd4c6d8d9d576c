"""The number that counts for a need: the task's own, the one it has asked for since, or an
operator's.
"""

import json
from functools import lru_cache
from typing import NamedTuple

from celery_dlock._admission.state import OVERRIDE, View, limits_of
from celery_dlock._admission.waiter import Waiter
from celery_dlock._base.values import LONGEST
from celery_dlock._core.ids import digest, token
from celery_dlock._core.needs import CALLS, MOST_UNITS, Need
from celery_dlock._keys.limits import LARGEST_LIMIT
from celery_dlock.backends._step import Guard, Has, Lacks, Put, micros

#: Longer than a waiter goes without a visit to a worker, which asks for its numbers anew.
_ASKED_FOR = 7200.0
_FOR_EVER = 100 * LONGEST


class Number(NamedTuple):
    """A row of a ``limit``."""

    #: The kind of need. For an override, ``rate`` or ``number``.
    kind: str
    number: float
    seconds: float
    per: float


def has_number(need: Need) -> bool:
    return need.kind in ("key", "rate", "quota") and need.facet != CALLS


def asking(waiter: Waiter, need: Need) -> Put:
    """Makes the task's older waiters follow this one's number."""
    data = json.dumps([need.kind, need.limit, need.seconds, need.per])
    id = _asker(waiter.task_name, need.kind)
    return Put(limits_of(need.key), id, token(), data, micros(_ASKED_FOR))


def overriding(key: str, number: float, per: float = 0.0) -> Put:
    """A number with no period serves any kind of need. A rate then keeps its own period."""
    data = json.dumps(["rate" if per else "number", number, 0, per])
    return Put(limits_of(key), OVERRIDE, token(), data, micros(_FOR_EVER))


def as_last_asked(waiter: Waiter, view: View) -> Waiter:
    needs = tuple(_as_last_asked(need, waiter, view) for need in waiter.needs)
    return waiter if needs == waiter.needs else waiter._replace(needs=needs)


def in_force(need: Need, view: View) -> tuple[Need, list[Guard]]:
    """The need with its override, if any, and the guard that the override is still the same."""
    if not (need.declared and has_number(need)):
        return need, []
    name = limits_of(need.key)
    if not (row := view[name].get(OVERRIDE)):
        return need, [Lacks(name, OVERRIDE)]
    match need.kind, read(row.data):
        case "rate", Number(_, 0):
            need = need._replace(limit=0)
        case "rate", Number(_, starts, _, per):
            interval = min((per or need.per) / starts, LONGEST / max(need.cost, need.limit, 1))
            need = need._replace(limit=need.limit or 1, seconds=interval)
        case kind, Number("number", units):
            need = need._replace(
                limit=min(int(units), MOST_UNITS if kind == "quota" else LARGEST_LIMIT)
            )
    return need, [Has(name, OVERRIDE, row.owner)]


@lru_cache(maxsize=64)
def read(data: str) -> Number | None:
    try:
        kind, *numbers = json.loads(data)
        return Number(str(kind), *(abs(float(each)) for each in numbers))
    except (ValueError, TypeError):
        return None


def _as_last_asked(need: Need, waiter: Waiter, view: View) -> Need:
    if not (waiter.task_name and has_number(need)):
        return need
    row = view[limits_of(need.key)].get(_asker(waiter.task_name, need.kind))
    if row and row.stamp > waiter.rank and (asked := read(row.data)):
        return need._replace(limit=int(asked.number), seconds=asked.seconds, per=asked.per)
    return need


@lru_cache(maxsize=1024)
def _asker(task_name: str, kind: str) -> str:
    return digest(f"{kind} {task_name}")
