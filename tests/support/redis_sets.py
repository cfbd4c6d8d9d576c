"""Sentinel, Cluster and Redlock, each as a set of throwaway servers.

A set is a context manager with the `url` and the `options` of its backend, and its `nodes`.
In a ``proxied`` set clients reach each node through its `proxy`.
"""

import re
import secrets
from contextlib import ExitStack, suppress
from itertools import permutations
from urllib.parse import quote

import redis

from tests.support.certificates import certify
from tests.support.proxy import Proxy
from tests.support.servers import ROOT, Redis, free_port
from tests.support.waiting import until

HOST = "127.0.0.1"
# CLUSTER SLOTS lists a replica only once something has been replicated to it.
_CLUSTERED = ("--cluster-enabled", "yes", "--repl-ping-replica-period", 1)
_RESP2 = {"protocol": 2} if redis.VERSION >= (5,) else {}


def documented_acl():
    """The rules that the manual gives for a Redis user."""
    page = (ROOT / "docs/stores/redis.md").read_text()
    return re.search(r"ACL SETUSER dlock on >password (.*?)```", page, re.DOTALL)[1].split()


def limit_user(servers, url, *rules):
    """Add a user with only these rules to each server. Returns the URL with that user in it."""
    user = secrets.token_hex(4)
    for server in servers:
        server.client.execute_command("ACL", "SETUSER", user, "on", ">secret", *rules)
    return url.replace("://", f"://{user}:secret@")


class Security:
    """A password, and a self-signed certificate that both servers and clients show."""

    password = "s3cr3t/@;,#word"

    def __init__(self, folder):
        self.certificate, self.key = certify(folder), str(folder / "key.pem")
        self.options = {
            "ssl_ca_certs": self.certificate,
            "ssl_certfile": self.certificate,
            "ssl_keyfile": self.key,
        }

    def arguments(self, port):
        return (
            *("--port", 0, "--tls-port", port, "--tls-replication", "yes", "--tls-cluster", "yes"),
            *("--tls-cert-file", self.certificate, "--tls-key-file", self.key),
            *("--tls-ca-cert-file", self.certificate),
            *("--requirepass", self.password, "--masterauth", self.password),
        )


class Node(Redis):
    def __init__(self, *arguments, security=None):
        super().__init__("--repl-diskless-sync-delay", 0, *arguments)
        self.public_port = self.port
        self._secured = security.arguments(self.port) if security else ()
        access = {"password": security.password, **security.options} if security else {}
        url = f"{'rediss' if security else 'redis'}://{HOST}:{self.port}"
        self.client = redis.Redis.from_url(url, socket_timeout=10, **_RESP2, **access)

    @property
    def address(self):
        return f"{HOST}:{self.public_port}"

    def command(self):
        port = self.public_port
        announced = ("--replica-announce-port", port, "--cluster-announce-port", port)
        return [*super().command(), *self._secured, *(announced if port != self.port else ())]

    def call(self, *words):
        return self.client.execute_command(*words)

    def follow(self, primary):
        self.call("REPLICAOF", HOST, primary.port)
        self.await_sync(primary)

    def await_sync(self, primary):
        def acknowledges():
            # On one connection: a replica that has just synced gets no writes until it reports.
            batch = primary.client.pipeline(transaction=False)
            return batch.publish("sync", "").wait(1, 200).execute()[1]

        until(lambda: self.client.info("replication").get("master_link_status") == "up")
        until(acknowledges)


class _Set:
    def __init__(self, security=None, proxied=False):
        self.security = security
        self._proxied = proxied
        self.options = dict(security.options) if security else {}
        self.nodes = []
        self._credentials = f":{quote(security.password, safe='')}@" if security else ""
        self._servers = ExitStack()

    def _add(self, *arguments):
        node = Node(*arguments, security=self.security)
        if self._proxied:
            node.proxy = self._servers.enter_context(Proxy(node.port))
            node.public_port = node.proxy.port
        self.nodes.append(self._servers.enter_context(node))
        return node

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self._servers)
            self._start()
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self._servers.close()


