"""Nodes as Consul's keys.

To list a prefix, Consul walks all keys that have it. So a node is the key ``FOLDER:CHILD``, and
listing a folder does not walk the levels below its children.
"""

import json
import secrets
import time
from collections.abc import Collection, Iterator, Sequence

from celery_dlock.backends._consul.client import MOST_STEPS, Client, Found, Pair, Step, close
from celery_dlock.backends._contract import Name
from celery_dlock.backends._nodes.store import Node, Nodes, Write
from celery_dlock.backends._record import load_json, load_name
from celery_dlock.backends._swap import digest

SECOND = 1_000_000
_MOST_BYTES = 512 * 1024
#: About what a write takes, besides its key and its value.
_OVERHEAD = 80
_TOPICS = "v2/topics/"


class ConsulNodes(Nodes):
    most_writes = 64
    atomic_reads = MOST_STEPS
    versions_recur = False
    clock_step = 1000

    def __init__(self, client: Client) -> None:
        self._client = client
        #: The server's time less the monotonic one, in microseconds. This host's is a first guess.
        self._offset = time.time_ns() // 1000 - _monotonic()

    def read(self, paths: Sequence[str]) -> list[Node | None]:
        return self.read_with_time(paths)[0] if paths else []

    def read_with_time(self, paths: Sequence[str]) -> tuple[list[Node | None], int]:
        keys, sent = list(map(key_of, paths)), _monotonic()
        found, received = self._read(keys), _monotonic()
        nodes, second = {pair.key: node_of(pair) for pair in found.pairs}, found.now * 1000
        # The server's clock was within that second at some time during the request.
        self._offset = min(max(self._offset, second - received), second + SECOND - sent)
        now = min(max(received + self._offset, second), second + SECOND - 1)
        return [nodes.get(key) for key in keys], now

    def fits(self, writes: Sequence[Write]) -> bool:
        each = len(self._client.root) + _OVERHEAD
        size = sum(each + len(write.path) + len(write.value) * 4 // 3 for write in writes)
        return len(writes) <= self.most_writes and size <= _MOST_BYTES

    def commit(self, writes: Sequence[Write]) -> bool:
        return self._client.commit(list(map(_step, writes))) is not None

    def put(self, paths: Sequence[str], value: bytes) -> None:
        steps = [_step(Write("set", path, value)) for path in paths]
        for at in range(0, len(steps), self.most_writes):
            self._client.commit(steps[at : at + self.most_writes])

    def children(self, folders: Sequence[str]) -> list[list[str]]:
        listed: dict[str, list[str]] = {folder: [] for folder in folders}
        for pair in self._read([f"{folder}:" for folder in folders]).pairs if folders else ():
            folder, _, child = pair.key.rpartition(":")
            listed[folder].append(f"{folder}/{child}")
        return [sorted(paths) for paths in listed.values()]

    def prune(self, folder: str) -> None:
        found = self._client.read(key := key_of(folder), f"{folder}:")
        if [pair.key for pair in found.pairs] == [key]:  # A new child changes its folder.
            self._client.commit([Step("delete-cas", key, expected=found.pairs[0].modify_index)])

    def leaves(self, folder: str, depth: int) -> Iterator[str]:
        return (key.replace(":", "/") for key in self._client.keys(f"{folder}/"))

    def notify(self, topics: Collection[str]) -> None:
        self._client.commit([_touch(_TOPICS + topic) for topic in topics])

    def subscribe(self) -> "_Subscription":
        return _Subscription(self._client)

    def old_path(self, name: Name) -> str:
        return digest(*name)

    def old_value(self, name: Name, text: str) -> bytes:
        return json.dumps([name, text]).encode()

    def old_text(self, node: Node) -> tuple[Name, str]:
        match load_json(node.value):
            case [name, str(text)]:
                return load_name(name), text
        raise ValueError("it is not a lease record")

    def old_replaced(self, name: Name, node: Node, text: str | None) -> list[Write]:
        # A conditional delete alone would succeed on a key that is gone.
        check = Write("check", self.old_path(name), version=node.version)
        return [check, *super().old_replaced(name, node, text)]

    def _read(self, prefixes: Sequence[str]) -> Found:
        prefixes = list(dict.fromkeys(prefixes)) or [_TOPICS + "none"]
        starts = range(0, len(prefixes), MOST_STEPS)
        parts = [self._client.read(*prefixes[at : at + MOST_STEPS]) for at in starts]
        return Found([pair for part in parts for pair in part.pairs], parts[0].now)


def key_of(path: str) -> str:
    return ":".join(path.rsplit("/", 1))


def node_of(pair: Pair) -> Node:
    return Node(pair.value, pair.modify_index, pair.create_index)


def _step(write: Write) -> Step:
    verb, path, value, version = write
    key = key_of(path)
    match verb:
        case "folder":
            return _touch(key)
        case "create":
            return Step("cas", key, value)
        case "check":
            return Step("check-index" if version else "check-not-exists", key, b"", version or 0)
        case "set":
            return Step("set" if version is None else "cas", key, value, version or 0)
        case "delete":
            return Step("delete" if version is None else "delete-cas", key, b"", version or 0)


def _touch(key: str) -> Step:
    return Step("set", key, secrets.token_bytes(8))  # The same value would not count as a write.


class _Subscription:
    """A blocking query, on a connection of its own."""

    def __init__(self, client: Client) -> None:
        self._client, self._connection = client, client.connect()
        self._index = 0
        self.read(0)

    def read(self, timeout: float) -> list[str]:
        seen = self._index
        pairs, self._index = self._client.watch(self._connection, _TOPICS, seen, timeout)
        return [pair.key.removeprefix(_TOPICS) for pair in pairs if pair.modify_index > seen]

    def close(self) -> None:
        close(self._connection)


def _monotonic() -> int:
    return time.monotonic_ns() // 1000
