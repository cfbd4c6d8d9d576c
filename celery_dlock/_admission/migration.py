"""Moves the waitlists of releases 0.1 and 0.2 into lines.

An entry is removed only after it has been parked anew, and parking it twice changes nothing. So any
process may do this at any time, and may be killed at any point.
"""

import json
import time
from collections.abc import Iterable
from typing import Any

from celery_dlock._admission import changes, rules, state
from celery_dlock._admission.link import Link
from celery_dlock._admission.rules import Lack
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.call import attempt_of, tag_of
from celery_dlock._core.events import logger
from celery_dlock._core.holders import Caller, info_of
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import Need, read_needs
from celery_dlock.backends import Backend, Name
from celery_dlock.backends._step import Batch, Load, Put, micros
from celery_dlock.backends._version1 import OldData, OldEntry
from celery_dlock.errors import BackendUnavailable

_PAGE = 50
#: The old facet of the entries that had no place in line.
_ASIDE = "aside"
#: Such an entry may be the copy of a message that an old worker is about to acknowledge.
_ASIDE_DUE = 10.0
#: Stood in for the message of a waiter that blocked in its own process, and renewed its entry.
_NO_MESSAGE = b"lingering"


def ensure(link: Link) -> None:
    """Before a process first relies on a line, or a new call would pass the old ones."""
    if not link.known.is_migrated:
        run(link)


def run(link: Link) -> None:
    if old := link.backend.old:
        _move_lists(link, old)
    link.known.is_migrated = True


def end_turn(backend: Backend, needs: Iterable[Need], turn: str) -> None:
    """For a call that an old worker has woken. A step can't take over a lease in an old record."""
    for name in (need.name for need in needs if need.is_lease):
        if any(x.owner == turn and "rank" in info_of(x) for x in backend.inspect(name)):
            backend.release(name, turn, keep_hold=False)


def _move_lists(link: Link, old: OldData) -> None:
    for name in old.lists():
        try:
            while entries := old.entries(name, _PAGE):
                link.ask([batch for entry in entries for batch in _parking(name, entry)])
                old.remove(name, [entry.id for entry in entries])
        except BackendUnavailable as error:
            link.now()  # Raises if the whole store is away.
            logger.warning("The old waitlist of key %r can't be moved yet: %s", name.key, error)


def _parking(name: Name, entry: OldEntry) -> list[Batch]:
    text, _, message = entry.data.partition(b"\n")
    if message == _NO_MESSAGE:
        return []
    try:
        waiter = _waiter_of(name, entry, json.loads(text), message)
        due_in = changes.stay_seconds(waiter, time.time()) if waiter.lines else _ASIDE_DUE
        stored = changes.stored(waiter, message.decode("ascii"), due_in)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        logger.error("Entry %s on key %r is kept aside: it can't be read", entry.id, name.key)
        data = entry.data.decode("ascii", "backslashreplace")
        aside = Name(name.key or "unknown", state.ASIDE)
        return [Batch((), [Put(aside, entry.id, "", data, entry.rank, "zero")])]
    batches = [Batch([changes.is_absent(waiter)], stored)]
    if waiter.order:
        latest = state.latest_of(waiter)
        put = Put(latest, "latest", "", "", micros(changes.LONGEST_STAY), weight=waiter.order)
        batches.append(Batch([Load(latest, 0, waiter.order)], [put]))
    return batches


def _waiter_of(name: Name, entry: OldEntry, info: dict[str, Any], message: bytes) -> Waiter:
    """Release 0.1 stored no needs. Such a waiter needs the key of its line."""
    caller = Caller(str(info["task_name"]), str(info["task_id"]))
    key = name.key or str(caller.task_name)
    needs = read_needs(info.get("needs", []))
    if info["v"] != 1 or needs is None or not float(info["turn"]) > 0:
        raise ValueError(info)
    needs = tuple(map(_as_now, needs)) or (Need(key, limit=int(info["limit"])),)
    own = sorted(need.name for need in needs if need.stays or need.kind == "key")
    packed = _json_in(message)
    headers, id = packed.get("headers") or {}, str(info.get("id") or entry.id)
    waiter = Waiter(
        id=id if entry.id.startswith(id) else entry.id,
        home=own[0] if own else Name(needs[0].key),
        needs=needs,
        ttl=float(info["turn"]),
        task_name=str(caller.task_name),
        task_id=str(caller.task_id),
        tag=tag_of(caller, attempt_of(headers)),
        broker=str(info["broker"]),
        queue=str(packed.get("queue") or packed.get("routing_key") or ""),
        since=float(info.get("since") or entry.rank / 1e6),
        until=float(info.get("until", 0)),
        peers=digest(str(caller.task_name)) if info["lane"] else "",
        # No call that comes from now on is older, whatever its sender's clock said.
        order=micros(min(float(info["sent"]), time.time())) if info["lane"] else 0,
        rank=entry.rank,
        joined=entry.rank,
    )
    if name.facet == _ASIDE:
        return changes.renewed(waiter, reason="due")
    return changes.renewed(waiter, lines=rules.lines_for(waiter, [Lack(waiter.stages[0])]))


def _as_now(need: Need) -> Need:
    return Need.rate(need.key, need.seconds, need.limit) if need.kind == "rate" else need


def _json_in(message: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(message))
    except (ValueError, TypeError):  # It is kept aside once it can't be published.
        return {}
