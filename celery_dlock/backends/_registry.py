"""Picks the store by a URL's scheme."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import NamedTuple, cast

from celery_dlock.backends._contract import Backend
from celery_dlock.backends._urls import scheme_of, scrub
from celery_dlock.errors import ConfigurationError

DEFAULT_PREFIX = "dlock"
_GROUP = "celery_dlock.backends"


class _Store(NamedTuple):
    #: The backend class, relative to this package. It is imported only when a URL needs it.
    path: str
    schemes: tuple[str, ...]
    #: The extra that installs its client.
    extra: str | None = None
    #: Whether the URL may name an SQLAlchemy driver, as in ``mysql+mysqldb://``. It is ignored.
    any_driver: bool = False


_BUILT_IN = (
    _Store("_memory:MemoryBackend", ("memory",)),
    _Store("_redis.single:RedisBackend", ("redis", "rediss", "redis+socket")),
    _Store("_redis.sentinel:SentinelBackend", ("sentinel",)),
    _Store("_redis.cluster:ClusterBackend", ("redis+cluster",)),
    _Store("_redis.redlock:RedlockBackend", ("redlock",)),
    _Store("_sql.sqlite:SQLiteBackend", ("sqlite",), any_driver=True),
    _Store(
        "_sql.postgresql:PostgreSQLBackend",
        ("postgresql", "postgres"),
        "postgresql",
        any_driver=True,
    ),
    _Store("_sql.mysql:MySQLBackend", ("mysql", "mariadb"), "mysql", any_driver=True),
    _Store("_zookeeper.backend:ZooKeeperBackend", ("zookeeper",), "zookeeper"),
    _Store("_consul.backend:ConsulBackend", ("consul",), "consul"),
)


def open_backend(
    url: str, options: Mapping[str, object] | None = None, prefix: str = DEFAULT_PREFIX
) -> Backend:
    """A new backend for the URL. It connects on first use."""
    url = url.strip()
    scheme = scheme_of(url)
    if not scheme:
        raise ConfigurationError("the backend URL has no scheme. Write it as redis://host:6379/0")
    scheme = scheme.removeprefix("db+")  # Celery puts this before an SQLAlchemy URL.
    dialect = scheme.partition("+")[0]
    if any(store.any_driver and dialect in store.schemes for store in _BUILT_IN):
        scheme = dialect
    backend_class = _class_for(scheme)
    try:
        return backend_class(f"{scheme}://{url.partition('://')[2]}", prefix, **(options or {}))
    except TypeError as error:
        raise ConfigurationError(
            f"the {scheme}:// backend refuses an option: {scrub(str(error), url)}. "
            "Correct dlock_backend_options or the URL's query"
        ) from None


def _class_for(scheme: str) -> type[Backend]:
    built_in = {name: store for store in _BUILT_IN for name in store.schemes}
    if scheme in built_in:
        return _load(built_in[scheme], scheme)
    added = entry_points(group=_GROUP)
    if scheme not in added.names:
        known = ", ".join(f"{name}://" for name in sorted({*built_in, *added.names}))
        raise ConfigurationError(f"no backend has the URL scheme {scheme}://. Use one of {known}")
    return cast(type[Backend], added[scheme].load())


def _load(store: _Store, scheme: str) -> type[Backend]:
    try:
        return cast(type[Backend], resolve_name(f"{__package__}.{store.path}"))
    except ImportError as error:
        if store.extra is None:
            raise
        raise ConfigurationError(
            f"{scheme}:// needs a client that is not installed ({error}). "
            f"Run: pip install 'celery-dlock[{store.extra}]'"
        ) from None
