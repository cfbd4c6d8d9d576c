"""Turns a URL, as Celery or redis-py writes it, into the arguments of redis-py connections."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit

import redis

from celery_dlock._base.values import count, seconds, switch, wrong
from celery_dlock.backends._redis.scripts import Part, Reply
from celery_dlock.backends._urls import malformed, scheme_of
from celery_dlock.errors import ConfigurationError

#: Keyword arguments for redis-py.
Options = dict[str, Any]

TIMEOUTS = ("socket_timeout", "socket_connect_timeout")
#: Options that a URL may have for Celery's own client, and that don't apply here. The pool and the
#: retries are ours, and replies are read as bytes.
_IGNORED = (
    *("max_connections", "health_check_interval", "retry", "retry_on_timeout", "retry_on_error"),
    *("decode_responses", "encoding"),
)
#: redis-py takes any text for true, and in a URL it does so for "off" too.
_SWITCHES = (
    *("ssl_check_hostname", "ssl_validate_ocsp", "ssl_validate_ocsp_stapled"),
    "socket_keepalive",
)
_EXAMPLES = {
    "redis+socket": "redis+socket:///run/redis.sock",
    "sentinel": "sentinel://:password@a:26379/0;sentinel://:password@b:26379/0",
    "redis+cluster": "redis+cluster://:password@a:6379,b:6379",
    "redlock": "redlock://:password@a:6379,b:6379,c:6379/0",
}
_NEXT_URL = re.compile(r";\s*(?=[\w+]+://)")
_HOSTS = re.compile(r"([^/]+//(?:[^/?#]*@)?)([^/?#]*)(.*)", re.DOTALL)


class Connection(Protocol):
    """The methods that are used of redis-py's connections, which have no types."""

    def connect(self) -> None: ...
    def send_command(self, *parts: Part) -> None: ...
    def pack_commands(self, commands: Iterable[Sequence[Part]]) -> list[bytes]: ...
    def send_packed_command(self, command: list[bytes]) -> None: ...
    def can_read(self, timeout: float = 0) -> bool: ...
    def read_response(self) -> Reply: ...
    def disconnect(self) -> None: ...


def bad_url(url: str, fault: str) -> ConfigurationError:
    return malformed(url, fault, _EXAMPLES.get(scheme_of(url), "redis://:password@host:6379/0"))


def one_server(url: str, timeout: float, given: Mapping[str, object]) -> Options:
    if len(_split(url)) > 1:
        raise bad_url(url, "it lists several servers, which would not share their locks")
    return completed({**_parse(url), **given}, timeout)


def each_server(url: str, timeout: float, given: Mapping[str, object], port: int) -> list[Options]:
    """Reads both ``scheme://a;scheme://b`` and ``scheme://a,b``."""
    servers = [_parse(single) for single in _split(url)]
    if not all("host" in server for server in servers):
        raise bad_url(url, "a server has no host")
    return [completed({"port": port, **server, **given}, timeout) for server in servers]


def completed(given: Mapping[str, object], timeout: float) -> Options:
    """The options, with timeouts added, and with texts turned into what redis-py expects."""
    options: Options = {name: value for name, value in given.items() if name not in _IGNORED}
    for name in TIMEOUTS:
        options[name] = seconds(name, options.get(name) or timeout)
    for name in _SWITCHES:
        if options.get(name) is not None:
            options[name] = switch(name, options[name])
    if switch("ssl", options.pop("ssl", False)) or any(o.startswith("ssl_") for o in options):
        options.setdefault("connection_class", redis.SSLConnection)
    if isinstance(required := options.get("ssl_cert_reqs"), str):
        options["ssl_cert_reqs"] = required.lower().removeprefix("cert_")
    if provider := options.get("credential_provider"):
        # As in Celery, the provider replaces the user name and the password.
        options |= {"credential_provider": _provider(provider), "username": None, "password": None}
    return options


def _provider(given: object) -> redis.CredentialProvider:
    remedy = "give a redis.CredentialProvider, or the dotted path of such a class"
    try:
        provider = resolve_name(given)() if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise wrong("credential_provider", given, f"{remedy} ({error})") from None
    if not isinstance(provider, redis.CredentialProvider):
        raise wrong("credential_provider", type(provider), remedy)
    return provider


def pop_replicas(options: Options) -> int:
    return count("replicas", options.pop("replicas", 0), least=0, most=100)


def address_of(options: Options) -> str:
    return options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"


def connector(options: Options) -> Callable[[], Connection]:
    """A function that makes connections. Raises `TypeError` for a wrong option."""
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
        options |= {name: text for name, text in parse_qsl(parts.query) if name in _SWITCHES}
        if "virtual_host" in options:
            options["db"] = int(options.pop("virtual_host").strip("/") or 0)
    except ValueError:
        raise bad_url(url, "its host, its port or one of its options can't be read") from None
    if scheme == "unix":
        if "path" not in options:
            raise bad_url(url, "it names no socket")
    elif "@" in parts.path + parts.query + parts.fragment:
        raise bad_url(url, "it has an @ after its host")
    elif parts.path.strip("/") and "db" not in options:
        raise bad_url(url, "its database is no number")
    return options
