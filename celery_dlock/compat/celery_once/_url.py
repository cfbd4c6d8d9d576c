"""The URL in ``ONCE``, as celery-once reads it."""

from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import redis

from celery_dlock.compat._stores import TIMEOUTS

SCHEMES = ("redis", "rediss", "redis+socket")
_NUMBERS = {"db": int, "socket_timeout": float, "socket_connect_timeout": float}


def parse_url(url: str) -> dict[str, Any]:
    """The arguments of ``redis.Redis``. A user name is left out, and a password is not decoded."""
    parts = urlsplit(url)
    if parts.scheme not in SCHEMES:
        raise ValueError(f"{parts.scheme}:// is not one of {', '.join(SCHEMES)}")
    given: dict[str, Any] = {"unix_socket_path": parts.path}
    if parts.scheme != "redis+socket":
        given = {"host": parts.hostname, "port": parts.port, "password": parts.password}
        given |= {"db": parts.path.strip("/"), "ssl": parts.scheme == "rediss"}
    given |= dict(parse_qsl(parts.query))
    return {
        name: _NUMBERS[name](value) if name in _NUMBERS else value
        for name, value in given.items()
        if value
    }


@lru_cache(maxsize=64)
def login_options(url: str) -> dict[str, Any]:
    """Client options that replace the URL's login. Empty if all readings of it agree."""
    parts = urlsplit(url)
    if parts.scheme not in SCHEMES or not parts.password:
        return {}
    if not parts.username and unquote(parts.password) == parts.password:
        return {}
    return {"username": None, "password": None, "credential_provider": _Login(url)}


def connect(url: str, **options: Any) -> redis.Redis:
    return redis.Redis(**{**TIMEOUTS, "retry": None, **parse_url(url), **options})


class _Login(redis.CredentialProvider):
    """Tries celery-once's reading of the login, and then the usual one."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        user, password = unquote(parts.username or ""), parts.password or ""
        readings = [("", password), (user, password), (user, unquote(password))]
        self._url, self._readings = url, list(dict.fromkeys(readings))

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        readings = self._readings
        if len(readings) > 1:
            self._readings = readings = [next(filter(self._works, readings), None) or self._fail()]
        user, password = readings[0]
        return (user, password) if user else (password,)

    def _works(self, reading: tuple[str, str]) -> bool:
        # Protocol 3 would log in as the default user, who may be open to any password.
        with connect(self._url, username=reading[0], password=reading[1], protocol=2) as client:
            try:
                client.ping()
            except redis.exceptions.NoPermissionError:
                return True
            except (redis.AuthenticationError, redis.ResponseError):
                return False
        return True

    def _fail(self) -> tuple[str, str]:
        raise redis.AuthenticationError("the server refuses the login in ONCE['settings']['url']")
