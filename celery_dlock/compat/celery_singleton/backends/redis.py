"""celery-singleton's Redis backend."""

import re
from typing import Any

import redis

from celery_dlock.compat._stores import TIMEOUTS
from celery_dlock.compat.celery_singleton.backends.base import BaseBackend


class RedisBackend(BaseBackend):
    """A subclass may set ``redis`` to bring its own client."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options: dict[str, Any] = {**TIMEOUTS, "decode_responses": True, **kwargs}
        self.redis: Any = redis.Redis.from_url(*args, **options)

    def lock(self, lock: str, task_id: str, expiry: float | None = None) -> bool:
        milliseconds = round(expiry * 1000) if expiry else None
        return bool(self.redis.set(lock, task_id, px=milliseconds, nx=True))

    def unlock(self, lock: str) -> None:
        self.redis.delete(lock)

    def get(self, lock: str) -> str | None:
        task_id: str | bytes | None = self.redis.get(lock)
        return task_id.decode() if isinstance(task_id, bytes) else task_id

    def clear(self, key_prefix: str) -> None:
        for lock in self.redis.scan_iter(re.sub(r"[\\*?\[]", r"\\\g<0>", key_prefix) + "*", 1000):
            self.redis.delete(lock)
