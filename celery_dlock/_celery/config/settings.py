"""Finds an app's backend from its settings."""

import difflib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from celery import Celery
from celery.app.utils import Settings

import celery_dlock_command  # noqa: F401 (it hides these settings from Celery's reports)
from celery_dlock._base.values import wrong
from celery_dlock._celery.config import redis_settings
from celery_dlock.backends._registry import DEFAULT_PREFIX
from celery_dlock.backends._urls import redact, scheme_of
from celery_dlock.errors import ConfigurationError

_SETTINGS = (
    "dlock_backend_url",
    "dlock_backend_options",
    "dlock_direct_start",
    "dlock_key_headers",
    "dlock_prefix",
    "dlock_ttl",
)


class Address(NamedTuple):
    url: str
    options: Mapping[str, object]
    #: Whether messages may be parked there: the user chose it, or it is as durable as the broker.
    trusted: bool = True


#: Finds the store in another library's settings. It returns ``None`` to use our default.
Finder = Callable[[Settings], Address | None]


def prefix_of(app: Celery) -> str:
    prefix = app.conf.get("dlock_prefix")
    if prefix is None or prefix == "":
        is_default_store = not app.conf.get("dlock_backend_url")
        return (redis_settings.key_prefix(app) if is_default_store else "") + DEFAULT_PREFIX
    text = str(prefix)
    is_plain = type(prefix) is int or (isinstance(prefix, str) and text == prefix)
    if not (is_plain and text.isprintable() and text == text.strip()):
        remedy = "give a plain string, with no control character and no space at either end"
        raise wrong("dlock_prefix", prefix, remedy)
    return text


def address_of(app: Celery, finders: Collection[Finder | None] = ()) -> Address:
    options = app.conf.get("dlock_backend_options") or {}
    if not isinstance(options, Mapping):
        raise ConfigurationError(
            f"dlock_backend_options is a {type(options).__name__}: give a dict, as {{'timeout': 2}}"
        )
    if url := app.conf.get("dlock_backend_url"):
        return Address(str(url), options)
    default = _agreed(app, finders) if any(finders) else _default(app)
    if default.url == "memory://":  # The options are for the store that production uses.
        return default
    return default._replace(options={**default.options, **options})


def _agreed(app: Celery, finders: Collection[Finder | None]) -> Address:
    """The store that all of the app's tasks find. It is an error if they find different ones.

    Picking one of them would make the store depend on which tasks a process has imported.
    """
    found = [finder(app.conf) if finder else None for finder in finders]
    addresses = [address for address in found if address]
    try:
        default = _default(app)
    except ConfigurationError:
        if None in found:
            raise
    else:
        # If it is Celery's own URL, use the options that Celery has for it too.
        if None in found or default.url == addresses[0].url:
            addresses.insert(0, default)
    if len(urls := {address.url for address in addresses}) > 1:
        places = " and ".join(sorted(map(redact, urls)))
        raise ConfigurationError(
            f"this app's tasks would lock in {places}, but an app has one store. "
            "Set dlock_backend_url to the one that all should use"
        )
    options = {name: value for address in addresses for name, value in address.options.items()}
    return addresses[0]._replace(options=options)


def _default(app: Celery) -> Address:
    conf = app.conf
    broker = redis_settings.broker_url(app)
    if conf.task_always_eager or scheme_of(broker) == "memory":
        return Address("memory://", {})
    if found := redis_settings.of_broker(app, broker):
        return Address(*found)
    if found := redis_settings.of_result_backend(app):
        return Address(*found, trusted=False)
    if scheme_of(broker) == "filesystem":
        # A sender may have the two folders the other way round.
        folders = conf.broker_transport_options
        folder = min(
            Path(folders.get(f"data_folder_{x}", f"data_{x}")).resolve() for x in ("in", "out")
        )
        return Address(f"sqlite:///{quote(str(folder / 'dlock.sqlite3'))}", {}, trusted=False)
    raise ConfigurationError(
        "neither the broker nor the result backend is Redis, so there is no default store for "
        "locks. Set dlock_backend_url to one that all workers share, as redis://host:6379/0"
    )


def refuse_misspelt(conf: Settings) -> None:
    """A ``dlock_backend_url`` that is not read would put this process's locks in another store."""
    namespace = conf.prefix or ""
    for key in conf:
        name = str(key).lower().removeprefix(namespace.lower()).removeprefix("celery_")
        if not (name.startswith("dlock_") or (name == "dlock" and isinstance(conf[key], dict))):
            continue
        meant = difflib.get_close_matches(name, _SETTINGS, n=1, cutoff=0)[0]
        if name == meant and conf.get(meant) == conf[key]:
            continue
        if namespace:
            meant = (namespace + meant).upper() if namespace.isupper() else namespace + meant
        message = f"there is no setting {key}. Did you mean {meant}?"
        if not namespace and str(key).isupper():
            message += (
                " Django's settings are in upper case, so there give config_from_object "
                f'namespace="CELERY", and call it CELERY_{meant.upper()}'
            )
        raise ConfigurationError(message)
