"""Redis Cluster. All keys of a prefix are in one slot, and `SlotRoute` finds its primary."""

from celery_dlock.backends._redis.keys import ClusterKeys
from celery_dlock.backends._redis.options import Options, bad_url, each_server
from celery_dlock.backends._redis.single import RedisBackend
from celery_dlock.backends._redis.slots import SlotRoute


class ClusterBackend(RedisBackend):
    _layout = ClusterKeys

    def _open(self, url: str, given: Options) -> SlotRoute:
        seeds = each_server(url, self.timeout, given, port=6379)
        if any(seed.get("db") for seed in seeds):
            raise bad_url(url, "a cluster has only database 0")
        return SlotRoute(seeds, [self._keys.root, *self._keys.json_roots], self.timeout)
