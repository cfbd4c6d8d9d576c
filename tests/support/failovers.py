"""PostgreSQL, ZooKeeper and Consul as several servers, whose leader can be killed."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from tests.support.coordinators import Consul, ZooKeeper
from tests.support.databases import _UNPRIVILEGED, PostgreSQL
from tests.support.servers import free_port, program
from tests.support.waiting import until


class _Group:
    nodes: list

    def __enter__(self):
        with ExitStack() as stack:
            for node in self.nodes:
                stack.push(node)
            self._start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        with ThreadPoolExecutor() as pool:  # None answers before a majority is up.
            list(pool.map(lambda node: node.start(), self.nodes))

    def leader(self):
        def find():
            for node in self.nodes:
                with suppress(OSError):
                    if node.process.poll() is None and node.leads():
                        return node
            return None

        return until(find)

    def fail_over(self):
        """Kill the leader, and return it once another server leads."""
        (old := self.leader()).stop()
        self._elect()
        assert self.leader() is not old
        return old

    def _elect(self):
        """Most stores do that by themselves."""

    def rejoin(self, node):
        node.start()


class _PostgreSQLNode(PostgreSQL):
    def leads(self):
        return self.run("SELECT NOT pg_is_in_recovery()")[0][0]

    def follow(self, primary):
        shutil.rmtree(self.folder / "data")
        self._prepare(
            *(*_UNPRIVILEGED, program("pg_basebackup", *self._folders), "--pgdata=data"),
            *(f"--dbname={primary.url}", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"),
        )
        self.start()

    def answers(self):
        is_standby = (self.folder / "data/standby.signal").exists()
        return self.run("SELECT 1") if is_standby else super().answers()


class PostgreSQLPair(_Group):
    """A primary and a synchronous standby. Clients know both, and use the one that can write."""

    def __init__(self):
        self.nodes = [_PostgreSQLNode(), _PostgreSQLNode()]
        self.url = self.nodes[0].url
        self.options = {
            "host": "127.0.0.1,127.0.0.1",
            "port": ",".join(str(node.port) for node in self.nodes),
            "target_session_attrs": "read-write",
        }

    def _start(self):
        primary, standby = self.nodes
        primary.start().run(
            "ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()"
        )
        self.rejoin(standby)

    def _elect(self):
        (standby,) = (node for node in self.nodes if node.process.poll() is None)
        standby.run("SELECT pg_promote()")

    def rejoin(self, node):
        """Until then the primary confirms no commit."""
        node.follow(primary := self.leader())
        until(lambda: primary.run("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))

    def run(self, *statements):
        return self.leader().run(*statements)


class _ZooKeeperNode(ZooKeeper):
    def __init__(self, number, peers):
        super().__init__()
        (self.folder / "data").mkdir()
        (self.folder / "data/myid").write_text(str(number))
        with (self.folder / "zoo.cfg").open("a") as settings:
            settings.write(f"initLimit=100\nsyncLimit=25\n{peers}")

    def command(self):
        *java, _, settings = super().command()
        return [*java, "org.apache.zookeeper.server.quorum.QuorumPeerMain", settings]

    def leads(self):
        with suppress(ValueError):  # During an election it answers with a sentence.
            return self.statistics()["zk_server_state"] == "leader"


class ZooKeeperEnsemble(_Group):
    secret = ZooKeeper.secret

    def __init__(self):
        numbers = 1, 2, 3
        peers = "".join(f"server.{n}=127.0.0.1:{free_port()}:{free_port()}\n" for n in numbers)
        self.nodes = [_ZooKeeperNode(number, peers) for number in numbers]
        self.hosts = ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)
        self.url = self.nodes[0].url.replace(f"127.0.0.1:{self.nodes[0].port}", self.hosts)


class _ConsulNode(Consul):
    def join(self, nodes):
        path = self.folder / "consul.json"
        peers = [f"127.0.0.1:{node.ports['serf_lan']}" for node in nodes if node is not self]
        role = {"bootstrap": False, "bootstrap_expect": len(nodes)}
        role |= {"retry_join": peers, "retry_interval": "500ms"}
        path.write_text(json.dumps(json.loads(path.read_text()) | role))

    def leads(self):
        return self.call("GET", "status/leader") == f"127.0.0.1:{self.ports['server']}"


class ConsulCluster(_Group):
    """A URL names one server, which passes requests on to the leader."""

    def __init__(self):
        self.nodes = [_ConsulNode() for _ in range(3)]
        for node in self.nodes:
            node.join(self.nodes)
        self.url = self.nodes[0].url
