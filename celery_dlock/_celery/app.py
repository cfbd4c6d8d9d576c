"""Joins an app to its locker. Equal addresses share one, and so its connections."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from celery_dlock._celery.broker.publisher import find_publisher
from celery_dlock._celery.config.options import Options
from celery_dlock._celery.config.settings import Finder, address_of, prefix_of
from celery_dlock._leases.locker import Locker
from celery_dlock._values import wrong
from celery_dlock.backends import open_backend
from celery_dlock.errors import ConfigurationError


class Site(NamedTuple):
    locker: Locker
    trusted: bool = True
    #: The shorter of the worker's own two time limits.
    time_limit: float | None = None

    @property
    def can_park(self) -> bool:
        return self.trusted and self.locker.backend.waitlist is not None

    def check(self, task_name: str, options: Options) -> None:
        """Refuse what this store can't honour."""
        try:
            self.locker.check_ttl("lock_ttl", options.ttl)
            if options.parks and not self.can_park:
                raise wrong("on_conflict", options.policy, self._why_not_park())
        except ConfigurationError as error:
            raise ConfigurationError(f"task {task_name}: {error}") from None

    def _why_not_park(self) -> str:
        if self.trusted:
            return (
                f'{self.locker.backend!r} has no waitlist. Use "retry", or a store that has one: '
                "Redis, Sentinel, Cluster, PostgreSQL, MySQL or SQLite"
            )
        return (
            f"parked messages would be only as durable as {self.locker.backend!r}, which is not "
            "the broker. Set dlock_backend_url to say where they belong"
        )


_lockers: dict[tuple[str, str, str], Locker] = {}
#: Sites that stand in for all others, the last one first. For tests.
overrides: list[Site] = []


def locker_at(url: str, options: Mapping[str, Any], prefix: str) -> Locker:
    address = (
        url,
        json.dumps(dict(options), sort_keys=True, default=repr) if options else "",
        prefix,
    )
    if address not in _lockers:
        _lockers.setdefault(address, Locker(open_backend(url, options, prefix), find_publisher))
    return _lockers[address]


def site_of(app: Any, finders: Collection[Finder] = ()) -> Site:
    """A worker pins its site. Elsewhere the settings may still change, as tests make them do."""
    if overrides:
        return overrides[-1]
    pinned: Site | None = app.__dict__.get("_dlock_site")
    if pinned:
        return pinned
    url, options, trusted = address_of(app, finders)
    return Site(locker_at(url, options, prefix_of(app)), trusted)
