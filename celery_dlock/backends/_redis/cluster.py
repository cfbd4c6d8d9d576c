"""Redis Cluster.

A script may touch only one slot, and parking also updates the set of lists that are not empty.
So keys are dealt into buckets, each with its own hash tag and its own such set.
"""

import zlib
from collections.abc import Sequence
from urllib.parse import quote

import redis

from celery_dlock.backends._contract import Name, Tenure
from celery_dlock.backends._redis.base import encode
from celery_dlock.backends._redis.options import Options, each_server, refusal
from celery_dlock.backends._redis.server import FAILURES
from celery_dlock.backends._redis.single import RedisBackend
from celery_dlock.backends._redis.slots import SlotRoute

#: Part of the stored format: with another number, a key would be looked for elsewhere.
_BUCKETS = 16
_Lease = tuple[Name, str, float]


class ClusterBackend(RedisBackend):
    _route: SlotRoute

    def renew(self, leases: Sequence[_Lease], hurry: float) -> list[bool | None]:
        buckets: dict[bytes, list[_Lease]] = {}
        for lease in leases:
            buckets.setdefault(self._root(lease[0]), []).append(lease)
        try:
            primaries = {root: self._route.primary(root) for root in buckets}
        except FAILURES as error:
            raise self.unavailable(error) from None
        # A primary that fails is asked only once, and the leases on the others still live on.
        renewed: dict[_Lease, bool] = {}
        failures = {}
        for root, bucket in buckets.items():
            if primaries[root] not in failures:
                try:
                    renewed |= self._renew_bucket(bucket, min(hurry, self.timeout))
                except FAILURES as error:
                    failures[primaries[root]] = self.unavailable(error)
        if failures and not renewed:
            raise failures.popitem()[1]
        return [renewed.get(lease) for lease in leases]

    def _renew_bucket(self, leases: list[_Lease], hurry: float) -> dict[_Lease, bool]:
        try:
            fences = self._route.script(*self._renewal(leases), hurry)
        except redis.exceptions.TryAgainError:  # The slot is moving, but one key is in one place.
            fences = [self._route.script(*self._renewal([one]), hurry)[0] for one in leases]
        return dict(zip(leases, map(bool, fences), strict=True))

    def _open(self, url: str, given: Options) -> SlotRoute:
        seeds = each_server(url, self.timeout, given, port=6379)
        if any(seed.get("db") for seed in seeds):
            raise refusal(url, "a cluster has only database 0")
        return SlotRoute(seeds, self._roots, self.timeout)

    def _roots_for(self, prefix: bytes) -> list[bytes]:
        # Redis hashes the first braces in a key, so the prefix must have none.
        return [encode(f"{quote(prefix, safe=':/')}:{{{tag:x}}}:") for tag in range(_BUCKETS)]

    def _root(self, name: Name) -> bytes:
        return self._roots[zlib.crc32(encode(name.key)) % _BUCKETS]

    def _inspect(self, keys: Sequence[bytes]) -> list[list[Tenure]]:
        inspect = super()._inspect
        return [inspect([key])[0] for key in keys]
