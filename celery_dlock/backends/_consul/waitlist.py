"""Waitlists in Consul, under ``PREFIX.leases/wait/``, where a token for the leases may write.

Consul can't count keys, so each list has counters, which change together with its entries. There
are up to 16, so that clients seldom race for one. A counter that reaches 0 is deleted.

To list a path, Consul walks all keys below it. So each level of an index has keys of its own: a
child is the key ``PARENT:CHILD``. Whoever finds that a child has no children left deletes it.

A rank is the Raft index of the last parking under the prefix, plus one.
"""

import json
import secrets
from collections.abc import Sequence
from itertools import islice

from celery_dlock.backends._consul.client import LAG, MOST_STEPS, Client, Found, Pair, Step, close
from celery_dlock.backends._contract import Backend, Name
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._record import load_json, load_name, milliseconds
from celery_dlock.backends._swap import attempts, digest
from celery_dlock.backends._tree import Stored, TreeWaitlist, topic_of
from celery_dlock.backends._waitlist import Entry

_LAST_PARKING = "wait/rank"
_COUNTS = "wait/counts/"
_TOPICS = "wait/topics/"


def counts_of(name: Name) -> str:
    """A prefix that has keys if the name's list has entries."""
    return f"{_COUNTS}{digest(*name)}/"


def no_one_waits(name: Name) -> list[Step]:
    """Steps that fail a transaction if the name's list has entries."""
    counts = counts_of(name)
    return [Step("check-not-exists", counts + digit) for digit in "0123456789abcdef"]


def _entries_of(name: Name) -> str:
    return f"wait/entries/{digest(*name)}/"


def _key(name: Name, id: str) -> str:
    return f"{_entries_of(name)}{id}."  # The dot keeps one key from being the prefix of another.


def _node(path: str) -> str:
    return "wait/{0}:{2}".format(*path.rpartition("/"))


def _touch(key: str) -> Step:
    return Step("set", key, secrets.token_bytes(8))  # The same value would not count as a write.


class ConsulWaitlist(TreeWaitlist):
    def __init__(self, backend: Backend, client: Client, damage: Damage) -> None:
        super().__init__(backend)
        self._client, self._damage = client, damage

    def park(
        self, name: Name, id: str, data: bytes, *, due: float, room: int, rank: int | None = None
    ) -> bool:
        for _ in attempts(self._backend, name):
            found = self._client.read(_key(name, id), counts_of(name), _LAST_PARKING)
            if self._total(found, name) >= room:
                break
            last = max((pair.modify_index for pair in found.under(_LAST_PARKING)), default=0)
            entry = Entry(id, last + 1 if rank is None else rank, data)
            new = Stored(entry, found.now + (LAG + milliseconds(due) if due > 0 else 0))
            if self._client.commit([*self._change(name, id, found, new), _touch(_LAST_PARKING)]):
                return True
        return False

    def remove(self, name: Name, id: str) -> None:
        for _ in attempts(self._backend, name):
            found = self._client.read(_key(name, id), counts_of(name))
            if not _stored(found, name) or self._client.commit(self._change(name, id, found, None)):
                return

    def find(self, name: Name, id_prefix: str) -> list[Entry]:
        return [x.entry for x in _stored(self._client.read(_entries_of(name) + id_prefix), name)]

    def length(self, name: Name) -> int:
        return self._total(self._client.read(counts_of(name)), name)

    def lengths(self, names: Sequence[Name]) -> list[int]:
        def count(batch: Sequence[Name]) -> list[int]:
            found = self._client.read(*set(map(counts_of, batch)))
            return [self._total(found, name) for name in batch]

        batches = (names[at : at + MOST_STEPS] for at in range(0, len(names), MOST_STEPS))
        return [n for batch in batches for n in self._damage.read_batch(count, batch, 0)]

    def names(self, most: int | None = None) -> list[Name]:
        names: dict[Name, None] = {}
        for pair in self._client.read(_COUNTS).pairs:
            with self._damage.skipping():
                names[self._counter(pair)[0]] = None
        return list(islice(names, most))

    def notify(self, name: Name, id: str) -> None:
        self._client.commit([_touch(_TOPICS + topic_of(name, id))])

    def _children(self, path: str) -> list[str]:
        found = self._client.read(f"wait/{path}:", _node(path))
        children = [pair.key.rpartition(":")[2] for pair in found.under(f"wait/{path}:")]
        if found.pairs and not children:
            self._client.commit([Step("delete-cas", _node(path), b"", found.pairs[0].modify_index)])
        return children

    def _fetch(self, name: Name, ids: Sequence[str]) -> list[Stored]:
        keys = [_key(name, id) for id in ids]
        batches = (keys[at : at + MOST_STEPS] for at in range(0, len(keys), MOST_STEPS))
        return [x for batch in batches for x in _stored(self._client.read(*batch), name)]

    def _now(self) -> int:
        return self._client.read(_LAST_PARKING).now

    def _subscribe(self) -> "_Subscription":
        return _Subscription(self._client)

    def _change(self, name: Name, id: str, found: Found, new: Stored | None) -> list[Step]:
        """The steps that replace the entry, as it was found, with ``new``."""
        key, old = _key(name, id), next(iter(_stored(found, name)), None)
        steps = []
        if old:
            steps.append(Step("check-index", key, expected=old.version))
            steps += [Step("delete", _node(path)) for path in old.index_paths(name)]
        if new:
            steps.append(Step("cas", key, new.dump(), old.version if old else 0))
            for path in new.index_paths(name):
                steps += [_touch(_node(path.rsplit("/", up)[0])) for up in range(3)]
        else:
            steps.append(Step("delete", key))
        if not (old and new):
            steps.append(self._count(name, id, found, 1 if new else -1))
        if not new and self._total(found, name) == 1:
            steps += no_one_waits(name)
            steps += [Step("delete-tree", f"wait/{x}/{digest(*name)}") for x in ("order", "due")]
        return steps

    def _count(self, name: Name, id: str, found: Found, change: int) -> Step:
        key, count, index = counts_of(name) + digest(id)[0], change, 0
        for pair in found.under(key):
            count, index = self._counter(pair, name)[1] + change, pair.modify_index
        if count <= 0:
            return Step("delete-cas", key, expected=index)
        return Step("cas", key, json.dumps([name, count]).encode(), index)

    def _total(self, found: Found, name: Name) -> int:
        return sum(self._counter(pair, name)[1] for pair in found.under(counts_of(name)))

    def _counter(self, pair: Pair, name: Name | None = None) -> tuple[Name, int]:
        try:
            match load_json(pair.value):
                case [stored_name, int(count)]:
                    return load_name(stored_name), count
            raise ValueError("it is not a counter")
        except ValueError as error:
            cause = f"{error} ({self._client.root}{pair.key})"
            raise self._damage.error(name or "a waitlist", cause) from None


def _stored(found: Found, name: Name) -> list[Stored]:
    folder = _entries_of(name)
    return [
        Stored.load(pair.key[len(folder) : -1], pair.value, pair.modify_index)
        for pair in found.under(folder)
    ]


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