class Single(_Set):
    def _start(self):
        self.url = f"redis://{self._credentials}{self._add().address}/1"


class _Watcher(Node):
    def __init__(self, security):
        super().__init__(security=security)
        self.id = secrets.token_hex(20)

    def command(self):
        server, *arguments = super().command()
        return [server, self.folder / "sentinel.conf", "--sentinel", *arguments]

    def ask(self, *words):
        return self.call("SENTINEL", words[0], Sentinel.NAME, *words[1:])


class Sentinel(_Set):
    """A primary, a replica and three Sentinels.

    Except in `fail_over` they are slow to call a server dead, since a busy machine may stall one.
    """

    NAME = "locks"

    def __init__(self, security=None, proxied=False, down_after=60):
        super().__init__(security, proxied)
        self._down_after = down_after
        self.options["master_name"] = self.NAME
        if security:
            access = {"password": security.password, "ssl": True, **security.options}
            self.options["sentinel_kwargs"] = access

    def _start(self):
        primary, replica = self._add(), self._add()
        replica.follow(primary)
        self.sentinels = [_Watcher(self.security) for _ in range(3)]
        for sentinel in self.sentinels:
            # Told of each other, they need not wait to meet.
            peers = [peer for peer in self.sentinels if peer is not sentinel]
            lines = [
                f"myid {sentinel.id}",
                f"monitor {self.NAME} {HOST} {primary.public_port} 2",
                f"down-after-milliseconds {self.NAME} {self._down_after * 1000:.0f}",
                f"failover-timeout {self.NAME} 2000",
                f"known-replica {self.NAME} {HOST} {replica.public_port}",
                *(f"known-sentinel {self.NAME} {HOST} {peer.port} {peer.id}" for peer in peers),
                *([f'auth-pass {self.NAME} "{self.security.password}"'] if self.security else []),
            ]
            text = "".join(f"sentinel {line}\n" for line in lines)
            (sentinel.folder / "sentinel.conf").write_text(text)
            self._servers.enter_context(sentinel)
        self.url = ";".join(f"sentinel://{self._credentials}{x.address}/1" for x in self.sentinels)

    @property
    def primary(self):
        return self._named_by(self.sentinels[0])

    @property
    def replica(self):
        return next(node for node in self.nodes if node is not self.primary)

    def call_dead_after(self, seconds, *sentinels):
        for sentinel in sentinels or self.sentinels:
            sentinel.ask("SET", "down-after-milliseconds", round(seconds * 1000))

    def fail_over(self):
        """Kill the primary, and wait for the Sentinels to elect the replica. See `rejoin`."""
        old, new = self.primary, self.replica
        old.stop()
        self.call_dead_after(0.5)
        self._await_naming(new)
        self.call_dead_after(self._down_after)
        return old

    def depose(self):
        """Promote the replica. The old primary goes on taking writes for some seconds."""
        old, new = self.primary, self.replica

        def begun():
            with suppress(redis.ResponseError):  # Until this Sentinel has heard from the replica.
                return self.sentinels[0].ask("FAILOVER")

        until(begun)
        self._await_naming(new)
        return old

    def rejoin(self, node):
        """Start a stopped node again, as the replica."""
        node.start()
        node.follow(self.primary)

    def _named_by(self, sentinel):
        _, port = sentinel.ask("GET-MASTER-ADDR-BY-NAME")
        return next(node for node in self.nodes if node.public_port == int(port))

    def _await_naming(self, node):
        until(lambda: all(self._named_by(sentinel) is node for sentinel in self.sentinels))


