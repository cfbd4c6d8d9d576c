"""One try of a step: read what it needs, work in memory, and commit unless another came between."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from celery_dlock.backends._contract import Name
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._nodes.index import IndexRows, row_path
from celery_dlock.backends._nodes.key import ELSEWHERE, NEVER, Key, KeyRows, root_path
from celery_dlock.backends._nodes.old import REFUSED, record_in
from celery_dlock.backends._nodes.pages import Link, Missing, Page, page_path
from celery_dlock.backends._nodes.store import Conflict, Node, Nodes, Write, parent_of, unpack
from celery_dlock.backends._rows import Rows
from celery_dlock.backends._step import Found, Row, is_index, is_list
from celery_dlock.backends._version1 import OldRecord

#: Clocks differ a little, so a key's time may be this far ahead of the store's. After a jump of
#: the clock, more would keep its leases from ending.
_MOST_AHEAD = 2_000_000
_REMEMBERED_PAGES = 512


class Attempt:
    def __init__(
        self,
        nodes: Nodes,
        damage: Damage,
        pages: dict[str, bytes],
        wanted: Collection[tuple[Name, str]],
        claims: Sequence[str],
    ) -> None:
        """``wanted`` has each name that is needed, with a row's id or an empty one."""
        self._nodes, self._damage, self._pages, self._wanted = nodes, damage, pages, wanted
        names = dict.fromkeys(name for name, _ in wanted)
        self._records = [name for name in names if not is_list(name)]
        #: For each key, the name to blame if it can't be read.
        self._blamed = {name.key: name for name in reversed(names) if not is_index(name)}
        self._gathering = False
        #: ``is_torn``: another step has come in between the first reads.
        self._read, self.clock, self.is_torn = self._read_first(claims)
        self.claims = [self._read[path] for path in claims]
        self.keys = {key: self._key(key) for key in self._blamed}
        self._indexes = {
            name: IndexRows(nodes, name, partial(self._index_row, name), self._read)
            for name in filter(is_index, names)
        }
        times = [key.now for key in self.keys.values() if key.now <= self.clock + _MOST_AHEAD]
        self.now = max([self.clock, *times])
        #: No earlier batch on these keys has a higher stamp.
        self.stamp = max(map(self._last_stamp, self.keys.values()), default=0)

    def old_records(self) -> Iterator[OldRecord]:
        for name in self._records:
            node = self._read[self._nodes.old_path(name)]
            if node and (old := record_in(self._nodes, self._damage, node, self.clock, name)):
                yield old

    def rows_of(self, name: Name) -> Rows:
        if is_index(name):
            return self._indexes[name]
        return KeyRows(self.keys[name.key], name, self.now)

    def gather(self) -> None:
        """Read the pages that the step will need, with one request for each level."""
        wanted = [(name, id) for name, id in self._wanted if not is_index(name)]
        lookups: list[tuple[Name, Callable[[], object]]]
        lookups = [(name, partial(self.rows_of(name).get, id)) for name, id in wanted if id]
        lookups += [(name, partial(self.rows_of(name).front, 1, 0)) for name in dict(wanted)]
        self._gathering = True
        while missing := [x for name, lookup in lookups for x in self._missing(name, lookup)]:
            self._load(missing)
        self._gathering = False

    def review(self) -> None:
        """Take in every record of the keys, and find out when the next of their rows ends."""
        firsts = {
            name: self.rows_of(name).front(1, 0)[0].at
            for key in self.keys.values()
            for name in key.names()
            if not is_list(name)
        }
        self._records = [name for name, at in firsts.items() if at <= self.now]
        paths = list(map(self._nodes.old_path, self._records))
        self._read |= zip(paths, self._nodes.read(paths), strict=True)
        for key in self.keys.values():
            key.ends = min(
                (at for name, at in firsts.items() if name.key == key.key), default=NEVER
            )

    def tidy(self, most_writes: int) -> bool:
        """Delete the rows that have ended. Returns false if it had to stop before the last."""
        for name in self._records:
            rows = self.rows_of(name)
            while (first := rows.front(1, 0)) and first[0].at <= self.now:
                if sum(key.cost for key in self.keys.values()) > most_writes:
                    return False
                rows.delete(first[0].id)
        return True

    def with_data(self, names: Sequence[Name], found: Sequence[Found | None]) -> list[Found | None]:
        """Fill in the data that has a node of its own."""
        large = {
            row.data[1:]: self.keys[name.key]
            for name, each in zip(names, found, strict=True)
            for row in (each.rows if each else ())
            if row.data.startswith(ELSEWHERE)
        }
        data = {ELSEWHERE + path: key.large.get(path) for path, key in large.items()}
        paths = [path for path, key in large.items() if path not in key.large]
        for path, node in zip(paths, self._nodes.read(paths), strict=True):
            with self._reading(self._blamed[large[path].key], path):
                data[ELSEWHERE + path] = unpack((node or self._gone(large[path])).value)

        def filled(row: Row) -> Row:
            return row._replace(data=data.get(row.data) or row.data)

        return [each and each._replace(rows=list(map(filled, each.rows))) for each in found]

    def writes(self, stamped: Collection[str] = (), replaced: Name | None = None) -> list[Write]:
        """``stamped`` has the keys of the batches that were applied."""
        writes = [write for index in self._indexes.values() for write in index.writes()]
        changed = [x for x in self.keys.values() if x.tree.root.changed or x.key in stamped]
        if not (writes or changed):
            return []
        for name in self._records:
            if name != replaced:
                writes += self._refusal_of_old_workers(name)
        checks = {}
        for key in self.keys.values():
            if key.node and key not in changed:
                writes.append(Write("check", key.path, version=key.node.version))
            else:
                writes += key.writes(self.stamp, self.now)
            # A root that was missing, or had this version, may have been made and purged since.
            if not key.node or self._nodes.versions_recur:
                floor = self._read[path := parent_of(key.path)]
                checks[path] = Write("check", path, version=floor.version if floor else 0)
        return [*checks.values(), *writes]

    def _read_first(self, claims: Sequence[str]) -> tuple[dict[str, Node | None], int, bool]:
        """A floor is read before the roots that it guards, and a root before what it guards."""
        roots = list(map(root_path, self._blamed))
        rows = [row_path(name, id) for name, id in self._wanted if id and is_index(name)]
        old = map(self._nodes.old_path, self._records)
        paths = list(dict.fromkeys([*map(parent_of, roots), *roots, *old, *rows, *claims]))
        is_whole = len(paths) <= self._nodes.atomic_reads or len(roots) + bool(rows) < 2
        again = [] if is_whole else roots
        nodes, clock = self._nodes.read_with_time([*paths, *again])
        read = dict(zip(paths, nodes, strict=False))
        return read, clock, [read[path] for path in again] != nodes[len(paths) :]

    def _key(self, key: str) -> Key:
        with self._reading(self._blamed[key], path := root_path(key)):
            return Key(key, self._read[path], self._fetch)

    def _index_row(self, name: Name, node: Node) -> Row:
        with self._reading(name, "v2/rows"):
            return Row(*unpack(node.value))

    def _last_stamp(self, key: Key) -> int:
        if key.node:
            return key.stamp
        with self._reading(self._blamed[key.key], path := parent_of(key.path)):
            return floor_of(self._read[path])

    def _refusal_of_old_workers(self, name: Name) -> list[Write]:
        node = self._read[path := self._nodes.old_path(name)]
        if self.keys[name.key].totals(name)[1]:
            return [] if node else [Write("create", path, self._nodes.old_value(name, REFUSED))]
        return [Write("delete", path, version=node.version)] if node else []

    def _missing(self, name: Name, lookup: Callable[[], object]) -> list[tuple[Key, Link]]:
        try:
            lookup()
        except Missing as missing:
            return [(self.keys[name.key], link) for link in missing.links]
        return []

    def _fetch(self, key: Key, links: Sequence[Link]) -> None:
        if self._gathering:
            raise Missing(list(links))
        self._load([(key, link) for link in links])

    def _load(self, wanted: Sequence[tuple[Key, Link]]) -> None:
        keys = {link.id: key for key, link in wanted}
        values = {id: self._pages.get(id) for id in keys}
        ids = [id for id, value in values.items() if value is None]
        nodes = self._nodes.read(list(map(page_path, ids)))
        values |= {id: node and node.stored for id, node in zip(ids, nodes, strict=True)}
        for id, key in keys.items():
            with self._reading(self._blamed[key.key], page_path(id)):
                value = values[id] or self._gone(key).value
                key.tree.loaded[id] = Page.load(*unpack(value))
            if len(self._pages) >= _REMEMBERED_PAGES:
                self._pages.clear()
            self._pages[id] = value

    def _gone(self, key: Key) -> Node:
        """Raises, for a node that the key's root leads to, and that is not there."""
        if self._nodes.read([key.path]) != [key.node]:
            raise Conflict
        raise ValueError("a part of it is missing")

    @contextmanager
    def _reading(self, name: Name, path: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise self._damage.error(name, f"{error} ({path})") from None


def floor_of(node: Node | None) -> int:
    return int(unpack(node.value)) if node and node.value else 0
