"""celery-once's ``File`` backend: a lock is a file, and its age is that of the lock."""

# Tests that were written for celery-once patch these functions of `os`.
# ruff: noqa: PTH103, PTH107, PTH118, PTH204

import hashlib
import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from celery_dlock.compat._once import AlreadyQueued


def key_to_lock_name(key: str) -> str:
    """At most 50 characters: the start of the key, and its digest."""
    digest = hashlib.md5(key.encode("latin-1", "backslashreplace"), usedforsecurity=False)
    return f"{key[:17].replace(os.sep, '_')}_{digest.hexdigest()}"


class File:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.location = settings.get("location") or os.path.join(
            tempfile.gettempdir(), "celery_once"
        )
        with suppress(FileExistsError):
            os.makedirs(self.location)

    def raise_or_lock(self, key: str, timeout: float | None) -> None:
        path = self._get_lock_path(key)
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            left = os.path.getmtime(path) + (timeout or float("inf")) - time.time()
            if left > 0:
                raise AlreadyQueued(left) from None
            os.utime(path, None)

    def clear_lock(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(self._get_lock_path(key))

    def _get_lock_path(self, key: str) -> str:
        return os.path.join(self.location, key_to_lock_name(key))
