"""ZooKeeper through kazoo. A record is the node ``PREFIX.leases/BUCKET/DIGEST``.

A node's version starts at 0 again when the node is deleted and created anew, so the version alone
can't tell whether a node has changed. Each node therefore has a random *generation*, which is also
the name of its only child. Every write checks both that child and the version.
"""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import quote

from kazoo.client import KazooClient, TransactionRequest
from kazoo.exceptions import NoAuthError, NoNodeError, NotEmptyError
from kazoo.interfaces import IAsyncResult
from kazoo.protocol.states import ZnodeStat

from celery_dlock.backends._contract import Name
from celery_dlock.backends._predicting import PredictingBackend, Version
from celery_dlock.backends._record import Record, load_json, load_name
from celery_dlock.backends._swap import Cell, digest
from celery_dlock.backends._zookeeper.client import BATCH, Client, Forbidden, failure_in, parse
from celery_dlock.backends._zookeeper.waitlist import ZooKeeperWaitlist, length_of


class ZooKeeperBackend(PredictingBackend):
    waitlist: ZooKeeperWaitlist
    #: False once it has turned out that this user may not write where the waitlists are.
    _may_probe = True

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        arguments, chroot = parse(url)
        stem = f"{chroot}/{quote(prefix, safe='')}"
        self._client = Client(self, {**arguments, **options}, chroot)
        self._root = f"{stem}.leases"
        self.waitlist = ZooKeeperWaitlist(self, self._client, self._damage, f"{stem}.waiters")

    def _read(self, name: Name) -> Cell | None:
        (found,), _ = self._read_nodes([self._path(name)], name)
        return found[1] if found else None

    def _read_and_look(self, name: Name) -> tuple[Cell | None, bool]:
        (found,), waiting = self._read_nodes([self._path(name)], name, [self.waitlist.path(name)])
        return found[1] if found else None, waiting

    def _create(self, name: Name) -> None:
        if self._write(name, None, "") is None:  # Either the node is there, or its bucket is not.
            bucket = self._path(name).rpartition("/")[0]
            self._client.ensure(bucket)
            self._write(name, None, "")

    def _create_with(
        self, name: Name, text: str, fair: bool, also: Name | None
    ) -> tuple[Cell, Cell | None] | None:
        if fair and not self._may_probe:
            return None
        path, generation = self._path(name), secrets.token_hex(16)
        probe = self.waitlist.order_path(name)

        def requests(client: KazooClient) -> list[IAsyncResult]:
            transaction = client.transaction()
            transaction.set_data(self._root, b"")  # Its reply has the time and the fence.
            transaction.create(path, _pack(name, generation, text))
            transaction.create(f"{path}/{generation}")
            if fair:  # The only way to require that a node does not exist.
                transaction.create(probe)
                transaction.delete(probe)
            reads = [client.get_async(self._path(also))] if also else []
            return [transaction.commit_async(), *reads]

        with self._reading(also or name, self._path(also or name)):
            results, *nodes = self._client.send(requests)
            if fair and isinstance(results[3], NoNodeError | NoAuthError):
                self._prepare_probe(probe)
                return None
            if any(isinstance(result, Exception) for result in results):
                return None
            zxid, now = results[0].mzxid, results[0].mtime
            second = _unpack(nodes[0], now)[1] if any(nodes) else None
        return Cell(text, Version(zxid, 0, generation), now, floor=zxid), second

    def _prepare_probe(self, probe: str) -> None:
        try:
            self._client.ensure(probe.rpartition("/")[0])
        except Forbidden:
            self._may_probe = False

    def _swap(self, name: Name, cell: Cell, text: str, expires: int) -> bool:
        return self._write(name, cell, text) is not None

    def _delete(self, name: Name, cell: Cell) -> bool:
        return self._write(name, cell, None) is not None

    def _save_and_look(self, name: Name, cell: Cell, record: Record) -> bool | None:
        text = record.dump() if record.leases else None
        return self._write(name, cell, text, [self.waitlist.path(name)])

    def _cells(self) -> Iterator[tuple[Name, Cell]]:
        def read(paths: Sequence[str]) -> list[tuple[Name, Cell] | None]:
            return self._read_nodes(paths)[0]

        for bucket in self._children(self._root):
            paths = self._children(bucket)
            for start in range(0, len(paths), BATCH):
                yield from filter(
                    None, self._damage.read_batch(read, paths[start : start + BATCH], None)
                )

    def _path(self, name: Name) -> str:
        # Buckets keep a list of children under the megabyte that one reply may have.
        node = digest(*name)
        return f"{self._root}/{node[:2]}/{node}"

    def _children(self, path: str) -> list[str]:
        (children,) = self._client.read_each(KazooClient.get_children_async, [path])
        return [f"{path}/{child}" for child in children or ()]

    def _read_nodes(
        self, paths: Sequence[str], name: Name | None = None, lists: Sequence[str] = ()
    ) -> tuple[list[tuple[Name, Cell] | None], bool]:
        """The content of each node that exists, and whether any of the waitlists has entries."""

        def requests(client: KazooClient) -> list[IAsyncResult]:
            # Writing to the root tells the leader's time, and brings a lagging server up to date.
            now = client.set_async(self._root, b"")
            return [now, *map(client.get_async, paths), *map(client.exists_async, lists)]

        with self._reading(name or "a key", paths[0]):
            root, *rest = self._client.ask(requests)
            nodes, stats = rest[: len(paths)], rest[len(paths) :]
            cells = [_unpack(node, root.mtime) if root and node else None for node in nodes]
        return cells, any(map(length_of, stats))

    @contextmanager
    def _reading(self, what: Name | str, path: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._damage.error(what, f"{error} ({path})") from None
        except Forbidden:
            # This raises if all of the store is closed to the user, and not only this node.
            self._client.ask(lambda client: [client.set_async(self._root, b"")])
            cause = f"Not authorized. Its node's ACL leaves this user out ({path})"
            raise self._damage.error(what, cause) from None

    def _write(
        self, name: Name, cell: Cell | None, text: str | None, lists: Sequence[str] = ()
    ) -> bool | None:
        """Create, change or delete a node. Then tell whether any of the waitlists has entries.

        Returns ``None`` if it lost a race.
        """
        results, *stats = self._client.send(
            lambda client: [
                self._transaction(client.transaction(), name, cell, text).commit_async(),
                *map(client.exists_async, lists),
            ]
        )
        failure = failure_in(results, self)
        if isinstance(failure, NotEmptyError):
            raise self._damage.error(name, f"its node has a stray child ({self._path(name)})")
        return None if failure else any(map(length_of, stats))

    def _transaction(
        self, transaction: TransactionRequest, name: Name, cell: Cell | None, text: str | None
    ) -> TransactionRequest:
        path = self._path(name)
        _, version, generation = cell.version if cell else Version(0, 0, secrets.token_hex(16))
        if text is None:
            transaction.delete(f"{path}/{generation}")
            transaction.delete(path, version)
        elif cell:
            transaction.check(f"{path}/{generation}", 0)
            transaction.set_data(path, _pack(name, generation, text), version)
        else:
            transaction.create(path, _pack(name, generation, text))
            transaction.create(f"{path}/{generation}")
        return transaction


def _pack(name: Name, generation: str, text: str) -> bytes:
    return json.dumps([name, generation, text]).encode()


def _unpack(node: tuple[bytes | None, ZnodeStat], now: int) -> tuple[Name, Cell]:
    data, stat = node
    match load_json(data or b""):
        case [name, str(generation), str(text)] if generation.isalnum():
            version = Version(stat.czxid, stat.version, generation)
            return load_name(name), Cell(text, version, now, floor=stat.mzxid)
    raise ValueError("it is not a lease record")
