"""What ZooKeeper and Consul each provide."""

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from celery_dlock.backends._contract import Name
from celery_dlock.backends._wake_ups import Subscription


class Conflict(Exception):
    """Another step has changed what this one has read."""


class Node(NamedTuple):
    #: ``None`` if the user may not read it.
    stored: bytes | None
    version: int
    #: The index of the transaction that created it.
    created: int

    @property
    def value(self) -> bytes:
        if self.stored is None:
            raise ValueError("Not authorized. Its node's ACL leaves this user out")
        return self.stored


class Write(NamedTuple):
    #: ``folder`` makes `Nodes.children` list the path. A store may do that by itself.
    verb: Literal["create", "set", "delete", "check", "folder"]
    path: str
    value: bytes = b""
    #: The version that it must have. With 0, it must be missing or a folder that was never set.
    version: int | None = None


class Nodes(ABC):
    """Paths start below ``PREFIX.leases``. The methods raise `BackendUnavailable`."""

    #: How many writes one transaction may have.
    most_writes: int
    #: How many paths `read_with_time` reads as of one moment.
    atomic_reads: int
    #: Whether a node that is deleted and created anew can get a version that it had before.
    versions_recur: bool
    #: The step of the store's own clock, in milliseconds.
    clock_step = 1

    @abstractmethod
    def read(self, paths: Sequence[str]) -> list[Node | None]:
        """Reads them in this order."""

    @abstractmethod
    def read_with_time(self, paths: Sequence[str]) -> tuple[list[Node | None], int]:
        """As `read`, with the store's time in microseconds."""

    @abstractmethod
    def fits(self, writes: Sequence[Write]) -> bool:
        """Whether one transaction can have them."""

    @abstractmethod
    def commit(self, writes: Sequence[Write]) -> bool:
        """Make all of the writes, or none if a version differs."""

    @abstractmethod
    def put(self, paths: Sequence[str], value: bytes) -> None:
        """Set or create each of them, whatever is there. A few dozen take one round trip."""

    @abstractmethod
    def children(self, folders: Sequence[str]) -> list[list[str]]:
        """The paths directly below each folder, in order."""

    @abstractmethod
    def prune(self, folder: str) -> None:
        """Delete the folder if it is empty."""

    @abstractmethod
    def leaves(self, folder: str, depth: int) -> Iterator[str]:
        """The paths that are so many levels below the folder."""

    @abstractmethod
    def notify(self, topics: Collection[str]) -> None: ...

    @abstractmethod
    def subscribe(self) -> Subscription: ...

    @abstractmethod
    def old_path(self, name: Name) -> str:
        """Where releases 0.1 and 0.2 look for the name's record."""

    @abstractmethod
    def old_value(self, name: Name, text: str) -> bytes:
        """A record's text, as they store it."""

    @abstractmethod
    def old_text(self, node: Node) -> tuple[Name, str]:
        """The reverse of `old_value`. Raises `ValueError`."""

    def old_replaced(self, name: Name, node: Node, text: str | None) -> list[Write]:
        """The writes that replace or delete an old record, unless it has changed."""
        path = self.old_path(name)
        if text is None:
            return [Write("delete", path, version=node.version)]
        return [Write("set", path, self.old_value(name, text), node.version)]


def in_bucket(folder: str, id: str) -> str:
    """Buckets keep each list of children short."""
    return f"v2/{folder}/{id[:2]}/{id}"


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def pack(value: object) -> bytes:
    """Compression gives a message back the room that base64 takes, and adds a checksum."""
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def unpack(value: bytes) -> Any:
    try:
        return json.loads(zlib.decompress(value))
    except zlib.error:
        raise ValueError("its checksum is wrong") from None
