"""Subscribes to the notifications that steps publish."""

import redis

from celery_dlock.backends._contract import Backend
from celery_dlock.backends._redis.errors import FAILURES, with_remedy
from celery_dlock.backends._redis.options import Options
from celery_dlock.backends._redis.server import Route
from celery_dlock.backends._wake_ups import Refused


def subscribe(backend: Backend, route: Route, channel: bytes) -> "_Subscription":
    try:
        return _Subscription(backend, route.primary(channel).options, channel)
    except FAILURES as error:
        if _is_refusal(error):
            raise Refused from None
        raise backend.unavailable(with_remedy(error, backend.prefix)) from None


class _Subscription:
    def __init__(self, backend: Backend, options: Options, channel: bytes) -> None:
        self._backend = backend
        self._pubsub = redis.client.PubSub(redis.ConnectionPool(**options))
        try:
            self._pubsub.subscribe(channel)
            if not self._pubsub.get_message(timeout=backend.timeout):
                raise redis.TimeoutError(f"no reply within {backend.timeout:g} s")
        except FAILURES:
            self.close()
            raise

    def read(self, timeout: float) -> list[str]:
        try:
            message = self._pubsub.get_message(timeout=timeout)
        except FAILURES as error:
            raise self._backend.unavailable(error) from None
        if message and message["type"] != "message":  # redis-py has connected again by itself.
            raise self._backend.unavailable("the subscription was interrupted")
        return [message["data"].decode(errors="replace")] if message else []

    def close(self) -> None:
        self._pubsub.close()


def _is_refusal(error: Exception) -> bool:
    """Whether the user may not use the channel, or a proxy does not know the command."""
    return isinstance(error, redis.exceptions.NoPermissionError) or "unknown command" in str(error)
