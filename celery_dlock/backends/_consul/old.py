"""The data of releases 0.1 and 0.2. Their waitlists are under ``wait/``, each with 16 counters."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from celery_dlock.backends._consul.client import Client, Pair, Step
from celery_dlock.backends._consul.nodes import key_of, node_of
from celery_dlock.backends._contract import Backend, Name
from celery_dlock.backends._damage import Damage
from celery_dlock.backends._nodes.index import in_order
from celery_dlock.backends._nodes.old import OldNodes, entry_in
from celery_dlock.backends._nodes.store import Node, Nodes
from celery_dlock.backends._record import load_json, load_name
from celery_dlock.backends._step import Row
from celery_dlock.backends._swap import attempts, digest
from celery_dlock.backends._version1 import OldRecord

_COUNTS = "wait/counts/"
_DIGITS = "0123456789abcdef"
#: Each takes up to five of a transaction's 64 steps.
_REMOVED_AT_ONCE = 12


class ConsulOld(OldNodes):
    def __init__(
        self,
        backend: Backend,
        client: Client,
        nodes: Nodes,
        damage: Damage,
        convert: Callable[[OldRecord, Sequence[Row]], None],
    ) -> None:
        super().__init__(nodes, damage, convert)
        self._backend, self._client = backend, client

    def lists(self) -> list[Name]:
        names: dict[Name, None] = {}
        for pair in self._client.read(_COUNTS).pairs:
            with self._damage.skipping():
                names[self._counter(pair)[0]] = None
        return list(names)

    def remove(self, name: Name, ids: Sequence[str]) -> None:
        for at in range(0, len(ids), _REMOVED_AT_ONCE):
            for _ in attempts(self._backend, name):
                if self._remove(name, ids[at : at + _REMOVED_AT_ONCE]):
                    break
        listed = digest(*name)
        empty = [Step("check-not-exists", f"{_COUNTS}{listed}/{digit}") for digit in _DIGITS]
        indexes = [Step("delete-tree", f"wait/{index}/{listed}") for index in ("order", "due")]
        self._client.commit([*empty, *indexes])

    def _remove(self, name: Name, ids: Sequence[str]) -> bool:
        steps, removed, listed = [], Counter[str](), digest(*name)
        for id, node in zip(ids, self._entry_nodes(name, ids), strict=True):
            if node:
                key, places = _entry_key(name, id), entry_in(id, node.value)[1]
                keys = [key, *(key_of(f"wait/{x}/{listed}/{path}") for x, path in places.items())]
                steps.append(Step("check-index", key, expected=node.version))
                steps += [Step("delete", key) for key in keys]
                removed[f"{_COUNTS}{listed}/{digest(id)[0]}"] += 1
        for pair in self._client.read(*removed).pairs if removed else ():
            left = self._counter(pair)[1] - removed[pair.key]
            verb, value = "cas" if left > 0 else "delete-cas", json.dumps([name, left]).encode()
            steps.append(Step(verb, pair.key, value, pair.modify_index))
        return not steps or self._client.commit(steps) is not None

    def _counter(self, pair: Pair) -> tuple[Name, int]:
        try:
            match load_json(pair.value):
                case [name, int(count)]:
                    return load_name(name), count
            raise ValueError("it is not a counter")
        except ValueError as error:
            raise self._damage.error("a waitlist", f"{error} ({pair.key})") from None

    def _record_nodes(self) -> Iterator[tuple[Node, int]]:
        for digit in _DIGITS:  # In parts, to keep each reply small.
            found = self._client.read(digit)
            yield from ((node_of(pair), found.now * 1000) for pair in found.pairs)

    def _order(self, name: Name) -> Iterator[str]:
        return in_order(self._nodes, [f"wait/order/{digest(*name)}"], 3)

    def _entry_nodes(self, name: Name, ids: Sequence[str]) -> Sequence[Node | None]:
        keys = [_entry_key(name, id) for id in ids]
        nodes = {pair.key: node_of(pair) for pair in self._client.read(*keys).pairs}
        return [nodes.get(key) for key in keys]


def _entry_key(name: Name, id: str) -> str:
    return f"wait/entries/{digest(*name)}/{id}."
