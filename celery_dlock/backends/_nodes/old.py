"""What releases 0.1 and 0.2 stored in ZooKeeper or Consul."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from celery_dlock.backends._contract import Name
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._nodes.store import Node, Nodes
from celery_dlock.backends._step import Row
from celery_dlock.backends._version1 import OldData, OldEntry, OldRecord

#: The text in the place of a record that has rows. Those releases refuse its version.
REFUSED = '{"v": 2, "see": "v2"}'


def record_in(
    nodes: Nodes, damage: Damage, node: Node, now: int, name: Name | None = None
) -> OldRecord | None:
    try:
        stored_name, text = nodes.old_text(node)
    except ValueError as error:
        cause = f"{error} ({nodes.old_path(name)})" if name else error
        raise damage.error(name or "a key", cause) from None
    if text == REFUSED:
        return None
    # 0.2 stored a new record's fence as 0, for one less than the index at which it was created.
    text = text.replace('"fence": "0"', f'"fence": "{node.created - 1}"')
    return OldRecord(name or stored_name, text, now // 1000 - now // 1000 % nodes.clock_step, node)


def entry_in(id: str, value: bytes) -> tuple[OldEntry, dict[str, str]]:
    """A waitlist's entry, and its path in each of the list's indexes. A damaged one has none."""
    line, _, data = value.partition(b"\n")
    try:
        rank, due = map(int, line.split())
    except ValueError:
        return OldEntry(id, 0, value), {}
    digits = {"order": f"{max(rank, 0):014x}", "due": f"{min(max(due, 0), 16**14 - 1):014x}"}
    paths = {index: f"{x[:10]}/{x[10:12]}/{x[12:]}-{id}" for index, x in digits.items()}
    return OldEntry(id, rank, data), paths


class OldNodes(OldData):
    def __init__(
        self, nodes: Nodes, damage: Damage, convert: Callable[[OldRecord, Sequence[Row]], None]
    ) -> None:
        self._nodes, self._damage, self._convert = nodes, damage, convert

    @abstractmethod
    def _record_nodes(self) -> Iterable[tuple[Node, int]]:
        """Each node in the place of a record, with the store's time in microseconds."""

    @abstractmethod
    def _order(self, name: Name) -> Iterator[str]:
        """The paths in the list's index by rank, in order."""

    @abstractmethod
    def _entry_nodes(self, name: Name, ids: Sequence[str]) -> Sequence[Node | None]: ...

    def records(self) -> Iterator[OldRecord]:
        for node, now in self._record_nodes():
            record = None
            with self._damage.skipping():
                record = record_in(self._nodes, self._damage, node, now)
            if record:
                yield record

    def swap(self, record: OldRecord, text: str, expires: int) -> bool:
        assert isinstance(record.version, Node)
        return self._nodes.commit(self._nodes.old_replaced(record.name, record.version, text))

    def convert(self, record: OldRecord, rows: Sequence[Row]) -> None:
        self._convert(record, rows)

    def entries(self, name: Name, count: int, skip: int = 0) -> list[OldEntry]:
        return list(islice(self._entries(name, min(skip + count, 50)), skip, skip + count))

    def _entries(self, name: Name, at_once: int) -> Iterator[OldEntry]:
        paths = self._order(name)
        while some := list(islice(paths, at_once)):
            ids = [path.rpartition("-")[2] for path in some]
            for path, id, node in zip(some, ids, self._entry_nodes(name, ids), strict=True):
                if node:
                    entry, places = entry_in(id, node.value)
                    if path.endswith(places.get("order", "")):
                        yield entry
