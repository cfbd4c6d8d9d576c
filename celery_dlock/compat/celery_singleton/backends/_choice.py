"""Reads ``singleton_*``: which backend has their locks, and which store has our leases."""

from typing import Any

from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.config.settings import Address
from celery_dlock.backends._urls import scheme_of
from celery_dlock.compat._stores import (
    StoreBackend,
    address_of_client,
    class_at,
    is_overruled,
    shared,
)
from celery_dlock.compat.celery_singleton.backends.redis import RedisBackend
from celery_dlock.errors import ConfigurationError


def class_in(conf: Any) -> Any:
    given = conf.get("singleton_backend_class") or RedisBackend
    if getattr(given, "__module__", "") == "celery_singleton.backends.redis":
        return RedisBackend
    return class_at("singleton_backend_class", given)


def url_in(conf: Any) -> str | None:
    results = conf.result_backend if str(conf.result_backend).startswith("redis://") else None
    url: str | None = conf.get("singleton_backend_url") or results or conf.broker_url
    return url


def _build(kind: Any, url: str | None, kwargs: dict[str, Any]) -> Any:
    return kind(url, **kwargs)


def _suits_redis_backend(conf: Any) -> bool:
    """Whether a client that is made from the URL alone reaches the server that has the locks."""
    url = str(url_in(conf))
    if is_overruled(conf, url) or scheme_of(url) not in ("redis", "rediss", "unix"):
        return False
    # Celery's own URLs may need its other settings, or be spelt in a way that only it reads.
    plain = not (conf.task_always_eager or conf.broker_use_ssl or "CERT_" in url)
    return plain or bool(conf.get("singleton_backend_url"))


def get_backend(config: Any) -> Any:
    """The backend that the settings name. Equal settings share one."""
    try:
        kind = config.backend_class
    except ConfigurationError:
        if not config.app.conf.get("dlock_backend_url"):
            raise
        kind = RedisBackend  # That setting has replaced the class.
    if kind is RedisBackend and not _suits_redis_backend(config.app.conf):
        return StoreBackend(runtime_of(config.app).store([find_store]).backend)
    return shared(_build, kind, config.backend_url, config.backend_kwargs)


def find_store(conf: Any) -> Address | None:
    kind, url = class_in(conf), url_in(conf)
    kwargs = conf.get("singleton_backend_kwargs") or {}
    if conf.task_always_eager:
        return None
    if kind is not RedisBackend:
        return address_of_client(shared(_build, kind, url, kwargs))
    if not (url and (conf.get("singleton_backend_url") or str(url).startswith("redis"))):
        return None
    if scheme_of(url) == "unix":  # As redis-py spells it.
        url = f"redis+socket://{url.partition('://')[2]}"
    return Address(url, kwargs, trusted=False)
