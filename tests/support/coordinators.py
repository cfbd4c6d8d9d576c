"""Throwaway ZooKeeper and Consul servers. Each has a password, offers TLS, and keeps its data."""

import json
import socket
from pathlib import Path

import requests

from tests.support.certificates import certify
from tests.support.servers import Server, free_port, program

_JARS = ("zookeeper", "slf4j-simple", "netty-codec", "netty-resolver")


class ZooKeeper(Server):
    secret = "open/sesame@42"

    def __init__(self, session_timeout=10):
        super().__init__()
        self.url = f"zookeeper://dlock:open%2Fsesame%4042@127.0.0.1:{self.port}/apps/shop"
        self.options = {}
        self.certificate = certify(self.folder)
        self._tls_port = free_port()
        pair = (self.folder / "key.pem").read_text() + Path(self.certificate).read_text()
        (self.folder / "pair.pem").write_text(pair)
        (self.folder / "zoo.cfg").write_text(
            f"dataDir={self.folder}/data\npreAllocSize=1024\nadmin.enableServer=false\n"
            f"tickTime=200\nmaxSessionTimeout={session_timeout * 1000}\nmaxClientCnxns=0\n"
            f"clientPortAddress=127.0.0.1\nclientPort={self.port}\n4lw.commands.whitelist=mntr\n"
            f"secureClientPortAddress=127.0.0.1\nsecureClientPort={self._tls_port}\n"
            "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory\n"
            f"ssl.keyStore.location={self.folder}/pair.pem\nssl.clientAuth=none\n"
        )

    def command(self):
        jars = [Path(f"/usr/share/java/{name}.jar") for name in _JARS]
        assert jars[0].exists(), "ZooKeeper is not installed. Run tests/get-servers."
        return [
            *(program("java"), "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"),
            *("-Dzookeeper.jmx.log4j.disable=true", "-cp", ":".join(map(str, jars))),
            *("org.apache.zookeeper.server.ZooKeeperServerMain", self.folder / "zoo.cfg"),
        ]

    def answers(self):
        with socket.create_connection(("127.0.0.1", self._tls_port)):
            return "zk_version" in self.statistics()

    def statistics(self):
        with socket.create_connection(("127.0.0.1", self.port), timeout=10) as connection:
            connection.sendall(b"mntr")
            with connection.makefile() as lines:
                return dict(line.rstrip("\n").split("\t", 1) for line in lines)

    def tls(self, authority):
        """The URL and the options of a client that insists on TLS, and trusts that authority."""
        url = self.url.replace(f":{self.port}", f":{self._tls_port}")
        return url, {"use_ssl": True, "ca": authority}


class Consul(Server):
    """A server that denies all without a token, or a client agent that joins one."""

    secret = "5e5a3e00-0be4-4242-8242-c0ffee424242"

    def __init__(self, joining=None):
        super().__init__()
        self.url = f"consul://:{self.secret}@127.0.0.1:{self.port}"
        self.options = {}
        self.certificate = certify(self.folder)
        self.ports = {name: free_port() for name in ("https", "server", "serf_lan")}
        role = {"server": True, "bootstrap": True}
        if joining:
            role = {"retry_join": [f"127.0.0.1:{joining.ports['serf_lan']}"]}
        tokens = {"master": self.secret, "agent": self.secret}
        settings = {
            **role,
            "node_name": f"node-{self.port}",
            "data_dir": "data",
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "ports": {"http": self.port, **self.ports, "serf_wan": -1, "dns": -1, "grpc": -1},
            "cert_file": self.certificate,
            "key_file": "key.pem",
            # With ACLs, a client agent of Consul 1.7 may crash as it starts. Its server has them.
            "acl": {"enabled": not joining, "default_policy": "deny", "tokens": tokens},
            "performance": {"raft_multiplier": 1},
            "limits": {"http_max_conns_per_client": 1000},
            "disable_update_check": True,
        }
        (self.folder / "consul.json").write_text(json.dumps(settings))

    def command(self):
        return [program("consul"), "agent", "-config-file=consul.json"]

    def answers(self):
        return self.call("PUT", "kv/ready") and self.call("GET", "agent/self")

    def call(self, method, path, body=None):
        """The reply of the HTTP API to an administrator; ``None`` for what is not found."""
        url, headers = f"http://127.0.0.1:{self.port}/v1/{path}", {"X-Consul-Token": self.secret}
        reply = requests.request(method, url, json=body, headers=headers, timeout=10)
        if reply.status_code == 404:
            return None
        reply.raise_for_status()
        return reply.json()

    def tls(self, authority):
        """The URL and the options of a client that insists on TLS, and trusts that authority."""
        url = self.url.replace(f":{self.port}", f":{self.ports['https']}")
        return url, {"scheme": "https", "verify": authority}
