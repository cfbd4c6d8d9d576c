"""The lease contract for any store that can compare and swap one value.

No lock is held in the store between two requests, so a frozen client blocks no one.
"""

import hashlib
import json
import random
import time
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from celery_dlock.backends._contract import Answer, Backend, Claim, Name, Released, Tenure
from celery_dlock.backends._damage import Damage, UnreadableRecord
from celery_dlock.backends._record import Record
from celery_dlock.errors import BackendUnavailable


def digest(*parts: str) -> str:
    """An id for any texts, which no store will refuse, shorten or confuse with another."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def attempts(backend: Backend, name: Name) -> Iterator[None]:
    """Paces a loop that repeats a write which lost a race. Raises once the timeout has passed."""
    deadline = time.monotonic() + backend.timeout
    while True:
        yield
        if time.monotonic() > deadline:
            raise backend.unavailable(f"other clients kept changing key {name.key!r}")
        time.sleep(random.uniform(0, 0.002))


class Cell(NamedTuple):
    """A stored record, as read."""

    text: str
    #: Any value of the store's. It differs for each write, even across a deletion of the cell.
    version: Any
    #: The store's time in milliseconds.
    now: int
    #: Greater than every fence that the name had before this cell was created.
    floor: int


class SwapBackend(Backend):
    """A base class that applies the lease rules. A subclass only reads and writes cells."""

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0) -> None:
        super().__init__(url, prefix, timeout=timeout)
        self._damage = Damage(url)

    @abstractmethod
    def _read(self, name: Name) -> Cell | None:
        """The name's cell, if it exists."""

    @abstractmethod
    def _create(self, name: Name) -> None:
        """Store an empty text, unless the cell exists."""

    @abstractmethod
    def _swap(self, name: Name, cell: Cell, text: str, expires: int) -> bool:
        """Overwrite the cell, unless it has changed since it was read. Return whether it did."""

    @abstractmethod
    def _delete(self, name: Name, cell: Cell) -> bool:
        """Delete the cell, unless it has changed since it was read. Return whether it did."""

    @abstractmethod
    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        """Every cell under the prefix."""

    def acquire(self, name: Name, claim: Claim, also: str = "") -> Answer:
        answer = self._acquire(name, claim)
        return answer._replace(also=self.inspect(Name(name.key, also))) if also else answer

    def renew(
        self, leases: Sequence[tuple[Name, str, float]], hurry: float
    ) -> Sequence[bool | None]:
        answers: list[bool | None] = [None] * len(leases)
        failure: BackendUnavailable | None = None
        for index, lease in enumerate(leases):
            try:
                answers[index] = self._renew(*lease)
            except UnreadableRecord as error:
                self._damage.log(error)
            except BackendUnavailable as error:
                # One failure may be one locked row. After a second, assume that the store is down.
                if failure:
                    break
                failure = error
        if failure and all(answer is None for answer in answers):
            raise failure
        return answers

    def release(
        self, name: Name, owner: str, *, keep_hold: bool = True, unless_contested: bool = False
    ) -> Released:
        tries = attempts(self, name)
        while True:
            next(tries)
            record = self._load(name, cell := self._read(name))
            released = record.release(owner, keep_hold=keep_hold, unless_contested=unless_contested)
            if cell is None or not record.changed or self._save(name, cell, record):
                return released

    def inspect(self, name: Name) -> list[Tenure]:
        return self._load(name, self._read(name)).tenures()

    def scan(self, families: Collection[str] | None = None) -> Iterator[tuple[Name, list[Tenure]]]:
        for name, cell in self._cells():
            tenures = []
            with self._damage.skipping():
                tenures = self._load(name, cell).tenures()
            if tenures:
                yield name, tenures

    def purge(self) -> None:
        for name, cell in self._cells():
            with self._damage.skipping():
                if not self._load(name, cell).leases:
                    self._delete(name, cell)

    def _acquire(self, name: Name, claim: Claim) -> Answer:
        tries = attempts(self, name)
        while True:
            next(tries)
            if (cell := self._read(name)) is None:
                # Create the cell before working out the fence. Otherwise another client could
                # acquire and release in between, unnoticed, with a higher fence than ours.
                self._create(name)
                if (cell := self._read(name)) is None:
                    continue
            record = self._load(name, cell)
            answer = record.acquire(claim, floor=cell.floor)
            if not record.changed or self._save(name, cell, record):
                return answer

    def _renew(self, name: Name, owner: str, ttl: float) -> bool:
        for _ in attempts(self, name):
            record = self._load(name, cell := self._read(name))
            if cell is None or not record.renew(owner, ttl):
                break
            if self._save(name, cell, record):
                return True
        return False

    def _save(self, name: Name, cell: Cell, record: Record) -> bool:
        if record.leases:
            return self._swap(name, cell, record.dump(), record.end)
        return self._delete(name, cell)

    def _load(self, name: Name, cell: Cell | None) -> Record:
        try:
            return Record.load(cell.text, cell.now, self._lag) if cell else Record(now=0)
        except ValueError as error:
            raise self._damage.error(name, error) from None
