"""Reads the lists in which a store keeps its waiters. A long one costs no more than its front."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import cast

from celery_dlock._admin.facts import Waiting
from celery_dlock._admission import migration
from celery_dlock._admission.describing import JOINERS
from celery_dlock._admission.state import ASIDE, WAITERS, View
from celery_dlock._admission.waiter import peers_of
from celery_dlock._core.needs import CALLS
from celery_dlock._process.store import Store
from celery_dlock.backends import Name, StepBackend
from celery_dlock.backends._step import Read, family_of

#: How many waiters of each list are read at first.
FRONT = 5
_LINE, _GROUP, _PEERS = "@line", "@group", "@peers"
_JOINERS = peers_of("", JOINERS).facet
_READS_PER_STEP, _PAGE = 200, 500


def read_all(store: Store, reads: Sequence[Read]) -> View:
    """In several requests. A name that can't be read is logged, and has no rows."""
    whole, damage = View(), cast(StepBackend, store.backend)._damage  # noqa: SLF001

    def read(some: Sequence[Read]) -> Sequence[Read]:
        _, view = store.gate.lines.link.ask(reads=some)
        whole.update(view)
        whole.now = view.now
        return some

    for start in range(0, len(reads), _READS_PER_STEP):
        damage.read_batch(read, reads[start : start + _READS_PER_STEP], reads[start])
    return whole


def names_of(store: Store, *families: str) -> dict[Name, int]:
    if not store.capabilities.waitlist:
        return {}
    migration.ensure(store.gate.lines.link)
    return dict(cast(StepBackend, store.backend).names(families))


class Lists:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._longer: dict[tuple[Name, int], list[Waiting]] = {}

    @cached_property
    def lengths(self) -> dict[Name, int]:
        return names_of(self._store, _LINE, _GROUP, _PEERS, WAITERS, ASIDE)

    @cached_property
    def lines(self) -> dict[str, list[Name]]:
        """By key: its own lines, and the groups whose first waiter stands in one of those."""
        found = defaultdict(list)
        for name in sorted(self.lengths):
            # A debounced call stands only among its peers. A joiner is always in a line too.
            if family_of(name) in (_LINE, _GROUP, _PEERS) and name.facet != _JOINERS:
                for key in self._keys_awaited_in(name):
                    found[key].append(name)
        return dict(found)

    @cached_property
    def out_of_line(self) -> dict[str, list[Waiting]]:
        """By each key that they need: those that are woken, away or kept aside."""
        found = defaultdict(list)
        for name in self.lengths:
            for each in self._oldest(name) if name.facet in (WAITERS, ASIDE) else ():
                if name.facet == ASIDE or (each.stored and not each.stored.lines):
                    for key in keys_of(each) or [name.key]:
                        found[key].append(each)
        return dict(found)

    @cached_property
    def everyone(self) -> list[Waiting]:
        """Reads every waiter."""
        rosters = (name for name in self.lengths if name.facet == WAITERS)
        return [each for name in rosters for each in self.front(name, None) if each.stored]

    def front(self, name: Name, most: int | None = FRONT) -> list[Waiting]:
        """The first so many of one list, or all of it."""
        length = self.lengths.get(name, 0)
        if (count := length if most is None else min(most, length)) <= FRONT:
            return self._fronts.get(name, [])[:count]
        if (name, count) not in self._longer:
            # From the back: as waiters leave, the others move towards the pages yet to be read.
            pages = [self._page(name, count, skip) for skip in reversed(range(0, count, _PAGE))]
            unique = {each.entry: each for page in reversed(pages) for each in page}
            self._longer[name, count] = list(unique.values())
        return self._longer[name, count]

    @cached_property
    def _fronts(self) -> dict[Name, list[Waiting]]:
        reads = [Read(name, count=FRONT) for name in self.lengths]
        view = read_all(self._store, reads) if reads else View()
        return {name: [Waiting.of(row) for row in seen.rows] for name, seen in view.items()}

    def _page(self, name: Name, count: int, skip: int) -> list[Waiting]:
        view = read_all(self._store, [Read(name, "", min(_PAGE, count - skip), skip)])
        return [Waiting.of(row) for row in view[name].rows]

    def _oldest(self, name: Name) -> list[Waiting]:
        """Waiters leave their lines oldest first, so read on until one still stands in line."""
        most = FRONT
        while len(found := self.front(name, most)) == most and not _is_in_line(found[-1]):
            most *= 10
        return found

    def _keys_awaited_in(self, line: Name) -> set[str]:
        return {name.key for name in self._leads_to(line, set())} or {line.key}

    def _leads_to(self, line: Name, met: set[Name]) -> Iterator[Name]:
        met.add(line)
        if family_of(line) == _LINE:
            yield line
        elif family_of(line) == _GROUP:
            for first in self.front(line, 1):
                for other in first.stored.lines if first.stored else ():
                    yield from () if other in met else self._leads_to(other, met)


def keys_of(who: Waiting) -> list[str]:
    return list(dict.fromkeys(need.key for need in who.needs if need.facet != CALLS))


def _is_in_line(who: Waiting) -> bool:
    return bool(who.stored and who.stored.lines)
