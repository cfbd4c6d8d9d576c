"""Turns a URL, as Celery or redis-py writes it, into the arguments of redis-py connections."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import redis

from celery_dlock._values import count, seconds, switch
from celery_dlock.backends._urls import malformed, scheme_of

Options = dict[str, Any]

_EXAMPLES = {
    "redis+socket": "redis+socket:///run/redis.sock",
    "sentinel": "sentinel://:password@a:26379/0;sentinel://:password@b:26379/0",
    "redis+cluster": "redis+cluster://:password@a:6379,b:6379",
    "redlock": "redlock://:password@a:6379,b:6379,c:6379/0",
}
_NEXT_URL = re.compile(r";\s*(?=[\w+]+://)")
_HOSTS = re.compile(r"([^/]+//(?:[^/?#]*@)?)([^/?#]*)(.*)", re.DOTALL)


def refusal(url: str, fault: str) -> Exception:
    return malformed(url, fault, _EXAMPLES.get(scheme_of(url), "redis://:password@host:6379/0"))


def one_server(url: str, timeout: float, given: Mapping[str, Any]) -> Options:
    if len(_split(url)) > 1:
        raise refusal(url, "it lists several servers, which would not share their locks")
    return completed({**_parse(url), **given}, timeout)


def each_server(url: str, timeout: float, given: Mapping[str, Any], port: int) -> list[Options]:
    """Reads both ``scheme://a;scheme://b`` and ``scheme://a,b``."""
    servers = [_parse(single) for single in _split(url)]
    if not all("host" in server for server in servers):
        raise refusal(url, "a server has no host")
    return [completed({"port": port, **server, **given}, timeout) for server in servers]


def completed(given: Mapping[str, Any], timeout: float) -> Options:
    options = dict(given)
    for bound in ("socket_timeout", "socket_connect_timeout"):
        options[bound] = seconds(bound, options.get(bound) or timeout)
    if switch("ssl", options.pop("ssl", False)) or any(o.startswith("ssl_") for o in options):
        options.setdefault("connection_class", redis.SSLConnection)
    if isinstance(required := options.get("ssl_cert_reqs"), str):
        options["ssl_cert_reqs"] = required.lower().removeprefix("cert_")
    # The pool is ours, and replies are read as bytes.
    for option in ("max_connections", "decode_responses"):
        options.pop(option, None)
    return options


def pop_replicas(options: Options) -> int:
    return count("replicas", options.pop("replicas", 0), least=0, most=100)


def address_of(options: Options) -> str:
    return options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"


def connector(options: Options) -> Callable[[], Any]:
    arguments = dict(options)
    connection_class = arguments.pop("connection_class", redis.Connection)
    try:
        connection_class(**arguments)  # Opens nothing, but refuses a wrong option now.
    except (redis.RedisError, ValueError) as error:
        raise TypeError(error) from None
    return lambda: connection_class(**arguments)


def _split(url: str) -> list[str]:
    singles = []
    for listed in _NEXT_URL.split(url.rstrip(";")):
        _, start, hosts, end, _ = _HOSTS.split(listed)
        singles += [start + host.strip() + end for host in hosts.split(",")]
    return singles


def _parse(url: str) -> Options:
    scheme = {"rediss": "rediss", "redis+socket": "unix"}.get(scheme_of(url), "redis")
    try:
        parts = urlsplit(url)
        options: Options = redis.connection.parse_url(  # type: ignore[no-untyped-call]
            f"{scheme}://{url.partition('://')[2]}"
        )
        if "virtual_host" in options:
            options["db"] = int(options.pop("virtual_host").strip("/") or 0)
    except ValueError:
        raise refusal(url, "its host, its port or one of its options can't be read") from None
    if scheme == "unix":
        if "path" not in options:
            raise refusal(url, "it names no socket")
    elif "@" in parts.path + parts.query + parts.fragment:
        raise refusal(url, "it has an @ after its host")
    elif parts.path.strip("/") and "db" not in options:
        raise refusal(url, "its database is no number")
    return options
