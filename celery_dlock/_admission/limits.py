"""The number that counts for a need: the task's own, the one it has asked for since, or an
operator's.
"""

import json
from functools import lru_cache

from celery_dlock._admission.state import OVERRIDE, View, limits_of
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.ids import digest, token
from celery_dlock._core.needs import CALLS, Need
from celery_dlock._values import LONGEST
from celery_dlock.backends._step import Guard, Has, Lacks, Put, micros

#: Longer than a waiter goes without a visit to a worker, which asks for its numbers anew.
_ASKED_FOR = 7200.0
_FOR_EVER = 100 * LONGEST


def has_number(need: Need) -> bool:
    return need.kind in ("key", "rate", "quota") and need.facet != CALLS


def asking(waiter: Waiter, need: Need) -> Put:
    """Makes the task's older waiters follow this one's number."""
    data = json.dumps([need.kind, need.limit, need.seconds])
    id = _asker(waiter.task_name, need.kind)
    return Put(limits_of(need.key), id, token(), data, micros(_ASKED_FOR))


def overriding(key: str, number: float, *, is_rate: bool) -> Put:
    """For a rate, ``number`` is in starts a second. A plain number may serve any kind of need."""
    data = json.dumps(["rate" if is_rate else "number", number, 0])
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
        case "rate", (_, 0, _):
            need = need._replace(limit=0)
        case "rate", (_, number, _):
            need = need._replace(limit=need.limit or 1, seconds=1 / number)
        case _, ("number", number, _):
            need = need._replace(limit=int(number))
    return need, [Has(name, OVERRIDE, row.owner)]


def read(data: str) -> tuple[str, float, float] | None:
    """The kind, the number and the seconds in a row of a ``limit``."""
    try:
        kind, number, seconds = json.loads(data)
        return str(kind), abs(float(number)), abs(float(seconds))
    except (ValueError, TypeError):
        return None


def _as_last_asked(need: Need, waiter: Waiter, view: View) -> Need:
    if not (waiter.task_name and has_number(need)):
        return need
    row = view[limits_of(need.key)].get(_asker(waiter.task_name, need.kind))
    if row and row.stamp > waiter.rank and (asked := read(row.data)):
        return need._replace(limit=int(asked[1]), seconds=asked[2])
    return need


@lru_cache(maxsize=1024)
def _asker(task_name: str, kind: str) -> str:
    return digest(f"{kind} {task_name}")
