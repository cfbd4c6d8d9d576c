"""The stores that a run can use: how each is started, upset, and looked into."""

import re
import time
from contextlib import suppress

from kazoo.client import KazooClient
from kazoo.exceptions import NoNodeError

from tests.faults.terms import PURGE_INTERVAL, TTL
from tests.support import databases, failovers, redis_sets, servers, valkey

#: A record that was made for a lease and never used lives for a minute.
_PURGE = 60 + PURGE_INTERVAL
#: Kept by design.
_HIGHEST_FENCES = {"dlock:fence", "dlock:stamp"}


class _Store:
    parking = True
    #: The kind of fault that `upset` is.
    fault = "restart_backend"
    #: Seconds for which what has expired may stay.
    purge = PURGE_INTERVAL

    def __enter__(self):
        self._servers.__enter__()
        self.url, self.options = self._servers.url, getattr(self._servers, "options", {})
        self.nodes = getattr(self._servers, "nodes", [self._servers])
        return self

    def __exit__(self, *_):
        self._servers.__exit__()

    @property
    def ports(self):
        return [node.port for node in self.nodes]

    @property
    def urls(self):
        """The workers use these in turn."""
        return [self.url]

    def await_ready(self):
        pass

    def upset(self, dice):
        self._servers.stop()
        time.sleep(dice.choice([0, 0, TTL]))
        self._servers.start()

    def contents(self):
        """Everything in it, read without the library."""
        database = int(self.url.rpartition("/")[2])
        found = set()
        for node in self.nodes:
            batch = node.client.pipeline(transaction=False)
            found.update(batch.select(database).keys().select(0).execute()[1])
        return sorted({key.decode() for key in found} - _HIGHEST_FENCES)


class Redis(_Store):
    def __init__(self):
        self._servers = servers.Redis(durable=True)


class _FailsOver(_Store):
    fault = "fail_over"

    def upset(self, dice):
        self._servers.rejoin(self._servers.fail_over())


class Sentinel(_FailsOver):
    def __init__(self):
        self._servers = redis_sets.Sentinel()
        # The promise holds for a backend that keeps the writes that it acknowledged.
        self._servers.options["replicas"] = 1

    @property
    def ports(self):
        return [node.port for node in (*self.nodes, *self._servers.sentinels)]


class Redlock(_Store):
    parking = False
    fault = "lose_minority"

    def __init__(self):
        self._servers = redis_sets.Redlock()

    def await_ready(self):
        self._servers.await_voting(TTL)

    def upset(self, dice):
        lost = dice.sample(self.nodes, 2)
        for node in lost:
            node.stop()
        time.sleep(dice.uniform(0, TTL))
        for node in lost:
            node.start()
        self.await_ready()


class Valkey(Redis):
    def __init__(self):
        self._servers = valkey.Valkey(durable=True)


class PostgreSQL(_Store):
    purge = _PURGE

    def __init__(self):
        self._servers = databases.PostgreSQL()

    def contents(self):
        rows = self._servers.run(
            "SELECT 'name ' || name FROM dlock_leases UNION SELECT 'row ' || id FROM dlock_rows"
        )
        return sorted(name for (name,) in rows)


class PostgreSQLStandby(_FailsOver, PostgreSQL):
    def __init__(self):
        self._servers = failovers.PostgreSQLPair()


class ZooKeeper(_FailsOver):
    purge = _PURGE

    def __init__(self):
        self._servers = failovers.ZooKeeperEnsemble()

    def contents(self):
        """The nodes that have data. Empty folders and each bucket's fence are kept by design."""

        def walk(path):
            with suppress(NoNodeError):
                if (data := client.get(path)[0]) and not re.search("/v2/keys/..$", path):
                    yield f"{path} {data[:80]}"
                for child in client.get_children(path):
                    yield from walk(f"{path}/{child}")

        login = [("digest", f"dlock:{self._servers.secret}")]
        client = KazooClient(self._servers.hosts, auth_data=login)
        client.start()
        try:
            yield from walk("/apps")
        finally:
            client.stop()
            client.close()


class Consul(_FailsOver):
    purge = _PURGE

    def __init__(self):
        self._servers = failovers.ConsulCluster()

    @property
    def urls(self):
        return [node.url for node in self.nodes]

    def contents(self):
        keys = self.nodes[0].call("GET", "kv/dlock.leases/?keys") or []
        kept_by_design = "dlock.leases/v2/keys:", "dlock.leases/v2/topics/"  # Fences and wake-ups.
        return [key for key in keys if not key.startswith(kept_by_design)]


STORES = {
    "redis": Redis,
    "valkey": Valkey,
    "sentinel": Sentinel,
    "redlock": Redlock,
    "postgresql": PostgreSQL,
    "postgresql-standby": PostgreSQLStandby,
    "zookeeper": ZooKeeper,
    "consul": Consul,
}
