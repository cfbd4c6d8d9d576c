"""Prints each step of a run."""

import re

from celery_dlock._celery.broker.messages import StoredMessage
from celery_dlock._core.holders import holder_of
from celery_dlock._waitlist.waiter import read
from celery_dlock.backends import Answer, Claim, Entry, Name, Released, Tenure
from tests.simulation.store import Leases, Lists


class Printer:
    def begin(self, world):
        self._world = world
        case = world.case
        print(*(f"{k}={v}" for k, v in vars(case).items() if k != "calls"))
        for number, call in enumerate(case.calls):
            print(f"call{number}: {call.kind_name} {call.a} {call.b} at {call.at:.4f}", end=" ")
            print(f"retries={call.retries} fails={call.fails} revoked_at={call.revoked_at:.4f}")

    def step(self, process, visit, action, args, terms):
        result = action(*args, **terms)
        shown = [_show(x) for x in args if not isinstance(x, Leases | Lists)]
        answer = "" if result is None else f"-> {_show(result)}"
        who = f"{process.name} {visit.call.id if visit else '-'}"
        self._print(who, action.__name__.strip("_"), *shown, answer)
        return result

    def fault(self, process, fault):
        self._print(process.name, fault.value.upper(), f"at step {self._world.steps}")

    def expiry(self, name, owner):
        self._print("store", "expired", _show(name), owner)

    def _print(self, *words):
        text = re.sub(r"\b([0-9a-f]{4})[0-9a-f]{16,}([0-9a-f]{4})", r"\1\2", " ".join(words))
        print(f"{self._world.scheduler.time:9.4f} {text}")


def _show(value):
    for kind, show in _SHOWN.items():
        if isinstance(value, kind):
            return show(value)
    return str(value)


def _message(message):
    header = message.headers["dlock"]
    fields = (f"{name}={header[name]}" for name in ("reason", "turn", "twin") if name in header)
    return " ".join([message.headers["id"], *fields])


_SHOWN = {
    Name: lambda name: name.key if name.facet == "lock" else f"{name.key}/{name.facet}",
    Claim: lambda c: c.owner + " fair" * c.fair + f" replacing {c.replacing}" * bool(c.replacing),
    Tenure: lambda t: f"{holder_of(t).task_id or t.owner}:{holder_of(t).state}",
    Answer: lambda a: f"{'ok' if a.fence else 'refused'} {_show([*a.holders, *a.also])}",
    Released: lambda r: " ".join(name for name in r._fields if getattr(r, name)),
    Entry: lambda entry: f"{read(entry).info.task_id}:{entry.id}",
    StoredMessage: _message,
    bytes: lambda data: read(Entry("", 0, data)).info.task_id,
    list: lambda items: f"[{', '.join(map(_show, items))}]",
}
