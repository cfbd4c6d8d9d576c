"""Judges the messages that reached the broker. Each breach is a sentence."""

import itertools
from collections import defaultdict

from tests.faults.beats.terms import INTERVAL

#: Seconds that a beat may take on a busy machine, from recording a tick to publishing it.
_SLACK = 1.0


def crontab_breaches(messages, faults, minutes):
    """Each minute has one task id. It comes again only if a fault struck one of its senders."""
    by_id, by_minute = defaultdict(list), defaultdict(list)
    for message in sorted(messages, key=lambda message: message["at"]):
        by_id[message["id"]].append(message)
    for task_id, copies in by_id.items():
        by_minute[int(copies[0]["clock"] // 60)].append(task_id)
        if sum(not _was_struck(copy, faults) for copy in copies) > 1:
            yield f"task {task_id} was sent {len(copies)} times, with no fault to explain it"
    for minute in sorted({*minutes, *by_minute}):
        count = len(by_minute[minute])
        if count > 1 or (count == 0 and minute in minutes):
            yield f"minute {minute} was sent as {count} tasks"


def interval_breaches(messages, faults, end):
    """No gap is short. It may stretch by one interval for each fault in it."""
    times = sorted(message["at"] for message in messages)
    if not times:
        yield "the interval was never sent"
    for earlier, later in itertools.pairwise([*times, end]):
        gap = later - earlier
        allowed = 1 + sum(earlier - _SLACK <= fault["at"] <= later for fault in faults)
        is_thawed = any(x["kind"] == "thaw" and abs(x["at"] - earlier) < _SLACK for x in faults)
        too_short = gap < INTERVAL - _SLACK and later != end and not is_thawed
        if too_short or gap > allowed * INTERVAL + _SLACK:
            yield f"a gap of {gap:.1f} s in an interval of {INTERVAL} s"


def _was_struck(message, faults):
    return any(
        fault["beat"] == message["beat"] and abs(fault["at"] - message["at"]) < _SLACK
        for fault in faults
    )
