"""Reads ``ONCE``: which backend has their locks, and which store has our leases."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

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
from celery_dlock.compat.celery_once._url import SCHEMES, login_options
from celery_dlock.compat.celery_once.backends.file import File
from celery_dlock.compat.celery_once.backends.redis import Redis
from celery_dlock.errors import ConfigurationError


def mapping(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ConfigurationError(f"{name} is a {type(value).__name__}: give a dict")
    return value or {}


def config_in(conf: Any) -> Mapping[str, Any]:
    return mapping("ONCE", conf.get("ONCE"))


def settings_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return mapping("ONCE['settings']", config.get("settings"))


def _class_in(config: Mapping[str, Any]) -> Any:
    return class_at("ONCE['backend']", config.get("backend") or Redis)


def backend_of(app: Any, config: Mapping[str, Any]) -> Any:
    url = settings_in(config).get("url")
    try:
        kind = _class_in(config)
    except ConfigurationError:
        if not app.conf.get("dlock_backend_url"):
            raise
        kind = Redis  # That setting has replaced the class.
    if kind is Redis and (is_overruled(app.conf, url) or scheme_of(url or "") not in SCHEMES):
        return StoreBackend(runtime_of(app).store().backend)
    return kind(settings_in(config))


def find_store(conf: Any) -> Address | None:
    config = config_in(conf)
    kind, settings = _class_in(config), settings_in(config)
    if conf.task_always_eager:
        return None
    if kind is not Redis:
        return shared(_store_beside, kind, settings)
    url = settings.get("url")
    return Address(url, login_options(url), trusted=False) if url else None


def _store_beside(kind: Any, settings: Mapping[str, Any]) -> Address | None:
    backend = kind(settings)
    if isinstance(backend, File):
        path = quote(str(Path(backend.location, "dlock.sqlite3").absolute()))
        return Address(f"sqlite:///{path}", {}, trusted=False)
    return address_of_client(backend)
