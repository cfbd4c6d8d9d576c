"""The nodes under one root in ZooKeeper. A transaction's folders are created just before it."""

import json
import queue
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import NoNodeError, NotEmptyError
from kazoo.interfaces import IAsyncResult

from celery_dlock.backends._contract import Backend, Name
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._nodes.backend import TOPICS
from celery_dlock.backends._nodes.old import REFUSED
from celery_dlock.backends._nodes.store import Node, Nodes, Write, parent_of
from celery_dlock.backends._record import load_json, load_name
from celery_dlock.backends._swap import digest
from celery_dlock.backends._zookeeper.client import BATCH, Client, Forbidden, failure_in

#: The server closes the connection on a request of more than a megabyte.
_MOST_BYTES = 1_000_000
#: About what a write takes, besides its path and its value.
_OVERHEAD = 100
_REMEMBERED_FOLDERS = 10_000


class ZooKeeperNodes(Nodes):
    most_writes = 300
    atomic_reads = 1
    versions_recur = True

    def __init__(self, backend: Backend, client: Client, damage: Damage, root: str) -> None:
        self._backend, self._client, self._damage, self._root = backend, client, damage, root
        #: Folders that are probably there.
        self._folders: set[str] = set()

    def read(self, paths: Sequence[str]) -> list[Node | None]:
        try:
            return list(
                map(_node, self._client.read_each(KazooClient.get_async, self._full(paths)))
            )
        except Forbidden:
            return self._read_one_by_one(paths)[0]

    def read_with_time(self, paths: Sequence[str]) -> tuple[list[Node | None], int]:
        def requests(client: KazooClient) -> list[IAsyncResult]:
            # Writing to the root tells the leader's time, and brings a lagging server up to date.
            now = client.set_async(self._root, b"")
            return [now, *map(client.get_async, self._full(paths[:BATCH]))]

        try:
            root, *nodes = self._client.ask(requests)
        except Forbidden:
            return self._read_one_by_one(paths)
        if root is None:
            self._client.ensure(self._root)
            return self.read_with_time(paths)
        return [*map(_node, nodes), *self.read(paths[BATCH:])], root.mtime * 1000

    def fits(self, writes: Sequence[Write]) -> bool:
        each = len(self._root) + _OVERHEAD
        return sum(each + len(write.path) + len(write.value) for write in writes) <= _MOST_BYTES

    def commit(self, writes: Sequence[Write]) -> bool:
        often_pruned = {write.path for write in writes if write.verb == "folder"}
        writes = [write for write in writes if write.verb != "folder"]
        needed = {x for write in writes if write.verb == "create" for x in _above(write.path)}
        new = sorted(needed - self._folders)
        while len(new) > BATCH:
            self._client.send(partial(self._creating, new[:BATCH]))
            new = new[BATCH:]
        *_, results = self._client.send(
            lambda client: [*self._creating(new, client), self._transaction(writes, client)]
        )
        failure = failure_in(results, self._backend)
        if isinstance(failure, NotEmptyError):
            path = writes[results.index(failure)].path
            raise self._damage.error("a key", f"its node has a stray child ({path})")
        if isinstance(failure, NoNodeError) or len(self._folders) > _REMEMBERED_FOLDERS:
            self._folders = set()  # One may have been deleted. The next try creates it again.
        else:
            self._folders |= needed - often_pruned
        return not failure

    def put(self, paths: Sequence[str], value: bytes) -> None:
        def requests(some: Sequence[str], client: KazooClient) -> list[IAsyncResult]:
            folders = self._creating(sorted({x for path in some for x in _above(path)}), client)
            # ZooKeeper has no write that does both, so one of these two fails.
            writes = client.set_async, client.create_async
            return [*folders, *(write(x, value) for x in self._full(some) for write in writes)]

        for at in range(0, len(paths), BATCH // 2):
            self._client.ask(partial(requests, paths[at : at + BATCH // 2]))

    def children(self, folders: Sequence[str]) -> list[list[str]]:
        listed = self._client.read_each(KazooClient.get_children_async, self._full(folders))
        return [
            sorted(f"{folder}/{child}" for child in children or ())
            for folder, children in zip(folders, listed, strict=True)
        ]

    def prune(self, folder: str) -> None:
        self._client.ask(lambda client: [client.delete_async(f"{self._root}/{folder}")])

    def leaves(self, folder: str, depth: int) -> Iterator[str]:
        (paths,) = self.children([folder])
        if depth == 2:
            for at in range(0, len(paths), 32):
                yield from chain.from_iterable(self.children(paths[at : at + 32]))
        else:
            yield from (leaf for path in paths for leaf in self.leaves(path, depth - 1))

    def notify(self, topics: Collection[str]) -> None:
        paths = self._full([f"v2/topics/{topic}" for topic in topics])

        def touch(paths: Sequence[str]) -> list[Any]:
            return self._client.ask(lambda client: [client.set_async(x, b"") for x in paths])

        for path, stat in zip(paths, touch(paths), strict=True):
            if stat is None:
                self._client.ensure(path)
                touch([path])  # Another client may have created it before the listener watched.

    def subscribe(self) -> "_Subscription":
        return _Subscription(self._backend, self._client, f"{self._root}/v2/topics")

    def old_path(self, name: Name) -> str:
        node = digest(*name)
        return f"{node[:2]}/{node}"

    def old_value(self, name: Name, text: str, generation: str = "0") -> bytes:
        return json.dumps([name, generation, text]).encode()

    def old_text(self, node: Node) -> tuple[Name, str]:
        match load_json(node.value):
            case [name, str(generation), str(text)] if generation.isalnum():
                return load_name(name), text
        raise ValueError("it is not a lease record")

    def old_replaced(self, name: Name, node: Node, text: str | None) -> list[Write]:
        """Its only child is named for its *generation*, which tells it from an earlier node."""
        path, generation = self.old_path(name), json.loads(node.value)[1]
        if text in (None, REFUSED):
            return [
                Write("delete", f"{path}/{generation}"),
                *super().old_replaced(name, node, text),
            ]
        new = Write("set", path, self.old_value(name, text or "", generation), node.version)
        return [Write("check", f"{path}/{generation}", version=0), new]

    def _full(self, paths: Sequence[str]) -> list[str]:
        return [f"{self._root}/{path}" for path in paths]

    def _read_one_by_one(self, paths: Sequence[str]) -> tuple[list[Node | None], int]:
        """For when a node is closed to the user. Raises `Forbidden` if the whole store is."""
        (root,) = self._client.ask(lambda client: [client.set_async(self._root, b"")])
        nodes: list[Node | None] = []
        for path in self._full(paths):
            try:
                nodes += map(_node, self._client.read_each(KazooClient.get_async, [path]))
            except Forbidden:
                nodes.append(Node(None, 0, 0))
        return nodes, root.mtime * 1000

    def _creating(self, folders: Sequence[str], client: KazooClient) -> list[IAsyncResult]:
        return list(map(client.create_async, self._full(folders)))

    def _transaction(self, writes: Sequence[Write], client: KazooClient) -> IAsyncResult:
        transaction = client.transaction()
        for verb, path, value, version in writes:
            path, version = f"{self._root}/{path}", -1 if version is None else version
            if verb == "create":
                transaction.create(path, value)
            elif verb == "set":
                transaction.set_data(path, value, version)
            elif verb == "delete":
                transaction.delete(path, version)
            else:
                transaction.check(path, version)
        return transaction.commit_async()


def _node(found: Any) -> Node | None:
    return Node(found[0] or b"", found[1].version, found[1].czxid) if found else None


def _above(path: str) -> Iterator[str]:
    while path := parent_of(path):
        yield path


class _Subscription:
    """A watch on the node of each topic, in the session that the process has anyway."""

    def __init__(self, backend: Backend, client: Client, folder: str) -> None:
        self._backend, self._client = backend, client
        self._events = client.events()
        while not self._events.empty():  # They are from the watches of an earlier subscription.
            self._events.get()
        self._watch([f"{folder}/{topic}" for topic in TOPICS])

    def read(self, timeout: float) -> list[str]:
        try:
            path = self._events.get(timeout=timeout).path
        except queue.Empty:
            return []
        if path is None:
            raise self._backend.unavailable("the session has ended")
        self._watch([path])  # A watch fires once. It is set again before the listener looks.
        return [path.rpartition("/")[2]]

    def close(self) -> None:
        """Kazoo can't remove a watch."""

    def _watch(self, paths: list[str]) -> None:
        self._client.read_each(partial(KazooClient.exists_async, watch=self._events.put), paths)