class Cluster(_Set):
    """Three primaries, and if asked a replica for each."""

    def __init__(self, security=None, proxied=False, replicas=False):
        super().__init__(security, proxied)
        self._size = 6 if replicas else 3

    def _start(self):
        for epoch in range(1, self._size + 1):
            bus = free_port()
            node = self._add(*_CLUSTERED, "--cluster-port", bus)
            node.id, node.bus = node.call("CLUSTER", "MYID"), bus
            node.call("CLUSTER", "SET-CONFIG-EPOCH", epoch)
            if epoch <= 3:
                first, end = (epoch - 1) * 16384 // 3, epoch * 16384 // 3
                node.call("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        until(lambda: self._gossip() and all(map(self._is_ready, self.nodes)))
        for primary, replica in zip(self.nodes, self.nodes[3:], strict=False):
            replica.call("CLUSTER", "REPLICATE", primary.id)
            replica.await_sync(primary)
        until(lambda: self._gossip() and all(map(self._sees_all_serving, self.nodes)))
        until(lambda: all(map(self._is_linked, self.nodes)))
        seeds = ",".join(node.address for node in self.nodes[:3])
        self.url = f"redis+cluster://{self._credentials}{seeds}"

    def running(self):
        return [node for node in self.nodes if node.process.poll() is None]

    def servers_of(self, slot, asking=None):
        """The slot's primary, and then its replicas."""
        shards = (asking or self.running()[0]).call("CLUSTER", "SLOTS")
        (servers,) = (servers for first, last, *servers in shards if first <= slot <= last)
        by_port = {node.public_port: node for node in self.nodes}
        return [by_port[port] for _, port, *_ in servers]

    def begin_move(self, slot):
        """Start to move the slot to another primary. Returns both."""
        source = self.servers_of(slot)[0]
        others = (self.servers_of(other)[0] for other in (0, 8000, 16000))
        target = next(node for node in others if node is not source)
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        return source, target

    def move_keys(self, slot, source, target, most=10_000):
        for key in source.call("CLUSTER", "GETKEYSINSLOT", slot, most):
            source.call("MIGRATE", HOST, target.port, key, 0, 10_000)

    def end_move(self, slot, source, target):
        self.move_keys(slot, source, target)
        for node in target, source:
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        self._await_owner(slot, target)

    def fail_over(self, slot=0):
        """Kill the slot's primary, and have its replica elected. See `rejoin`."""
        old, new = self.servers_of(slot)
        old.stop()
        new.call("CLUSTER", "FAILOVER", "FORCE")
        self._await_owner(slot, new)
        return old

    def rejoin(self, node):
        """Start a stopped node again, as a replica."""
        node.start()
        until(lambda: node.client.info("replication").get("master_link_status") == "up")
        until(lambda: all(map(self._sees_all_serving, self.nodes)))
        until(lambda: all(map(self._is_linked, self.nodes)))

    def _await_owner(self, slot, owner):
        until(lambda: all(self.servers_of(slot, node)[0] is owner for node in self.running()))

    def _gossip(self):
        """Make each node tell the others of itself now. Left alone, that can take seconds."""
        pairs = permutations(self.nodes, 2)
        return all(one.call("CLUSTER", "MEET", HOST, to.port, to.bus) for one, to in pairs)

    def _is_ready(self, node):
        members = node.call("CLUSTER", "NODES")
        known = all(other.id in members for other in self.nodes)
        return known and b"cluster_state:ok" in node.call("CLUSTER", "INFO")

    def _is_linked(self, node):
        """A meeting breaks the links for a moment, and a vote sent then is lost."""
        members = node.call("CLUSTER", "NODES")
        return b"handshake" not in members and b"disconnected" not in members

    def _sees_all_serving(self, asking):
        shards = asking.call("CLUSTER", "SLOTS")
        return sum(len(servers) for _, _, *servers in shards) == self._size


class Redlock(_Set):
    """Five independent nodes. Each stays out of the vote for a claim's TTL after it starts."""

    def _start(self):
        addresses = ",".join(self._add().address for _ in range(5))
        self.url = f"redlock://{self._credentials}{addresses}/1"

    def await_voting(self, ttl):
        def youngest():
            return min(node.client.info("server")["uptime_in_seconds"] for node in self.nodes)

        until(lambda: youngest() >= ttl + 1)
