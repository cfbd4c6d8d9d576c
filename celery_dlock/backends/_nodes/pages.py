"""A B-tree whose pages are nodes. It is changed in memory, and then gives the writes to commit.

A page's node is never changed, but replaced by one with a new id. So all pages that are reached
from one root are of one moment, and a page that was read once can be remembered.
"""

import json
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from celery_dlock.backends._nodes.store import Write, in_bucket, pack

#: A page whose JSON has more bytes than this is split.
PAGE_SIZE = 16_000

#: Entries are in the order of these.
Place = list[Any]
_place = itemgetter(0)


def page_path(id: str) -> str:
    return in_bucket("pages", id)


def is_page(path: str) -> bool:
    return path.startswith("v2/pages/")


class Link(NamedTuple):
    #: Places from here up to the next link's are in this page. The first link has all before, too.
    first: Place
    id: str
    #: The number of entries below it.
    size: int


@dataclass
class Page:
    is_leaf: bool
    #: In a leaf, pairs of a place and a value. Otherwise links.
    entries: list[Any]
    changed: bool = False

    @classmethod
    def load(cls, is_leaf: bool, entries: list[Any]) -> "Page":
        return cls(is_leaf, entries if is_leaf else [Link(*each) for each in entries])

    @property
    def size(self) -> int:
        return len(self.entries) if self.is_leaf else sum(link.size for link in self.entries)

    def index_of(self, place: Place) -> int:
        if self.is_leaf:
            return bisect_left(self.entries, place, key=_place)
        return max(bisect_right(self.entries, place, key=_place) - 1, 0)


class Missing(Exception):
    """A lookup needs pages that have not been read."""

    def __init__(self, links: list[Link]) -> None:
        self.links = links


class Tree:
    def __init__(self, root: Page, fetch: Callable[[Sequence[Link]], None]) -> None:
        """``fetch`` must add the pages to `loaded`, or raise `Missing`."""
        self.root, self._fetch = root, fetch
        self.loaded: dict[str, Page] = {}

    def get(self, place: Place) -> Any:
        leaf, at = self._descend(place)[-1]
        return next((value for each, value in leaf.entries[at : at + 1] if each == place), None)

    def set(self, place: Place, value: object) -> None:
        """``None`` deletes the entry."""
        *above, (leaf, at) = self._descend(place)
        had = at < len(leaf.entries) and leaf.entries[at][0] == place
        leaf.entries[at : at + had] = [] if value is None else [[place, value]]
        leaf.changed = True
        for page, at in above:
            link = page.entries[at]
            page.entries[at] = link._replace(size=link.size + (value is not None) - had)
            page.changed = True

    def following(self, start: Place, count: int, skip: int = 0) -> list[Any]:
        """Up to ``count`` entries, after the first ``skip`` of those from ``start`` on."""
        path = self._descend(start)
        before = sum(link.size for page, at in path[:-1] for link in page.entries[:at])
        first = before + path[-1][1] + skip
        return list(self._between(self.root, first, first + count))

    def settle(self) -> list[Write]:
        """Split and delete pages as needed. Returns the writes for all pages but the root."""
        writes: list[Write] = []
        while not self.root.is_leaf and len(used := [x for x in self.root.entries if x.size]) == 1:
            self.root.entries.remove(used[0])
            self._settle(self.root, writes)
            self.root = self._page(used[0])
            writes.append(Write("delete", page_path(used[0].id)))
        self._settle(self.root, writes)
        while len(_split(self.root.entries)) > 1:
            self.root = Page(False, _store(self.root, writes))
        self.root.is_leaf |= not self.root.entries
        return writes

    def _page(self, link: Link) -> Page:
        if link.id not in self.loaded:
            self._fetch([link])
        return self.loaded[link.id]

    def _descend(self, place: Place) -> list[tuple[Page, int]]:
        page, path = self.root, []
        while True:
            path.append((page, at := page.index_of(place)))
            if page.is_leaf:
                return path
            page = self._page(page.entries[at])

    def _between(self, page: Page, first: int, end: int) -> Iterator[Any]:
        if page.is_leaf:
            yield from page.entries[max(first, 0) : end]
            return
        wanted, before = [], 0
        for link in page.entries:
            if first < before + link.size and before < end:
                wanted.append((link, before))
            before += link.size
        if missing := [link for link, _ in wanted if link.id not in self.loaded]:
            self._fetch(missing)
        for link, before in wanted:
            yield from self._between(self.loaded[link.id], first - before, end - before)

    def _settle(self, page: Page, writes: list[Write]) -> None:
        if page.is_leaf:
            return
        links = []
        for link in page.entries:
            if (child := self.loaded.get(link.id)) and child.changed:
                self._settle(child, writes)
                links += _store(child, writes)
                writes.append(Write("delete", page_path(link.id)))
            else:
                links.append(link)
        page.entries = links


def _store(page: Page, writes: list[Write]) -> list[Link]:
    links = []
    for entries in _split(page.entries) if page.entries else ():
        link = Link(entries[0][0], secrets.token_hex(12), Page(page.is_leaf, entries).size)
        writes.append(Write("create", page_path(link.id), pack([page.is_leaf, entries])))
        links.append(link)
    return links


def _split(entries: list[Any]) -> list[list[Any]]:
    if len(entries) < 4 or len(json.dumps(entries)) <= PAGE_SIZE:
        return [entries]
    half = len(entries) // 2
    return _split(entries[:half]) + _split(entries[half:])
