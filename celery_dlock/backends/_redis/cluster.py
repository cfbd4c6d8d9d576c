"""Redis Cluster. `ClusterKeys` decides a key's slot, and `SlotRoute` finds the slot's primary."""

from collections.abc import Sequence

import redis

from celery_dlock.backends._contract import Name, Tenure
from celery_dlock.backends._redis.base import Renewable
from celery_dlock.backends._redis.errors import FAILURES
from celery_dlock.backends._redis.keys import ClusterKeys
from celery_dlock.backends._redis.options import Options, bad_url, each_server
from celery_dlock.backends._redis.scripts import LEASES
from celery_dlock.backends._redis.single import RedisBackend
from celery_dlock.backends._redis.slots import SlotRoute


class ClusterBackend(RedisBackend):
    _layout = ClusterKeys
    _route: SlotRoute

    def prepare_renewal(self) -> None:
        # A primary that is down must not keep the keys of the others from being acquired.
        self._ask_each(self._servers(replicas=False), lambda server: server.command("TIME"), 1)

    def renew(self, leases: Sequence[Renewable], hurry: float) -> list[bool | None]:
        buckets: dict[bytes, list[Renewable]] = {}
        for lease in leases:
            buckets.setdefault(self._keys.root(lease[0]), []).append(lease)
        try:
            primaries = {root: self._route.primary(root) for root in buckets}
        except FAILURES as error:
            raise self._failure(error) from None
        # A primary that fails is asked only once, so the leases on the others are still renewed.
        renewed: dict[Renewable, bool | None] = {}
        failures = {}
        for root, bucket in buckets.items():
            if primaries[root] not in failures:
                try:
                    renewed |= self._renew_bucket(bucket, min(hurry, self.timeout))
                except FAILURES as error:
                    failures[primaries[root]] = self._failure(error)
        if failures and not renewed:
            raise failures.popitem()[1]
        return [renewed.get(lease) for lease in leases]

    def _renew_bucket(self, leases: list[Renewable], hurry: float) -> dict[Renewable, bool | None]:
        try:
            replies = self._route.run(self._renewal(LEASES, leases), hurry)
        except redis.exceptions.TryAgainError:  # While a slot moves, only single keys can be used.
            replies = [self._route.run(self._renewal(LEASES, [one]), hurry)[0] for one in leases]
        return dict(zip(leases, self._renewed(leases, replies), strict=True))

    def _open(self, url: str, given: Options) -> SlotRoute:
        seeds = each_server(url, self.timeout, given, port=6379)
        if any(seed.get("db") for seed in seeds):
            raise bad_url(url, "a cluster has only database 0")
        return SlotRoute(seeds, self._keys.roots, self.timeout)

    def _inspect(self, names: Sequence[Name]) -> list[list[Tenure]]:
        inspect = super()._inspect
        return [inspect([name])[0] for name in names]
