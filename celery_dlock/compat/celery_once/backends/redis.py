"""celery-once's ``Redis`` backend."""

from collections.abc import Mapping
from typing import Any

from redis import Redis as Client

from celery_dlock.compat._once import AlreadyQueued
from celery_dlock.compat._stores import shared
from celery_dlock.compat.celery_once._url import connect, login_options, parse_url

__all__ = ["Redis", "get_redis", "parse_url"]


def get_redis(settings: Mapping[str, Any]) -> Client:
    return shared(_client_at, settings["url"])


def _client_at(url: str) -> Client:
    return connect(url, **login_options(url))


class Redis:
    """A subclass may set ``_redis``, or override ``redis``, to bring its own client."""

    blocking = False
    blocking_timeout: float | None = 1

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._redis = get_redis(settings)
        self.blocking = settings.get("blocking", self.blocking)
        self.blocking_timeout = settings.get("blocking_timeout", self.blocking_timeout)

    @property
    def redis(self) -> Client:
        return self._redis

    def raise_or_lock(self, key: str, timeout: float | None) -> None:
        client: Any = self.redis
        if not client.lock(key, timeout).acquire(
            blocking=self.blocking, blocking_timeout=self.blocking_timeout
        ):
            raise AlreadyQueued(client.pttl(key) / 1000)

    def clear_lock(self, key: str) -> Any:
        return self.redis.delete(key)
