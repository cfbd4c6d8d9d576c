"""Releases 0.1 and 0.2 on a cluster, where they kept their records in 16 other slots.

No step can see those. So while there are signs of such a release, a request of its own comes before
each step. It looks for old records, and leaves a mark that old workers can't read.

A note in the store tells all processes whether to do so. It is ``none``, or the time at which to
search for signs again. Each step checks it, so a cluster without signs pays no request for this.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from operator import not_
from typing import TYPE_CHECKING

import redis

from celery_dlock.backends._contract import Name
from celery_dlock.backends._redis.old import RedisOldData, old_record
from celery_dlock.backends._redis.scripts import OLD, UPKEEP, Call
from celery_dlock.backends._redis.server import Server
from celery_dlock.backends._step import Extend, Push, Put, Row, Spend, Step, is_list, micros
from celery_dlock.backends._version1 import OldRecord
from celery_dlock.errors import BackendUnavailable

if TYPE_CHECKING:
    from celery_dlock.backends._redis.single import RedisBackend

#: Their scripts. A server that has one in its cache has had such a worker, even an idle one.
_SCRIPTS = (
    "47242be59f07026bcd1bdeac510862e18ec4b3d5",
    "1be923a0997e4d26dc6add06c07546061ba67663",
    "e5377b1f5f0357979d116b39a73fef039181fe49",
)
_MINUTE, _HOUR = 60, 3600


class MaybeOld(Exception):
    """The note is not ``none``, so the step has changed nothing."""

    def __init__(self, is_due: int) -> None:
        self.is_due = bool(is_due)


class OldSlots(RedisOldData):
    def __init__(self, backend: "RedisBackend") -> None:
        super().__init__(backend)
        self._in_use_until = 0.0

    @property
    def in_use(self) -> bool:
        """Whether this process has lately learnt of signs, and so need not ask the note."""
        return time.monotonic() < self._in_use_until

    def consider(self, note: MaybeOld, *, may_search: bool) -> None:
        if note.is_due and may_search:
            with suppress(BackendUnavailable):
                self._note(_MINUTE)  # Meanwhile no one else searches.
                found = self._has_scripts() or self.lists() or any(self.records())
                self._note(_HOUR if found else None)
                if not found:
                    return
        self._in_use_until = time.monotonic() + _MINUTE

    def look_for_workers(self) -> None:
        """One may have started since the last search."""
        with suppress(BackendUnavailable):
            if self._has_scripts():
                self._note(_HOUR)

    def claim(self, step: Step, hurry: float | None) -> None:
        """Raises `OldRecord`, or marks the old place of each record that may get a row."""
        slots: dict[bytes, list[tuple[Name, tuple[int, int]]]] = defaultdict(list)
        for name, ends in _ends(step).items():
            slots[self._keys.json_root(name)].append((name, ends))
        for records in slots.values():
            keys = [self._keys.json_record(name) for name, _ in records]
            times = [end // 1000 for _, ends in records for end in ends]
            call = Call(OLD, keys, [b"claim", *times], not_ if any(times) else None)
            if found := self._backend._run(None, call, hurry):
                index, text, now = found
                raise old_record(records[index - 1][0], text, now)

    def convert(self, record: OldRecord, rows: Sequence[Row]) -> None:
        # If this stops halfway, steps still meet the old record, and convert it again.
        self._store(record, rows, replacing=b"")
        end = max((row.at // 1000 for row in rows), default=0)
        self.swap(record, f'{{"v":2,"until":{end}}}', end)

    def _note(self, seconds: int | None) -> None:
        args = (b"note", "none" if seconds is None else micros(seconds))
        self._backend._run(None, Call(UPKEEP, self._backend._shared_keys, args))

    def _has_scripts(self) -> bool:
        servers = self._backend._servers(replicas=False)
        return any(self._backend._ask_each(servers, _has_a_script, len(servers)).values())


def _has_a_script(server: Server) -> bool:
    for sha in _SCRIPTS:
        with suppress(redis.exceptions.NoScriptError):
            server.command("EVALSHA", sha, 0, "nothing")  # SCRIPT EXISTS would need a permission.
            return True
    return False


def _ends(step: Step) -> dict[Name, tuple[int, int]]:
    """Each record of the step, and the latest end that it may get: from now, and as a time."""
    ends = dict.fromkeys(step.names(), (0, 0))
    for change in (change for batch in step.batches for change in batch.changes):
        match change:
            case Put(name, at=at, base="zero"):
                ends[name] = (ends[name][0], max(ends[name][1], at))
                continue
            case Put(name, at=span) | Extend(name, micros=span):
                pass
            case Push(name, micros=span, lead=more) | Spend(name, micros=span, grain=more):
                span += more
            case _:
                continue
        ends[name] = (max(ends[name][0], span, 1000), ends[name][1])
    return {name: both for name, both in ends.items() if not is_list(name)}
