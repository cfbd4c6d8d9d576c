"""The data of releases 0.1 and 0.2. Their waitlists are under ``PREFIX.waiters``."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from celery_dlock.backends._contract import Backend, Name
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._nodes.index import in_order
from celery_dlock.backends._nodes.old import OldNodes, entry_in
from celery_dlock.backends._nodes.store import Node, Nodes, Write, parent_of
from celery_dlock.backends._record import load_json, load_name
from celery_dlock.backends._step import Row
from celery_dlock.backends._swap import attempts, digest
from celery_dlock.backends._version1 import OldRecord

_AT_ONCE = 100


class ZooKeeperOld(OldNodes):
    def __init__(
        self,
        backend: Backend,
        leases: Nodes,
        waiters: Nodes,
        damage: Damage,
        convert: Callable[[OldRecord, Sequence[Row]], None],
    ) -> None:
        super().__init__(leases, damage, convert)
        self._backend, self._waiters = backend, waiters

    def lists(self) -> list[Name]:
        (buckets,), names = self._waiters.children(["lists"]), []
        for bucket, paths in zip(buckets, self._waiters.children(buckets), strict=True):
            for path in paths or [bucket]:
                self._waiters.prune(path)  # What this leaves has entries.
            for path, node in zip(paths, self._waiters.read(paths), strict=True):
                try:
                    names += [load_name(load_json(node.value))] if node else []
                except ValueError as error:
                    self._damage.log(self._damage.error(f"the waitlist {path}", error))
        return names

    def remove(self, name: Name, ids: Sequence[str]) -> None:
        for at in range(0, len(ids), _AT_ONCE):
            for _ in attempts(self._backend, name):
                if self._remove(name, ids[at : at + _AT_ONCE]):
                    break

    def _remove(self, name: Name, ids: Sequence[str]) -> bool:
        writes, listed = [], digest(*name)
        for id, node in zip(ids, self._entry_nodes(name, ids), strict=True):
            if node:
                places = {**entry_in(id, node.value)[1], "ids": f"{id[:2]}/{id}"}
                writes.append(Write("delete", _entry_path(name, id), version=node.version))
                writes += [Write("delete", f"{x}/{listed}/{path}") for x, path in places.items()]
        if writes and not self._waiters.commit(writes):
            return False
        folders = {write.path for write in writes}
        while folders := {parent_of(path) for path in folders if path.count("/") > 1}:
            for folder in sorted(folders, reverse=True):
                self._waiters.prune(folder)
        return True

    def _record_nodes(self) -> Iterator[tuple[Node, int]]:
        buckets = [f"{number:02x}" for number in range(256)]
        paths = (path for listed in self._nodes.children(buckets) for path in listed)
        while some := list(islice(paths, _AT_ONCE)):
            nodes, now = self._nodes.read_with_time(some)
            yield from ((node, now) for node in nodes if node)

    def _order(self, name: Name) -> Iterator[str]:
        return in_order(self._waiters, [f"order/{digest(*name)}"], 3)

    def _entry_nodes(self, name: Name, ids: Sequence[str]) -> Sequence[Node | None]:
        return self._waiters.read([_entry_path(name, id) for id in ids])


def _entry_path(name: Name, id: str) -> str:
    listed = digest(*name)
    return f"lists/{listed[:2]}/{listed}/{id}"
