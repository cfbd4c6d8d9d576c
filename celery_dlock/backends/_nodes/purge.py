"""Deletes the rows that have ended, and the roots of keys that have no rows."""

import random
import time
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

from celery_dlock.backends._damage import Damage
from celery_dlock.backends._nodes.attempt import floor_of
from celery_dlock.backends._nodes.key import Root
from celery_dlock.backends._nodes.store import Node, Nodes, Write, pack, parent_of, unpack
from celery_dlock.backends._nodes.turns import CLAIMS

#: A purge ends after this many keys with nothing to delete, or this many seconds. The next one
#: goes on from there.
_MOST_IN_USE, _LONGEST = 10_000, 20.0
_AT_ONCE, _TIDIED_AT_ONCE = 60, 10
_DIGITS = "0123456789abcdef"


class Purge:
    def __init__(self, nodes: Nodes, damage: Damage, tidy: Callable[[Sequence[str]], None]) -> None:
        """``tidy`` deletes the rows that have ended under some keys."""
        self._nodes, self._damage, self._tidy = nodes, damage, tidy
        self._next = random.randrange(len(_DIGITS))

    def run(self) -> None:
        for path in self._nodes.children([CLAIMS])[0]:  # Its client may have died.
            self._nodes.commit([Write("delete", path)])
        in_use, deadline = 0, time.monotonic() + _LONGEST
        for _ in _DIGITS:
            self._next = (self._next + 1) % len(_DIGITS)
            buckets = self._nodes.children([f"v2/keys/{_DIGITS[self._next]}{x}" for x in _DIGITS])
            turns = zip_longest(*(_parts(paths, _AT_ONCE) for paths in buckets))
            # The buckets take turns, since a change of a floor makes that bucket's steps try again.
            for paths in filter(None, chain.from_iterable(turns)):
                in_use += self._clean(paths)
                if time.monotonic() > deadline:
                    return
            if in_use >= _MOST_IN_USE:
                return

    def _clean(self, paths: Sequence[str]) -> int:
        """Returns how many of these roots, which share a bucket, it has left as they were."""
        nodes, now = self._nodes.read_with_time(paths)
        roots = {path: self._root(path, node) for path, node in zip(paths, nodes, strict=True)}
        ended = {path: root.key for path, root in roots.items() if root and root.ends <= now}
        for keys in _parts(list(ended.values()), _TIDIED_AT_ONCE):
            self._tidy(keys)
        unused = [path for path, root in roots.items() if root and not root.entries]
        self._delete([*unused, *ended])
        return len(paths) - len(unused) - len(ended)

    def _delete(self, paths: Sequence[str]) -> None:
        if not paths:
            return
        floor, *nodes = self._nodes.read([bucket := parent_of(paths[0]), *paths])
        writes, stamps = [], []
        for path, node in zip(paths, nodes, strict=True):
            if node and (root := self._root(path, node)) and not root.entries:
                writes.append(Write("delete", path, version=node.version))
                stamps.append(root.stamp)
        if not writes:
            return
        # One more, since Consul does not count a write of the same value.
        value = pack(max(floor_of(floor) + 1, *stamps))
        raised = Write("set", bucket, value, floor.version if floor else 0)
        if not self._nodes.commit([raised, *writes]) and len(writes) > 1:
            for half in writes[::2], writes[1::2]:  # A key is in use again.
                self._delete([write.path for write in half])

    def _root(self, path: str, node: Node | None) -> Root | None:
        try:
            return Root(*unpack(node.value)) if node else None
        except (ValueError, TypeError) as error:
            self._damage.log(self._damage.error("a key", f"{error} ({path})"))
            return None


def _parts(items: Sequence[str], size: int) -> list[Sequence[str]]:
    return [items[at : at + size] for at in range(0, len(items), size)]
