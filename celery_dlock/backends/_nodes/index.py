"""An index, in which no node is shared by two rows. So steps on different keys don't conflict.

A row is a node under ``rows``. An empty node under ``order`` has its tier, time and id as its path.
Neither store can list only the first few children, so that path is split into three levels.
"""

from collections.abc import Callable, Iterator, Sequence
from heapq import merge
from itertools import chain, islice

from celery_dlock.backends._contract import Name
from celery_dlock.backends._nodes.store import Node, Nodes, Write, in_bucket, pack, parent_of
from celery_dlock.backends._step import Row
from celery_dlock.backends._swap import digest

#: Added to a number, so that its hex digits sort as it does even if it is negative.
_BIAS = 2**53
_MOST_AT_ONCE = 60


def row_path(name: Name, id: str) -> str:
    return in_bucket("rows", digest(name.facet, id))


def in_order(nodes: Nodes, folders: Sequence[str], depth: int) -> Iterator[str]:
    """The paths so many levels below the folders. It lists few folders more than it must."""
    at, width = 0, 1
    while some := folders[at : at + width]:
        listed = nodes.children(some)
        for folder, children in zip(some, listed, strict=True):
            if not children and depth < 3:
                nodes.prune(folder)
        paths = list(chain.from_iterable(listed))
        yield from in_order(nodes, paths, depth - 1) if depth > 1 else paths
        at, width = at + width, min(width * 4, _MOST_AT_ONCE) if len(paths) < 256 else 1


class IndexRows:
    """See `Rows`."""

    load = 0

    def __init__(
        self, nodes: Nodes, name: Name, unpack: Callable[[Node], Row], read: dict[str, Node | None]
    ) -> None:
        """``read`` has the nodes that were read already, by path."""
        self._nodes, self._name, self._unpack, self._read = nodes, name, unpack, read
        self._folder = f"v2/order/{name.facet}"
        self._changed: dict[str, Row | None] = {}

    def get(self, id: str) -> Row | None:
        return self._changed[id] if id in self._changed else self._stored(id)

    def front(self, count: int, skip: int) -> Sequence[Row]:
        mine = sorted(filter(None, self._changed.values()), key=_order)
        rows = merge(mine, self._unchanged(skip + count), key=_order)
        return list(islice(rows, skip, skip + count))

    def put(self, row: Row) -> None:
        self._changed[row.id] = row

    def delete(self, id: str) -> None:
        self._changed[id] = None

    def writes(self) -> list[Write]:
        writes, folders = [], set()
        for id, new in self._changed.items():
            node, old = self._read[path := row_path(self._name, id)], self._stored(id)
            if node:
                writes.append(Write("set" if new else "delete", path, pack(new), node.version))
            elif new:
                writes.append(Write("create", path, pack(new)))
            had, has = (self._order_path(row) if row else "" for row in (old, new))
            if had and had != has:
                writes.append(Write("delete", had))
            if has and had != has:
                writes.append(Write("create", has))
                folders |= {parent_of(has), parent_of(parent_of(has))}
        return writes + [Write("folder", folder) for folder in folders]

    def _stored(self, id: str) -> Row | None:
        node = self._read[row_path(self._name, id)]
        return self._unpack(node) if node else None

    def _unchanged(self, count: int) -> Iterator[Row]:
        paths, seen = in_order(self._nodes, [self._folder], 3), set(self._changed)
        while some := list(islice(paths, min(count, 1000))):
            ids = [bytes.fromhex(path.rpartition("-")[2]).decode() for path in some]
            nodes = self._nodes.read([row_path(self._name, id) for id in ids])
            for path, node in zip(some, nodes, strict=True):
                # It may have moved or gone since its folder was listed.
                row = self._unpack(node) if node else None
                if row and row.id not in seen and self._order_path(row) == path:
                    seen.add(row.id)
                    yield row

    def _order_path(self, row: Row) -> str:
        """The first level has a folder for each 72 minutes, and the second one for each second."""
        tier, at, id = f"{row.tier + _BIAS:014x}", f"{row.at + _BIAS:014x}", row.id.encode().hex()
        return f"{self._folder}/{tier}{at[:6]}/{at[6:9]}/{at[9:]}-{id}"


def _order(row: Row) -> tuple[int, int, str]:
    return row.tier, row.at, row.id
