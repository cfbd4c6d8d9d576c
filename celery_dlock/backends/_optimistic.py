"""One request to acquire a free key, and one to release it, on a store that compares and swaps.

Both requests guess: that the key has no cell, and that no one has changed the cell since. A wrong
guess changes nothing, and `SwapBackend` then does the work.
"""

import time
from abc import abstractmethod
from functools import partial
from typing import NamedTuple

from celery_dlock.backends._contract import Answer, Claim, Name, Released
from celery_dlock.backends._record import Record
from celery_dlock.backends._swap import Cell, SwapBackend
from celery_dlock.errors import BackendUnavailable

#: How many cells are remembered. Some leases, such as done markers, are never released.
_MOST = 4096
#: After this share of its TTL, a lease has probably been renewed, which changes its cell.
_FRESH = 0.3


class Inserted(NamedTuple):
    fence: int
    #: The new cell's version. ``None`` if that is not known.
    version: object
    #: The cell of the second facet, read after the insert.
    also: Cell | None


class OptimisticBackend(SwapBackend):
    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0) -> None:
        super().__init__(url, prefix, timeout=timeout)
        #: By name and owner: the version of the cell, and until when to try it.
        self._inserted: dict[tuple[Name, str], tuple[object, float]] = {}

    @abstractmethod
    def _insert(self, name: Name, claim: Claim, also: Name | None) -> Inserted | None:
        """Create the cell with this lease, unless it exists or a fair claim has to wait."""

    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        if claim.hold or claim.replacing:
            return super().acquire(name, claim, also)
        second, started = Name(name.key, also) if also else None, time.monotonic()
        try:
            new = self._insert(name, claim, second)
        except BackendUnavailable as error:
            self._raise_unless_stale(error, started)
            if (answer := super().acquire(name, claim, also)).repeated:
                raise  # Perhaps it has found the lease of the first request.
            return answer
        if new is None:
            return super().acquire(name, claim, also)
        if new.version is not None:
            if len(self._inserted) >= _MOST:
                self._inserted.clear()
            self._inserted[name, claim.owner] = new.version, started + claim.ttl * _FRESH
        marked = self._load(second, new.also).tenures() if second and new.also else []
        return Answer(new.fence, also=marked)

    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        version, fresh_until = self._inserted.pop((name, owner), (None, 0.0))
        read_and_release = partial(
            super().release, name, owner, keep_hold=keep_hold, unless_contested=unless_contested
        )
        if (started := time.monotonic()) >= fresh_until:
            return read_and_release()
        try:
            waiting = self._save_and_look(name, Cell("", version, 0, 0), Record(now=0))
        except BackendUnavailable as error:
            self._raise_unless_stale(error, started)
            if not (released := read_and_release()).held:
                raise  # Perhaps the first request has released it.
            return released
        return read_and_release() if waiting is None else Released(held=True, waiting=waiting)

    def _raise_unless_stale(self, error: BackendUnavailable, started: float) -> None:
        """Raise the error, unless it came as quickly as from a connection that has been closed."""
        if time.monotonic() - started > self.timeout / 2:
            raise error
