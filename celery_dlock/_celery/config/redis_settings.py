"""Finds the Redis server that Celery itself uses, as its broker or as its result backend.

The result is Celery's URL, unchanged, and options for what Celery takes from other settings.
Equal settings give an equal result, so that callers can share a backend.
"""

from collections.abc import Mapping
from ssl import CERT_NONE

from celery import Celery
from kombu.utils.encoding import bytes_to_str
from kombu.utils.url import url_to_parts

from celery_dlock.backends._urls import scheme_of

Options = dict[str, object]

_SCHEMES = ("redis", "rediss", "redis+socket", "sentinel")
_SENTINEL_OPTIONS = ("master_name", "sentinel_kwargs", "min_other_sentinels")


def broker_url(app: Celery) -> str:
    url = app.conf.broker_write_url or app.conf.broker_url or ""
    return url if isinstance(url, str) else ";".join(url)


def key_prefix(app: Celery) -> str:
    """The ``global_keyprefix`` that keeps this app apart from others in that server."""
    conf = app.conf
    if (scheme_of(broker_url(app)) or conf.broker_transport) in _SCHEMES:
        options = conf.broker_transport_options
    else:
        options = conf.result_backend_transport_options if of_result_backend(app) else None
    return str(bytes_to_str((options or {}).get("global_keyprefix") or ""))


def of_broker(app: Celery, url: str) -> tuple[str, Options] | None:
    """Takes the values from kombu's own connection, which is made but not opened."""
    if not scheme_of(url) and app.conf.broker_transport in _SCHEMES:
        url = f"{app.conf.broker_transport}://{url}"
    if scheme_of(url) not in _SCHEMES:
        return None
    # This is kombu's default. Left to choose it, kombu would log a warning at each call.
    bare_tls = scheme_of(url) == "rediss" and not app.conf.broker_use_ssl
    try:
        connection = app.connection_for_write(
            ssl={"ssl_cert_reqs": CERT_NONE} if bare_tls else None
        )
    except (ValueError, TypeError):  # The store says what is wrong, and hides the password.
        return url, {}
    used: Options = {"db": str(connection.virtual_host or "").strip("/")}
    if scheme_of(url) != "redis+socket":
        used |= {"host": connection.hostname or "127.0.0.1", "port": connection.port}
        used |= {"username": connection.userid, "password": connection.password}
    return url, _options(url, used, connection.ssl, connection.transport_options or {})


def of_result_backend(app: Celery) -> tuple[str, Options] | None:
    """Reads the settings by the rules of Celery's Redis backend.

    That backend is not asked, because Celery makes one for each thread, each with its own
    credential provider. Their options would never be equal.
    """
    conf = app.conf
    url = app.backend_cls or conf.result_backend
    used = {name: conf.get(f"redis_{name}") for name in ("host", "port", "username", "password")}
    if url in ("redis", "rediss"):
        url, used["db"] = "redis://", conf.get("redis_db")
    elif scheme_of(str(url)) == "redis+socket":  # With any other URL, Celery ignores redis_db.
        used["db"] = conf.get("redis_db")
    if not isinstance(url, str) or scheme_of(url) not in _SCHEMES:
        return None
    used["credential_provider"] = conf.get("redis_backend_credential_provider")
    transport = conf.result_backend_transport_options or {}
    return url, _options(url, used, conf.redis_backend_use_ssl, transport)


def _options(url: str, used: Options, tls: object, transport: Mapping[str, object]) -> Options:
    """The options that the URL does not give itself. As in Celery, the URL wins."""
    if isinstance(tls, Mapping):  # kombu ignores broker_use_ssl = True for Redis.
        used = {**used, **tls}
    if scheme_of(url) == "sentinel":
        used = used | {name: transport[name] for name in _SENTINEL_OPTIONS if name in transport}
    given = _given_by(url)
    options = {name: x for name, x in used.items() if name not in given and x not in ("", None)}
    if isinstance(tls, Mapping) and tls.get("ssl_cert_reqs", "") is None:
        options["ssl_cert_reqs"] = CERT_NONE  # redis-py reads None in this way.
    return options


def _given_by(url: str) -> set[str]:
    """The options that the URL sets, or that don't apply to it."""
    first, _, others = url.partition(";")
    try:
        _, host, port, username, password, path, query = url_to_parts(first)
    except ValueError:
        return set()
    parts = {"host": host, "port": port, "username": username, "password": password}
    if socket := scheme_of(url) == "redis+socket":
        parts["db"] = query.get("virtual_host")
    else:
        parts["db"] = path
    given: set[str] = {name for name, value in parts.items() if value} | query.keys()
    return given | {"host", "port"} if socket or others else given
