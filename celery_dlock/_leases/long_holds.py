"""Warns of a hold that is far longer than any other that this process has seen of the task."""

import os

from celery_dlock._core.events import logger, who
from celery_dlock._leases.lease import HeldLease

_FACTOR = 3
_LEAST = 60.0
#: What is long for a task of which no run has ended yet.
_UNKNOWN = 900.0
_ROOM = 10_000


class LongHolds:
    def __init__(self) -> None:
        #: The longest hold so far, by the task's name or else by the key.
        self._longest: dict[str, float] = {}

    def record(self, held: HeldLease, now: float) -> None:
        """Not a hold that was lost: an operator may have broken it because it hung."""
        name, seconds = held.caller.task_name or held.name.key, now - held.started
        if seconds > self._longest.get(name, -1) and not held.loss:
            if len(self._longest) >= _ROOM:
                self._longest.clear()
            self._longest[name] = seconds

    def look_at(self, held: HeldLease, now: float) -> None:
        longest = self._longest.get(held.caller.task_name or held.name.key)
        usual = _UNKNOWN if longest is None else max(_FACTOR * longest, _LEAST)
        if held.is_first and not held.was_long and (seconds := now - held.started) > usual:
            held.was_long = True
            logger.warning(
                "%s in pid %d has held key %r for %.0f s, which is unusually long%s",
                who(*held.caller),
                os.getpid(),
                held.name.key,
                seconds,
                "" if longest is None else f": its longest hold until now took {longest:.1f} s",
            )
