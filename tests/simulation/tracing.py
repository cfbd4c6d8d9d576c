"""Prints each step of a run."""

import re

from celery_dlock._admission.waiter import load
from celery_dlock.backends import Name
from celery_dlock.backends._step import Delete, Push, Put, Spend, Step, is_index
from tests.simulation.celery_side import Trip
from tests.simulation.worker import Request

_SHOWN = ("priority", "retries", "fails", "revoked_at", "seconds", "size", "halves")
_SIGNS = {Put: "+", Delete: "-", Push: ">", Spend: "$"}


class Printer:
    def begin(self, world):
        self._world, self._calls = world, {}
        case = world.case
        print(*(f"{k}={v}" for k, v in vars(case).items() if k != "calls"))
        for number, call in enumerate(case.calls):
            print(f"call{number}: {call.kind_name} {call.a} {call.b} at {call.at:.4f}", end=" ")
            print(*(f"{x}={getattr(call, x)}" for x in _SHOWN))

    def step(self, process, visit, action, args):
        result = action(*args)
        who = f"{process.name} {visit.call.id if visit else '-'}"
        if args and isinstance(args[0], Step):
            batches = map(self._batch, args[0].batches, result.stamps)
            self._print(who, "store", *filter(None, batches))
        else:
            self._print(who, action.__name__.strip("_"), *map(_show, args))
        return result

    def fault(self, process, fault):
        self._print(process.name, fault.value.upper(), f"at step {self._world.steps}")

    def expiry(self, name, owner):
        self._print("store", "expired", _show(name), owner)

    def _batch(self, batch, stamp):
        """Its changes, without the sweep's indexes and the counts."""
        shown = []
        for change in batch.changes:
            if type(change) is Put and change.name.facet == "@waiters":
                self._calls[change.id] = load(change.data).task_id or change.id
        for change in batch.changes:
            name = getattr(change, "name", None)
            if name and not is_index(name) and name.facet not in ("@backlog", "@messages"):
                id = getattr(change, "id", "")
                shown.append(
                    f"{_SIGNS.get(type(change), '~')}{_show(name)}:{self._calls.get(id, id)}"
                )
        return shown and f"{'' if stamp else 'NOT'}({' '.join(shown)})"

    def _print(self, *words):
        text = re.sub(r"\b([0-9a-f]{2})[0-9a-f]{18,}([0-9a-f]{3})", r"\1\2", " ".join(words))
        print(f"{self._world.scheduler.time:9.4f} {text}")


def _show(value):
    match value:
        case Name(key, facet):
            return key if facet == "lock" else f"{key}/{facet}"
        case Trip(message):
            header = message.headers["dlock"]
            fields = (f"{x}={header[x]}" for x in ("reason", "turn", "twin") if header.get(x))
            return " ".join([message.headers["id"], *fields])
        case Request():
            return ""
    return str(value)
