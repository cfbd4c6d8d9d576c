"""Limits the effect of a record that can't be read to its own key.

Such a record may come from a later release, from another program, or from an edit by hand. It is
never treated as a free key. A call about that key fails, and a call about many keys skips it.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

from celery_dlock.backends._contract import LOCK, Name
from celery_dlock.backends._urls import redact
from celery_dlock.errors import BackendUnavailable

K = TypeVar("K")
V = TypeVar("V")

logger = logging.getLogger("celery_dlock")


class UnreadableRecord(BackendUnavailable):
    """The store works, but what it has for one key can't be used."""


class Damage:
    """Builds the errors for one store's unreadable records, and logs those that are skipped."""

    def __init__(self, url: str) -> None:
        self._store = redact(url)
        # The sweep meets the same record every second.
        self._log_once = lru_cache(maxsize=1024)(lambda text: logger.error("%s", text))

    def error(self, what: Name | str, cause: object) -> UnreadableRecord:
        """``what`` is the record's name or, if that is not known, its place in the store."""
        if isinstance(what, Name):
            what = f"key {what.key!r}" + ("" if what.facet == LOCK else f" (facet {what.facet})")
        return UnreadableRecord(f"the data of {what} in {self._store} can't be read: {cause}")

    def log(self, error: UnreadableRecord) -> None:
        self._log_once(f"Skipped, since {error}")

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """Log an `UnreadableRecord` that ends the block, and go on."""
        try:
            yield
        except UnreadableRecord as error:
            self.log(error)

    def read_batch(
        self, read: Callable[[Sequence[K]], Sequence[V]], items: Sequence[K], default: V
    ) -> list[V]:
        """Return ``read(items)``, with ``default`` for each item that can't be read.

        One such item fails the whole request, so a batch that fails is read again in halves.
        """
        try:
            return list(read(items))
        except UnreadableRecord as error:
            if len(items) <= 1:
                self.log(error)
                return [default] * len(items)
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return [value for half in halves for value in self.read_batch(read, half, default)]
