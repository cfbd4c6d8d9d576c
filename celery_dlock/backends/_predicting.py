"""Inserts a lease into ZooKeeper or Consul, which tell the time and the fence only in the reply.

The lease is written with the time that earlier replies predict. If its own reply shows another
time, it is corrected before anyone is told of it.

Its fence is stored as 0, which stands for one less than the index at which the cell was created.
That is above the fences of all earlier cells, and below the `Cell.floor` of every later lease.
"""

import time
from abc import abstractmethod
from typing import NamedTuple

from celery_dlock.backends._contract import Claim, Name
from celery_dlock.backends._optimistic import Inserted, OptimisticBackend
from celery_dlock.backends._record import Record
from celery_dlock.backends._swap import Cell, attempts

#: By how many milliseconds a prediction may be ahead. The lease lasts that much longer.
_TOLERANCE = 30
#: Added to a prediction, since one request takes longer than another.
_MARGIN = 10
#: After a slower request, assume that the store read its clock this many seconds before the reply.
_SLOWEST = 0.25


class Version(NamedTuple):
    """A cell's version."""

    #: The index of the transaction that created the cell.
    created: int
    #: Changes with each write.
    number: int
    #: ZooKeeper only.
    generation: str = ""


class PredictingBackend(OptimisticBackend):
    #: The store's time less this process's monotonic time, in milliseconds.
    _offset: float | None = None

    @abstractmethod
    def _create_with(
        self, name: Name, text: str, fair: bool, also: Name | None
    ) -> tuple[Cell, Cell | None] | None:
        """Create a cell, and return it and that of ``also``.

        Returns ``None`` if it exists, or if the claim is ``fair`` and someone may be waiting.
        """

    def _insert(self, name: Name, claim: Claim, also: Name | None) -> Inserted | None:
        started = time.monotonic()
        predicted = self._predict(started)
        created = self._create_with(name, self._record(claim, predicted).dump(), claim.fair, also)
        if created is None:
            return None
        cell, second = created
        self._learn(max(started, time.monotonic() - _SLOWEST), predicted, cell.now)
        fence = cell.version.created - 1
        if 0 <= predicted - cell.now <= _TOLERANCE:
            return Inserted(fence, cell.version, second)
        if self._save(name, cell, self._record(claim, cell.now)):
            return Inserted(fence, None, second)
        self._withdraw(name, claim.owner, str(fence))
        return None

    def _withdraw(self, name: Name, owner: str, fence: str) -> None:
        """Take a lease with a wrong time out of a cell that another client has changed."""
        for _ in attempts(self, name):
            record = self._load(name, cell := self._read(name))
            if cell is None or all(lease["fence"] != fence for lease in record.leases):
                return
            record.release(owner, keep_hold=False, unless_contested=False)
            if self._save(name, cell, record):
                return

    def _load(self, name: Name, cell: Cell | None) -> Record:
        record = super()._load(name, cell)
        if cell and self._offset is None:
            self._learn(time.monotonic(), 0, cell.now)
        for lease in record.leases:
            if cell and lease["fence"] == "0":
                lease["fence"] = str(cell.version.created - 1)
        return record

    def _record(self, claim: Claim, now: int) -> Record:
        record = Record(now, self._lag, fence=-1)
        record.acquire(claim, floor=0, waiting=False)
        return record

    def _predict(self, moment: float) -> int:
        if self._offset is None:
            return 0  # Never this host's own time, which may be hours ahead.
        now = int(moment * 1000 + self._offset) + _MARGIN
        return now - now % max(self._lag, 1)

    def _learn(self, moment: float, predicted: int, actual: int) -> None:
        offset = actual - moment * 1000
        # A clock with whole seconds shows less than the real time, so the highest offset is best.
        if self._lag and self._offset is not None and predicted <= actual:
            offset = max(offset, self._offset)
        self._offset = offset
