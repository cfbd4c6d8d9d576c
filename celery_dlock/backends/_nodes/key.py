"""All rows of one key, in one tree.

A name has the entry ``[facet]``, with its load and its number of rows. Each row follows at
``[facet, 0, tier, at, id]``, and ``[facet, 1, id]`` leads to it.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from celery_dlock.backends._contract import Name
from celery_dlock.backends._nodes.pages import Link, Page, Tree, page_path
from celery_dlock.backends._nodes.store import Node, Write, in_bucket, pack, unpack
from celery_dlock.backends._step import Row, family_of, is_list
from celery_dlock.backends._swap import digest

#: Longer data gets a node of its own, so that it moves only when it is put or asked for.
_LONGEST_INLINE = 1000
#: The row then has this and the node's path as its data. Real data is ASCII.
ELSEWHERE = "\x80"
NEVER = 2**53


def root_path(key: str) -> str:
    return in_bucket("keys", digest(key))


def name_path(name: Name) -> str:
    return in_bucket(f"names/{family_of(name)}", digest(*name))


class Root(NamedTuple):
    key: str
    #: The stamp and the time of the last step that wrote it.
    stamp: int = 0
    now: int = 0
    #: No row of a record ends before this. It tells a purge which keys to look into.
    ends: int = NEVER
    is_leaf: bool = True
    entries: Sequence[Any] = ()


class Key:
    def __init__(
        self, key: str, node: Node | None, fetch: Callable[["Key", Sequence[Link]], None]
    ) -> None:
        self.node, self.path = node, root_path(key)
        root = Root(*unpack(node.value)) if node else Root(key)
        self.key, self.stamp, self.now, self.ends = key, root.stamp, root.now, root.ends
        page = Page.load(root.is_leaf, list(root.entries))
        self.tree = Tree(page, lambda links: fetch(self, links))
        #: By path, the large data that was put, or ``None`` for what is to be deleted.
        self.large: dict[str, str | None] = {}
        #: Whether each name that has changed had rows before.
        self._had_rows: dict[Name, bool] = {}

    @property
    def cost(self) -> int:
        """About how many writes its changes take."""
        pages = sum(page.changed for page in self.tree.loaded.values())
        return self.tree.root.changed + 2 * pages + len(self.large) + 2 * len(self._had_rows)

    def totals(self, name: Name) -> tuple[int, int]:
        """The name's load, and its number of rows."""
        load, count = self.tree.get([name.facet]) or (0, 0)
        return load, count

    def add(self, name: Name, weight: int, rows: int) -> None:
        load, count = self.totals(name)
        self._had_rows.setdefault(name, count > 0)
        self.tree.set([name.facet], [load + weight, count + rows] if count + rows else None)

    def names(self) -> Iterator[Name]:
        entries = self.tree.following([], 1)
        while entries:
            yield Name(self.key, facet := entries[0][0][0])
            entries = self.tree.following([facet, 2], 1)

    def writes(self, stamp: int, now: int) -> list[Write]:
        writes = [
            Write("create", name_path(name), pack(name))
            if not had_rows
            else Write("delete", name_path(name))
            for name, had_rows in self._had_rows.items()
            if had_rows != bool(self.totals(name)[1])
        ]
        writes += [
            Write("delete", path) if data is None else Write("create", path, pack(data))
            for path, data in self.large.items()
        ]
        writes += self.tree.settle()
        page = self.tree.root
        ends = self.ends if page.entries else NEVER
        value = pack(Root(self.key, stamp, now, ends, page.is_leaf, page.entries))
        if self.node:
            return [Write("set", self.path, value, self.node.version), *writes]
        return [Write("create", self.path, value), *writes]


class KeyRows:
    """See `Rows`."""

    def __init__(self, key: Key, name: Name, now: int) -> None:
        self._now = now
        self._key, self._tree, self._name, self._facet = key, key.tree, name, name.facet

    @property
    def load(self) -> int:
        return self._key.totals(self._name)[0]

    def get(self, id: str) -> Row | None:
        if (order := self._tree.get([self._facet, 1, id])) is None:
            return None
        return _row(place := [self._facet, 0, *order, id], self._tree.get(place))

    def front(self, count: int, skip: int) -> Sequence[Row]:
        count = min(count, self._key.totals(self._name)[1] - skip)
        entries = self._tree.following([self._facet, 0], count, skip) if count > 0 else ()
        return [_row(*entry) for entry in entries]

    def put(self, row: Row) -> None:
        if row.at <= self._now and not is_list(self._name):
            self.delete(row.id)
            return
        if old := self.get(row.id):
            self._take_out(old, keep_data=old.data == row.data)
        id, owner, data, weight, tier, at, *lasting = row
        if len(data) > _LONGEST_INLINE:
            self._key.large[path := page_path(secrets.token_hex(12))] = data
            data = ELSEWHERE + path
        self._tree.set([self._facet, 0, tier, at, id], [owner, data, weight, *lasting])
        self._tree.set([self._facet, 1, id], [tier, at])
        self._key.add(self._name, weight, 1)
        if not is_list(self._name):
            self._key.ends = min(self._key.ends, at)

    def delete(self, id: str) -> None:
        if row := self.get(id):
            self._take_out(row, keep_data=False)
            self._tree.set([self._facet, 1, id], None)

    def _take_out(self, row: Row, *, keep_data: bool) -> None:
        self._tree.set([self._facet, 0, row.tier, row.at, row.id], None)
        self._key.add(self._name, -row.weight, -1)
        if keep_data or not row.data.startswith(ELSEWHERE):
            return
        if self._key.large.pop(path := row.data[1:], None) is None:  # An earlier step put it.
            self._key.large[path] = None


def _row(place: list[Any], value: list[Any]) -> Row:
    _, _, tier, at, id = place
    owner, data, weight, *lasting = value
    return Row(id, owner, data, weight, tier, at, *lasting)
