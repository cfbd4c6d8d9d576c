"""Waitlists in ZooKeeper, under ``PREFIX.waiters``.

An entry is a child of ``lists/BUCKET/DIGEST``, so that node's number of children is the list's
length. A third index, ``ids``, finds entries by the start of their id. One transaction changes an
entry and its index nodes. The nodes above them are created and deleted on the side.

A rank is a transaction id.
"""

import json
import queue
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from kazoo.client import KazooClient, TransactionRequest
from kazoo.interfaces import IAsyncResult
from kazoo.protocol.states import ZnodeStat

from celery_dlock.backends._contract import Backend, Name
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._record import load_json, load_name, milliseconds
from celery_dlock.backends._swap import attempts, digest
from celery_dlock.backends._tree import TOPICS, Stored, TreeWaitlist, topic_of
from celery_dlock.backends._waitlist import Entry
from celery_dlock.backends._zookeeper.client import Client, failure_in

_FOLDERS = ("lists", "ids", "order", "due", "topics")


class ZooKeeperWaitlist(TreeWaitlist):
    def __init__(self, backend: Backend, client: Client, damage: Damage, root: str) -> None:
        super().__init__(backend)
        self._client, self._damage, self._root = client, damage, root

    def path(self, name: Name) -> str:
        """The node whose children are the name's entries."""
        node = digest(*name)
        return f"{self._root}/lists/{node[:2]}/{node}"

    def order_path(self, name: Name) -> str:
        """A node that exists while the name's list has entries, and whose parent stays."""
        return self._full(f"order/{digest(*name)}")

    def park(
        self, name: Name, id: str, data: bytes, *, due: float, room: int, rank: int | None = None
    ) -> bool:
        path = self.path(name)
        for _ in attempts(self._backend, name):
            root, listed, node = self._client.ask(
                lambda client: [
                    client.set_async(self._root, b""),
                    client.exists_async(path),
                    client.get_async(f"{path}/{id}"),
                ]
            )
            if length_of(listed) >= room:
                break
            if root is None:
                self._create_root()
                continue
            entry = Entry(id, root.mzxid if rank is None else rank, data)
            new = Stored(entry, root.mtime + milliseconds(due))
            if self._change(name, node and _load(id, node), new):
                return True
        return False

    def remove(self, name: Name, id: str) -> None:
        for _ in attempts(self._backend, name):
            found = self._fetch(name, [id])
            if not found or self._change(name, found[0], None):
                return

    def find(self, name: Name, id_prefix: str) -> list[Entry]:
        index = f"ids/{digest(*name)}"
        buckets = [id_prefix[:2]] if id_prefix[1:] else self._children(index)
        ids = [
            id
            for bucket in buckets
            if bucket.startswith(id_prefix[:2])
            for id in self._children(f"{index}/{bucket}")
            if id.startswith(id_prefix)
        ]
        return [stored.entry for stored in self._fetch(name, ids)]

    def length(self, name: Name) -> int:
        return self.lengths([name])[0]

    def lengths(self, names: Sequence[Name]) -> list[int]:
        paths = [self.path(name) for name in names]
        return list(map(length_of, self._client.read_each(KazooClient.exists_async, paths)))

    def names(self, most: int | None = None) -> list[Name]:
        return list(islice(self._names(), most))

    def notify(self, name: Name, id: str) -> None:
        path = f"{self._root}/topics/{topic_of(name, id)}"
        if self._client.ask(lambda client: [client.set_async(path, b"")]) == [None]:
            self._client.ensure(path)
            # Another client may have created it, before the listener began to watch.
            self._client.ask(lambda client: [client.set_async(path, b"")])

    def _children(self, path: str) -> list[str]:
        (children,) = self._client.read_each(KazooClient.get_children_async, [self._full(path)])
        if children == [] and path not in _FOLDERS:
            self._delete_if_empty(self._full(path))
        return children or []

    def _fetch(self, name: Name, ids: Sequence[str]) -> list[Stored]:
        path = self.path(name)
        nodes = self._client.read_each(KazooClient.get_async, [f"{path}/{id}" for id in ids])
        return [_load(id, node) for id, node in zip(ids, nodes, strict=True) if node]

    def _now(self) -> int:
        (root,) = self._client.ask(lambda client: [client.set_async(self._root, b"")])
        return root.mtime if root else 0

    def _subscribe(self) -> "_Subscription":
        return _Subscription(self._backend, self._client, self._full("topics"))

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _names(self) -> Iterator[Name]:
        for bucket in self._children("lists"):
            paths = [self._full(path) for path in self._walk(f"lists/{bucket}", 1)]
            nodes = self._client.read_each(KazooClient.get_async, paths)
            for path, node in zip(paths, nodes, strict=True):
                if node and not length_of(node[1]):
                    self._delete_if_empty(path)
                elif node:
                    try:
                        yield load_name(load_json(node[0] or b""))
                    except ValueError as error:
                        self._damage.log(self._damage.error(f"the waitlist {path}", error))

    def _delete_if_empty(self, path: str) -> None:
        """For a node that a client left behind when it died."""
        self._client.ask(lambda client: [client.delete_async(path)])

    def _create_root(self) -> None:
        self._client.ensure(self._root)

    def _nodes(self, name: Name, stored: Stored) -> list[str]:
        """The entry's node, and then its index nodes."""
        id = stored.entry.id
        indexes = [f"ids/{digest(*name)}/{id[:2]}/{id}", *stored.index_paths(name)]
        return [f"{self.path(name)}/{id}", *map(self._full, indexes)]

    def _parents(self, name: Name, stored: Stored | None) -> set[str]:
        parents = set()
        for node in self._nodes(name, stored) if stored else ():
            while (node := node.rpartition("/")[0]) != self._root:
                parents.add(node)
        return parents

    def _change(self, name: Name, old: Stored | None, new: Stored | None) -> bool:
        """Replace ``old`` with ``new``. Return false if that lost a race."""
        had, has = self._parents(name, old), self._parents(name, new)
        created = sorted(has - had)
        deleted = sorted(had - has - set(map(self._full, _FOLDERS)), reverse=True)
        data = {self.path(name): json.dumps(name).encode()}

        def requests(client: KazooClient) -> list[IAsyncResult]:
            return [
                *(client.create_async(path, data.get(path, b"")) for path in created),
                self._transaction(client.transaction(), name, old, new).commit_async(),
                *map(client.delete_async, deleted),  # This fails for those that are still in use.
            ]

        results = self._client.ask(requests)[len(created)]
        return failure_in(results, self._backend) is None

    def _transaction(
        self, transaction: TransactionRequest, name: Name, old: Stored | None, new: Stored | None
    ) -> TransactionRequest:
        if old:
            node, *indexes = self._nodes(name, old)
            transaction.delete(node, old.version)
            for path in indexes:
                transaction.delete(path)
        if new:
            node, *indexes = self._nodes(name, new)
            transaction.create(node, new.dump())
            for path in indexes:
                transaction.create(path)
        return transaction


def length_of(stat: ZnodeStat | None) -> int:
    return stat.numChildren if stat else 0


def _load(id: str, node: tuple[bytes | None, ZnodeStat]) -> Stored:
    return Stored.load(id, node[0] or b"", node[1].version)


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
