"""The servers, each started when it is first needed, and the places where a store can be."""

import socket
import sys
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

from tests.support.databases import PostgreSQL
from tests.support.servers import ROOT, Redis, Server

#: What the proxy adds to a round trip, in seconds. Passing data on adds a little more.
NEARBY, DISTANT = (0.001, 0.002), (0.012, 0.028)

servers = ExitStack()


class Site(NamedTuple):
    name: str
    #: Always Redis. It has the results too.
    broker: str
    store: str


class _Proxy(Server):
    def __init__(self, target: Server, delay: tuple[float, float]) -> None:
        super().__init__()
        self._arguments = self.port, target.port, *delay
        self.url = target.url.replace(f":{target.port}/", f":{self.port}/")

    def command(self) -> list[object]:
        return [sys.executable, ROOT / "benchmarks/proxy.py", *self._arguments]

    def answers(self) -> bool:
        with socket.create_connection(("127.0.0.1", self.port)):
            return True


@cache
def redis() -> Redis:
    return servers.enter_context(Redis())


@cache
def postgresql() -> PostgreSQL:
    return servers.enter_context(PostgreSQL())


@cache
def away(server: Server, delay: tuple[float, float]) -> str:
    return servers.enter_context(_Proxy(server, delay)).url


def on_redis(*, far: bool = False) -> Site:
    url = away(redis(), NEARBY) if far else redis().url
    return Site("Redis" + ", 2 ms away" * far, url, url)


def on_postgresql(*, far: bool = False) -> Site:
    url = away(postgresql(), NEARBY) if far else postgresql().url
    return Site("PostgreSQL" + ", 2 ms away" * far, on_redis(far=far).broker, url)


def everywhere() -> list[Site]:
    return [on(far=far) for on in (on_redis, on_postgresql) for far in (False, True)]
