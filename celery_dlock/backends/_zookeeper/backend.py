"""ZooKeeper through kazoo: a name is the node ``PREFIX.leases/BUCKET/DIGEST``.

A node's version starts again when it is made anew. So each is created and deleted together with
a child of a unique name, its *mark*, and every write checks both the mark and the version.
"""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from kazoo.exceptions import (
    BadVersionError,
    KazooException,
    NodeExistsError,
    NoNodeError,
    RolledBackError,
    RuntimeInconsistency,
)

from celery_dlock.backends._contract import Name
from celery_dlock.backends._swap import Cell, SwapBackend, digest
from celery_dlock.backends._zookeeper.client import Link, Requests, parse

#: How many reads are sent at once. A few hundred would block in kazoo, with no timeout.
_BATCH = 100
#: What the steps of a transaction answer when it has lost a race.
_LOST_RACE = (BadVersionError, NodeExistsError, NoNodeError, RolledBackError, RuntimeInconsistency)


class ZooKeeperBackend(SwapBackend):
    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: Any) -> None:
        super().__init__(url, prefix, timeout=timeout)
        arguments, chroot = parse(url)
        self._link = Link({**arguments, **options}, self.timeout)
        self._root = f"{chroot}/{quote(prefix, safe='')}.leases"

    def _read(self, name: Name) -> Cell | None:
        return next((cell for _, cell in self._read_all([self._path(name)])), None)

    def _create(self, name: Name) -> None:
        path, mark = self._path(name), secrets.token_hex(16)

        def create(transaction: Any) -> None:
            transaction.create(path, _pack(name, mark, ""))
            transaction.create(f"{path}/{mark}")

        if not self._commit(create):  # Either the node is there, or its bucket is not.
            self._ask(lambda client: [client.ensure_path_async(path.rpartition("/")[0])])
            self._commit(create)

    def _swap(self, name: Name, cell: Cell, text: str, expires: int) -> bool:
        path, (mark, version) = self._path(name), cell.version

        def swap(transaction: Any) -> None:
            transaction.check(f"{path}/{mark}", 0)
            transaction.set_data(path, _pack(name, mark, text), version)

        return self._commit(swap)

    def _delete(self, name: Name, cell: Cell) -> bool:
        path, (mark, version) = self._path(name), cell.version

        def delete(transaction: Any) -> None:
            transaction.delete(f"{path}/{mark}")
            transaction.delete(path, version)

        return self._commit(delete)

    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        for bucket in self._children(self._root):
            paths = self._children(bucket)
            for start in range(0, len(paths), _BATCH):
                yield from self._read_all(paths[start : start + _BATCH])

    def _path(self, name: Name) -> str:
        # Buckets keep a list of children under the megabyte that one reply may have.
        node = digest(*name)
        return f"{self._root}/{node[:2]}/{node}"

    def _children(self, path: str) -> list[str]:
        _, children = self._ask(
            lambda client: [client.sync_async(path), client.get_children_async(path)]
        )
        return [f"{path}/{child}" for child in children or ()]

    def _read_all(self, paths: Sequence[str]) -> Iterator[tuple[Name, Cell]]:
        # Writing to the root tells the leader's time, and brings a lagging server up to date.
        touched, *nodes = self._ask(
            lambda client: [client.set_async(self._root, b""), *map(client.get_async, paths)]
        )
        if touched:
            for data, stat in filter(None, nodes):
                name, mark, text = json.loads(data)
                yield Name(*name), Cell(text, (mark, stat.version), touched.mtime, stat.mzxid)

    def _commit(self, prepare: Callable[[Any], None]) -> bool:
        def commit(client: Any) -> list[Any]:
            transaction = client.transaction()
            prepare(transaction)
            return [transaction.commit_async()]

        try:
            (results,) = self._link.send(commit)
        except (KazooException, TimeoutError) as error:
            raise self.unavailable(error) from None
        failures = [result for result in results if isinstance(result, Exception)]
        for failure in failures:
            if not isinstance(failure, _LOST_RACE):
                raise self.unavailable(failure)
        return not failures

    def _ask(self, requests: Requests) -> list[Any]:
        try:
            return self._link.ask(requests)
        except (KazooException, TimeoutError) as error:
            raise self.unavailable(error) from None


def _pack(name: Name, mark: str, text: str) -> bytes:
    return json.dumps([name, mark, text]).encode()
