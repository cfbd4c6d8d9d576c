"""ZooKeeper through kazoo."""

from urllib.parse import quote

from celery_dlock.backends._nodes.backend import NodeBackend
from celery_dlock.backends._zookeeper.client import Client, parse
from celery_dlock.backends._zookeeper.nodes import ZooKeeperNodes
from celery_dlock.backends._zookeeper.old import ZooKeeperOld


class ZooKeeperBackend(NodeBackend):
    #: A transaction may have a megabyte.
    largest_message = 800 * 1024

    def __init__(self, url: str, prefix: str, *, timeout: object = 2.0, **options: object) -> None:
        super().__init__(url, prefix, timeout=timeout)
        arguments, chroot = parse(url)
        stem = f"{chroot}/{quote(prefix, safe='')}"
        client = Client(self, {**arguments, **options}, chroot)
        leases, waiters = (
            ZooKeeperNodes(self, client, self._damage, f"{stem}.{root}")
            for root in ("leases", "waiters")
        )
        self._open(leases)
        self.old = ZooKeeperOld(self, leases, waiters, self._damage, self._convert)
