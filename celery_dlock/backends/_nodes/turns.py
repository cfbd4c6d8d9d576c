"""Lets the step that has tried longest go first. A slow step would otherwise lose every race.

A step that keeps meeting conflicts *claims* its keys for a moment, and later steps stand back. That
only decides who goes first: a claim that is lost, ignored or damaged makes no step wrong.
"""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from celery_dlock.backends._contract import Backend
from celery_dlock.backends._nodes.store import Conflict, Node, Nodes, Write, pack, unpack
from celery_dlock.backends._renewing import is_between_renewals, renew_if_due
from celery_dlock.backends._step import micros
from celery_dlock.backends._swap import digest
from celery_dlock.errors import BackendUnavailable

T = TypeVar("T")

CLAIMS = "v2/claims"
#: A conflict means that the store works. So a step goes on trying for this many timeouts.
_PATIENCE = 15
#: A step claims after this many seconds, since others' steps get slower by it.
_CLAIM_AFTER = 0.75
#: A release counts as this much older than it is, since its lease is no longer renewed.
_HEAD_START = 2.0
#: A claim lasts for this many tries, but for at most this many seconds.
_CLAIMED_TRIES, _LONGEST_CLAIM = 4, 2.0
#: The longest pause, in units of the time that the last try took.
_LONGEST_PAUSE = 32
#: And in seconds: in any thread, and in the one that renews leases.
_LONGEST_SLEEP, _LONGEST_RENEWERS_SLEEP = 0.5, 0.1


class Unfinished(Exception):
    """The try has only deleted rows that had ended."""


class _StandBack(Exception):
    pass


class Turn:
    """The tries of one step. An urgent one claims at once, and ranks before all others."""

    def __init__(
        self,
        backend: Backend,
        nodes: Nodes,
        keys: Sequence[str],
        *,
        urgent: bool = False,
        releases: bool = False,
    ) -> None:
        self._head_start = _HEAD_START if releases else 0.0
        self._backend, self._nodes, self._keys, self._urgent = backend, nodes, keys, urgent
        self.paths = [f"{CLAIMS}/{digest(key)}" for key in keys]
        #: The store's time at its first try, and at its latest.
        self._since = self._now = 0
        #: Its latest claim, and the nodes at `paths` at its latest try.
        self._claim_made = b""
        self._claims: Sequence[Node | None] = ()

    def repeat(self, once: Callable[["Turn"], T]) -> T:
        patience = _PATIENCE * self._backend.timeout
        longest = _LONGEST_RENEWERS_SLEEP if is_between_renewals() else _LONGEST_SLEEP
        began, failures = time.monotonic(), 0
        while True:
            renew_if_due()
            started = time.monotonic()
            try:
                result = once(self)
            except Unfinished:
                began = time.monotonic()
            except (Conflict, _StandBack) as error:
                if (ended := time.monotonic()) > began + patience:
                    cause = f"other clients kept changing the keys {self._keys[:3]}"
                    raise self._backend.unavailable(cause) from None
                failures += 1
                age = ended - began + self._head_start
                is_late = self._urgent or (failures > 1 and age > _CLAIM_AFTER)
                if is_late and isinstance(error, Conflict):
                    self._claim(ended - started)
                elif not self._urgent:
                    pause = (ended - started) * min(2**failures, _LONGEST_PAUSE)
                    time.sleep(random.uniform(0, min(pause, longest)))
            else:
                self._withdraw()
                return result

    def heed(self, claims: Sequence[Node | None], now: int, *, writes: bool) -> None:
        """``claims`` are the nodes at `paths`. Raises if an earlier step is to go first."""
        self._now, self._claims = now, claims
        self._since = self._since or (1 if self._urgent else now - micros(self._head_start))
        for node in filter(None, claims if writes else ()):
            with suppress(ValueError, TypeError):
                since, until = unpack(node.value)
                if since < self._since and now < until < now + micros(4 * _LONGEST_CLAIM):
                    raise _StandBack

    def _claim(self, took: float) -> None:
        until = self._now + micros(took + min(took * _CLAIMED_TRIES, _LONGEST_CLAIM))
        self._claim_made = pack([self._since, until])
        self._nodes.put(self.paths, self._claim_made)

    def _withdraw(self) -> None:
        """Only its own claims. A renewal may have claimed a key since."""
        own = [
            Write("delete", path, version=node.version)
            for path, node in zip(self.paths, self._claims, strict=True)
            if node and node.stored == self._claim_made
        ]
        with suppress(BackendUnavailable):  # The step was applied.
            if own and not self._nodes.commit(own) and len(own) > 1:
                for write in own:
                    self._nodes.commit([write])
