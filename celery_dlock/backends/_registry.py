"""Picks the store by a URL's scheme."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, cast

from celery_dlock.backends._contract import Backend
from celery_dlock.backends._urls import scheme_of, scrub
from celery_dlock.errors import ConfigurationError

DEFAULT_PREFIX = "dlock"
_GROUP = "celery_dlock.backends"
#: An SQLAlchemy URL may name a driver after one of these. Each store uses its own.
_DIALECTS = ("sqlite", "postgresql", "postgres", "mysql", "mariadb")

#: The class for each scheme, and the extra that brings its client.
_BUILT_IN: dict[str, tuple[str, str | None]] = {
    "memory": ("_memory:MemoryBackend", None),
    "sqlite": ("_sql.sqlite:SQLiteBackend", None),
    "postgresql": ("_sql.postgresql:PostgreSQLBackend", "postgresql"),
    "postgres": ("_sql.postgresql:PostgreSQLBackend", "postgresql"),
    "mysql": ("_sql.mysql:MySQLBackend", "mysql"),
    "mariadb": ("_sql.mysql:MySQLBackend", "mysql"),
    "zookeeper": ("_zookeeper.backend:ZooKeeperBackend", "zookeeper"),
    "consul": ("_consul:ConsulBackend", "consul"),
    "redis": ("_redis.single:RedisBackend", None),
    "rediss": ("_redis.single:RedisBackend", None),
    "redis+socket": ("_redis.single:RedisBackend", None),
    "sentinel": ("_redis.sentinel:SentinelBackend", None),
    "redis+cluster": ("_redis.cluster:ClusterBackend", None),
    "redlock": ("_redis.redlock:RedlockBackend", None),
}


def open_backend(
    url: str, options: Mapping[str, Any] | None = None, prefix: str = DEFAULT_PREFIX
) -> Backend:
    """A new backend for the URL. It connects on first use."""
    url = url.strip()
    scheme = scheme_of(url)
    if not scheme:
        raise ConfigurationError("the backend URL has no scheme. Write it as redis://host:6379/0")
    scheme = scheme.removeprefix("db+")  # Celery's mark for an SQLAlchemy URL.
    if (dialect := scheme.partition("+")[0]) in _DIALECTS:
        scheme = dialect
    store = _store_for(scheme)
    try:
        return store(f"{scheme}://{url.partition('://')[2]}", prefix, **(options or {}))
    except TypeError as error:
        raise ConfigurationError(
            f"the {scheme}:// backend refuses an option: {scrub(str(error), url)}. "
            "Correct dlock_backend_options or the URL's query"
        ) from None


def _store_for(scheme: str) -> type[Backend]:
    if scheme in _BUILT_IN:
        path, extra = _BUILT_IN[scheme]
        try:
            return cast(type[Backend], resolve_name(f"{__package__}.{path}"))
        except ImportError as error:
            if extra is None:
                raise
            raise ConfigurationError(
                f"{scheme}:// needs a client that is not installed ({error}). "
                f"Run: pip install 'celery-dlock[{extra}]'"
            ) from None
    added = entry_points(group=_GROUP)
    if scheme not in added.names:
        known = ", ".join(f"{name}://" for name in sorted({*_BUILT_IN, *added.names}))
        raise ConfigurationError(f"no backend has the URL scheme {scheme}://. Use one of {known}")
    return cast(type[Backend], added[scheme].load())
