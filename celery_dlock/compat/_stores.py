"""Joins their backends and our store, in both directions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar, cast
from urllib.parse import quote

import redis
from kombu.utils.imports import symbol_by_name

from celery_dlock._base.values import LONGEST, wrong
from celery_dlock._celery.config.settings import Address
from celery_dlock._core.ids import token
from celery_dlock._process.runtime import runtime
from celery_dlock.backends import Backend, Claim
from celery_dlock.compat._once import AlreadyQueued
from celery_dlock.compat._send_lock import name_of

T = TypeVar("T")
#: The bound on each exchange, unless their settings give one.
TIMEOUTS = {"socket_timeout": 2.0, "socket_connect_timeout": 2.0}
_FACET = "compat.lock"
_CONNECTION_OPTIONS = ("username", "password", "credential_provider")


@dataclass(frozen=True)
class _Recipe:
    make: Callable[..., Any]
    #: Two classes may have one name.
    classes: tuple[type, ...]
    spelt: str
    arguments: tuple[Any, ...] = field(compare=False)


def shared(make: Callable[..., T], *arguments: Any) -> T:
    """The result of ``make``, once for equal arguments. Settings are dicts, which have no hash."""
    classes = tuple(argument for argument in arguments if isinstance(argument, type))
    return cast(T, _made(_Recipe(make, classes, repr(arguments), arguments)))


@lru_cache(maxsize=64)
def _made(recipe: _Recipe) -> Any:
    return recipe.make(*recipe.arguments)


def class_at(setting: str, path: Any) -> Any:
    """A class, or its dotted path. A path into one of the two libraries leads to ours."""
    theirs = isinstance(path, str) and path.startswith(("celery_once.", "celery_singleton."))
    try:
        return symbol_by_name(f"{__package__}.{path}" if theirs else path)
    except (ImportError, AttributeError, ValueError) as error:
        raise wrong(setting, path, f"it can't be imported ({error}). Correct the path") from None


def is_overruled(conf: Any, url: str | None) -> bool:
    """Whether locks belong elsewhere than at the URL in their settings."""
    return bool(runtime.overrides) or (conf.get("dlock_backend_url") or url) != url


def address_of_client(backend: object) -> Address | None:
    """Where a backend's Redis client connects. ``None`` if it has no such client."""
    client = getattr(backend, "redis", None)
    if isinstance(client, redis.RedisCluster):
        nodes = client.nodes_manager.startup_nodes.values()
        options = _connection_options(client.get_connection_kwargs())  # type: ignore[no-untyped-call]
        hosts = ",".join(sorted(_host(node.host, node.port) for node in nodes))
        return Address(f"redis+cluster://{hosts}", options, trusted=False)
    if not isinstance(client, redis.Redis):
        return None
    pool = client.connection_pool
    if not pool.connection_class.__module__.startswith("redis."):  # A fake, in a test.
        return None
    given = pool.connection_kwargs
    options, db = _connection_options(given), given.get("db") or 0
    if issubclass(pool.connection_class, redis.SSLConnection):
        options["ssl"] = True
    if isinstance(pool, redis.SentinelConnectionPool):
        manager = pool.sentinel_manager
        sentinels = [one.connection_pool.connection_kwargs for one in manager.sentinels]
        url = ";".join(f"sentinel://{_host(one['host'], one['port'])}/{db}" for one in sentinels)
        options["master_name"] = pool.service_name
        options["sentinel_kwargs"] = _connection_options(manager.sentinel_kwargs)
    elif "path" in given:
        url = f"redis+socket://{quote(given['path'])}?db={db}"
    else:
        url = f"redis://{_host(given.get('host', 'localhost'), given.get('port', 6379))}/{db}"
    return Address(url, options, trusted=False)


def _host(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _connection_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in given.items()
        if value is not None and (name in _CONNECTION_OPTIONS or name.startswith("ssl"))
    }


class StoreBackend:
    """A backend of either library, on our store. For an app whose settings name none of theirs."""

    def __init__(self, store: Backend) -> None:
        self._store = store

    def lock(self, lock: str, task_id: str, expiry: float | None = None) -> bool:
        claim = Claim(token(), expiry or LONGEST, task_id.encode().hex())
        return bool(self._store.acquire(name_of(lock, _FACET), claim).fence)

    def get(self, lock: str) -> str | None:
        tenures = self._store.inspect(name_of(lock, _FACET))
        return bytes.fromhex(tenures[0].info).decode() if tenures else None

    def unlock(self, lock: str) -> None:
        name = name_of(lock, _FACET)
        for tenure in self._store.inspect(name):
            self._store.release(name, tenure.owner)

    def clear(self, key_prefix: str) -> None:
        release_all(self._store, key_prefix, _FACET)

    def raise_or_lock(self, key: str, timeout: float | None) -> None:
        answer = self._store.acquire(name_of(key, _FACET), Claim(token(), timeout or LONGEST))
        if not answer.fence:
            raise AlreadyQueued(answer.holders[0].remaining)

    def clear_lock(self, key: str) -> None:
        self.unlock(key)


def release_all(store: Backend, key_prefix: str, *facets: str) -> None:
    for name, tenures in store.scan():
        if name.facet in facets and name.key.startswith(key_prefix):
            for tenure in tenures:
                store.release(name, tenure.owner)
