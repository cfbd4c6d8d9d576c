"""Reads the state of rates, quotas and slots, and the overrides of their limits."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from celery_dlock._admin.facts import Kind, Override, Pace, Usage, Waiting
from celery_dlock._admin.lists import names_of, read_all
from celery_dlock._admission import limits, rates
from celery_dlock._admission.state import OVERRIDE, View, limits_of
from celery_dlock._core.needs import PAUSED, Need
from celery_dlock._process.store import Store
from celery_dlock.backends import Name
from celery_dlock.backends._step import Read

#: More than a rate has rows, and than tasks share a key.
_ROWS = 32


class Numbers:
    def __init__(self, store: Store) -> None:
        self._store = store

    @cached_property
    def keys(self) -> set[str]:
        """The rates and quotas that are partly used, and the keys with an override."""
        read = [name for name, seen in self._view.items() if seen.rows]
        return {x.key for x in read if x != limits_of(x.key) or self.override(x.key)}

    def kind(self, key: str, lines: Iterable[Name]) -> Kind:
        rate, quota, override = Need.rate(key), Need.quota(key), self.override(key)
        if rate.line in lines or self._view[rate.name].rows or (override and override.per):
            return "rate"
        return "quota" if quota.line in lines or self._view[quota.name].rows else "lock"

    def override(self, key: str) -> Override | None:
        row = self._view[limits_of(key)].get(OVERRIDE)
        if not (row and (stored := limits.read(row.data))):
            return None
        return Override(stored.number, stored.per or None, row.since / 1e6)

    def pace(self, key: str, waiters: Sequence[Waiting]) -> Pace:
        need = self._in_force(Need.rate(key), waiters)
        wait = rates.wait_for((need or Need.rate(key))._replace(cost=1), self._view)
        return Pace(wait, need.seconds, need.limit) if need else Pace(wait)

    def usage(self, key: str, kind: Kind, waiters: Sequence[Waiting]) -> Usage | None:
        if kind == "quota":
            need = self._in_force(quota := Need.quota(key), waiters)
            spent = self._view[quota.name].load
            return Usage(spent, need.limit, need.seconds) if need else Usage(spent)
        if not ((need := self._in_force(Need(key), waiters)) and need.limit != 1):
            return None
        load = read_all(self._store, [Read(need.name)])[need.name].load
        return Usage(max(load - PAUSED if load > PAUSED // 2 else load, 0), need.limit)

    @cached_property
    def _view(self) -> View:
        names = names_of(self._store, "rate", "quota", "limit")
        return read_all(self._store, [Read(name, count=_ROWS) for name in names])

    def _in_force(self, like: Need, waiters: Sequence[Waiting]) -> Need | None:
        """The numbers of the first waiter that has this need."""
        for waiter in (who.stored for who in waiters if who.stored):
            for need in limits.as_last_asked(waiter, self._view).needs:
                if (need.name, need.kind) == (like.name, like.kind):
                    return limits.in_force(need, self._view)[0]
        return None
