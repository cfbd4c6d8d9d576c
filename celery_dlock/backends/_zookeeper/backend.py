"""ZooKeeper through kazoo. A record is the node ``PREFIX.leases/BUCKET/DIGEST``.

A node's version starts at 0 again when the node is deleted and created anew, so the version alone
can't tell whether a node has changed. Each node therefore has a random *generation*, which is also
the name of its only child. Every write checks both that child and the version.
"""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import quote

from kazoo.client import KazooClient, TransactionRequest
from kazoo.exceptions import (
    BadVersionError,
    KazooException,
    NoAuthError,
    NodeExistsError,
    NoNodeError,
    NotEmptyError,
    RolledBackError,
    RuntimeInconsistency,
)
from kazoo.interfaces import IAsyncResult
from kazoo.protocol.states import ZnodeStat

from celery_dlock.backends._contract import Name
from celery_dlock.backends._record import load_json, load_name
from celery_dlock.backends._swap import Cell, SwapBackend, digest
from celery_dlock.backends._zookeeper.client import Client, parse

#: How many reads are sent at once. A few hundred would block in kazoo, with no timeout.
_BATCH = 100
#: What the steps of a transaction answer when it has lost a race.
_LOST_RACE = (BadVersionError, NodeExistsError, NoNodeError, RolledBackError, RuntimeInconsistency)


class ZooKeeperBackend(SwapBackend):
    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        arguments, chroot = parse(url)
        self._client = Client({**arguments, **options}, self.timeout)
        self._root = f"{chroot}/{quote(prefix, safe='')}.leases"

    def _read(self, name: Name) -> Cell | None:
        (found,) = self._read_nodes([self._path(name)], name)
        return found[1] if found else None

    def _create(self, name: Name) -> None:
        path, generation = self._path(name), secrets.token_hex(16)

        def create(transaction: TransactionRequest) -> None:
            transaction.create(path, _pack(name, generation, ""))
            transaction.create(f"{path}/{generation}")

        if not self._commit(name, create):  # Either the node is there, or its bucket is not.
            with self._failing():
                self._client.ask(lambda client: [client.ensure_path_async(path.rpartition("/")[0])])
            self._commit(name, create)

    def _swap(self, name: Name, cell: Cell, text: str, expires: int) -> bool:
        path, (generation, version) = self._path(name), cell.version

        def swap(transaction: TransactionRequest) -> None:
            transaction.check(f"{path}/{generation}", 0)
            transaction.set_data(path, _pack(name, generation, text), version)

        return self._commit(name, swap)

    def _delete(self, name: Name, cell: Cell) -> bool:
        path, (generation, version) = self._path(name), cell.version

        def delete(transaction: TransactionRequest) -> None:
            transaction.delete(f"{path}/{generation}")
            transaction.delete(path, version)

        return self._commit(name, delete)

    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        for bucket in self._children(self._root):
            paths = self._children(bucket)
            for start in range(0, len(paths), _BATCH):
                batch = paths[start : start + _BATCH]
                yield from filter(None, self._damage.read_batch(self._read_nodes, batch, None))

    def _path(self, name: Name) -> str:
        # Buckets keep a list of children under the megabyte that one reply may have.
        node = digest(*name)
        return f"{self._root}/{node[:2]}/{node}"

    def _children(self, path: str) -> list[str]:
        with self._failing():
            _, children = self._client.ask(
                lambda client: [client.sync_async(path), client.get_children_async(path)]
            )
        return [f"{path}/{child}" for child in children or ()]

    def _read_nodes(
        self, paths: Sequence[str], name: Name | None = None
    ) -> list[tuple[Name, Cell] | None]:
        """The content of each node, or ``None`` if it does not exist."""

        def requests(client: KazooClient) -> list[IAsyncResult]:
            # Writing to the root tells the leader's time, and brings a lagging server up to date.
            return [client.set_async(self._root, b""), *map(client.get_async, paths)]

        with self._failing():
            try:
                root, *nodes = self._client.ask(requests)
                return [_unpack(node, root.mtime) if root and node else None for node in nodes]
            except (ValueError, NoAuthError) as error:
                cause = f"{str(error) or type(error).__name__} ({paths[0]})"
                raise self._damage.error(name or "a key", cause) from None

    def _commit(self, name: Name, prepare: Callable[[TransactionRequest], None]) -> bool:
        """Run a transaction. Return false if it lost a race."""

        def commit(client: KazooClient) -> list[IAsyncResult]:
            transaction = client.transaction()
            prepare(transaction)
            return [transaction.commit_async()]

        with self._failing():
            (results,) = self._client.send(commit)
        failures = [result for result in results if isinstance(result, Exception)]
        for failure in failures:
            if isinstance(failure, NotEmptyError):
                raise self._damage.error(name, f"its node has a stray child ({self._path(name)})")
            if not isinstance(failure, _LOST_RACE):
                raise self.unavailable(failure)
        return not failures

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """Turn the client's errors into `BackendUnavailable`."""
        try:
            yield
        except (KazooException, TimeoutError) as error:
            raise self.unavailable(error) from None


def _pack(name: Name, generation: str, text: str) -> bytes:
    return json.dumps([name, generation, text]).encode()


def _unpack(node: tuple[bytes | None, ZnodeStat], now: int) -> tuple[Name, Cell]:
    data, stat = node
    match load_json(data or b""):
        case [name, str(generation), str(text)] if generation.isalnum():
            return load_name(name), Cell(text, (generation, stat.version), now, floor=stat.mzxid)
    raise ValueError("it is not a lease record")
