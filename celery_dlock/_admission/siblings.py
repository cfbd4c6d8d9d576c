"""Waiters of one process that want the same, so that only the first need watch for its turn.

Each has its own place in the store's line. But the others follow the first: they sleep, and make no
request, until it has left. So a wait costs the same however many there are.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from itertools import count
from operator import attrgetter
from weakref import WeakValueDictionary

from celery_dlock._base.native import mutex

#: How many may be looking at once, where several can hold the key.
_MOST_AWAKE = 64
_PLACE = attrgetter("place")


class Siblings:
    def __init__(self) -> None:
        self.members: list[Sibling] = []
        self.guard, self.arrivals = mutex(), count()

    def wake(self, more: int = 0) -> None:
        """The first, and that many of the followers that are asleep."""
        with self.guard:
            front = self.members[: max(more + 1, _MOST_AWAKE) if more else 1]
            woken = front[:1] + [each for each in front[1:] if each.is_asleep][:more]
            for each in woken:
                each.is_asleep = False
        for each in woken:
            each.wake()


#: By what they want. Each lasts for as long as it has a member.
Families = WeakValueDictionary[Hashable, Siblings]


class Sibling:
    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake, self.is_asleep, self.place = wake, False, (0, 0)
        self._siblings: Siblings | None = None

    def follows(self, families: Families, wants: Hashable, rank: int) -> bool:
        """Take this place, and say whether another is ahead. Then ``wake`` will be called."""
        siblings = families.get(wants) or families.setdefault(wants, Siblings())
        if siblings is not self._siblings or rank != self.place[0]:
            self.leave()
            with siblings.guard:
                self._siblings, self.place = siblings, (rank, next(siblings.arrivals))
                insort(siblings.members, self, key=_PLACE)
        with siblings.guard:
            self.is_asleep = siblings.members[0] is not self
            return self.is_asleep

    def leave(self, *, shares: bool = False, failed: bool = False) -> None:
        """If it ``shares`` its key, there may be room for many. If the store has ``failed``, all
        are to find that out at once.
        """
        siblings, self._siblings = self._siblings, None
        if siblings:
            with siblings.guard:
                index = bisect_left(siblings.members, self.place, key=_PLACE)
                del siblings.members[index]
            if shares or index == 0:
                siblings.wake(len(siblings.members) if failed else 2 if shares else 0)
