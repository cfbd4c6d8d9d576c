"""Leases in Consul. A record is the key ``PREFIX.leases/DIGEST``."""

import json
from collections.abc import Iterator

from celery_dlock._values import switch
from celery_dlock.backends._consul.client import LAG, Client, Found, Pair, Step, parse
from celery_dlock.backends._consul.waitlist import ConsulWaitlist, counts_of, no_one_waits
from celery_dlock.backends._contract import Name
from celery_dlock.backends._predicting import PredictingBackend, Version
from celery_dlock.backends._record import Record, load_json, load_name
from celery_dlock.backends._swap import Cell, digest


class ConsulBackend(PredictingBackend):
    _lag = LAG

    def __init__(
        self,
        url: str,
        prefix: str,
        *,
        timeout: object = 2.0,
        trust_agent_clock: object = False,
        **options: object,
    ) -> None:
        super().__init__(url, prefix, timeout=timeout)
        trusted = switch("trust_agent_clock", trust_agent_clock)
        self._client = Client(self, {**parse(url), **options}, trusted)
        self.waitlist = ConsulWaitlist(self, self._client, self._damage)

    def _read(self, name: Name) -> Cell | None:
        return self._cell_in(self._client.read(digest(*name)), name)

    def _read_and_look(self, name: Name) -> tuple[Cell | None, bool]:
        found = self._client.read(digest(*name), counts_of(name))
        return self._cell_in(found, name), bool(found.under(counts_of(name)))

    def _create(self, name: Name) -> None:
        self._client.commit(_swapping(name, 0, ""))

    def _create_with(
        self, name: Name, text: str, fair: bool, also: Name | None
    ) -> tuple[Cell, Cell | None] | None:
        steps = _swapping(name, 0, text)
        if fair:
            steps += no_one_waits(name)
        if also:
            steps.append(Step("get-tree", digest(*also)))
        if (found := self._client.commit(steps)) is None:
            return None
        second = self._cell_in(found._replace(pairs=found.pairs[1:]), also) if also else None
        return _cell(text, found.pairs[0], found.now), second

    def _swap(self, name: Name, cell: Cell, text: str, expires: int) -> bool:
        return self._client.commit(_swapping(name, cell.version.number, text)) is not None

    def _delete(self, name: Name, cell: Cell) -> bool:
        return self._client.commit(_deleting(name, cell.version.number)) is not None

    def _save_and_look(self, name: Name, cell: Cell, record: Record) -> bool | None:
        index = cell.version.number
        steps = _swapping(name, index, record.dump()) if record.leases else _deleting(name, index)
        found = self._client.commit([*steps, Step("get-tree", counts_of(name))])
        return None if found is None else bool(found.under(counts_of(name)))

    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        for digit in "0123456789abcdef":  # In parts, to keep each reply small.
            found = self._client.read(digit)
            for pair in found.pairs:
                with self._damage.skipping():
                    yield self._unpack(pair, found.now)

    def _cell_in(self, found: Found, name: Name) -> Cell | None:
        pairs = found.under(digest(*name))
        return self._unpack(pairs[0], found.now, name)[1] if pairs else None

    def _unpack(self, pair: Pair, now: int, name: Name | None = None) -> tuple[Name, Cell]:
        try:
            match load_json(pair.value):
                case [stored_name, str(text)]:
                    return load_name(stored_name), _cell(text, pair, now)
            raise ValueError("it is not a lease record")
        except ValueError as error:
            cause = f"{error} ({self._client.root}{pair.key})"
            raise self._damage.error(name or "a key", cause) from None


def _cell(text: str, pair: Pair, now: int) -> Cell:
    return Cell(text, Version(pair.create_index, pair.modify_index), now, floor=pair.modify_index)


def _swapping(name: Name, index: int, text: str) -> list[Step]:
    return [Step("cas", digest(*name), json.dumps([name, text]).encode(), index)]


def _deleting(name: Name, index: int) -> list[Step]:
    # A conditional delete alone would succeed on a key that is gone.
    return [Step("check-index", digest(*name), expected=index), Step("delete", digest(*name))]
