"""Events say what happened to a key. The log, the signals and the metrics subscribe to them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from celery_dlock._holder import Holder

logger = logging.getLogger("celery_dlock")

Kind = Literal["acquired", "released", "conflict", "lost", "backend_error"]
Outcome = Literal[
    "skipped",
    "raised",
    "retrying",
    "parked",
    "timed_out",
    "dropped",
    "joined",
    "cancelled",
    "collected",
]


@dataclass(frozen=True, slots=True)
class Event:
    """One thing that happened to one key."""

    kind: Kind
    key: str
    #: ``None`` for a `Lock`.
    task_name: str | None = None
    task_id: str | None = None
    #: The wait, for ``acquired`` and ``conflict``; the hold, for ``released`` and ``lost``.
    seconds: float = 0.0
    #: What became of the call, for ``conflict``.
    outcome: Outcome | None = None
    #: Who was in its way, for ``conflict``, if known.
    holder: Holder | None = None
    #: For ``conflict``, ``lost`` and ``backend_error``, and for ``released`` after a loss.
    reason: str = ""
    #: False for the second and later keys of one call.
    is_first: bool = True


_LEVELS = {"conflict": logging.INFO, "backend_error": logging.WARNING, "lost": logging.ERROR}


def who(task_name: str | None, task_id: str | None) -> str:
    return f"{task_name}[{task_id or ''}]" if task_name else "Lock"


def _log(event: Event) -> None:
    level = _LEVELS.get(event.kind, logging.DEBUG)
    if logger.isEnabledFor(level):
        caller = who(event.task_name, event.task_id)
        what = (event.outcome or event.kind).replace("_", " ")
        logger.log(level, "%s %s: %s", caller, what, event.reason or f"key {event.key!r}")


class Events:
    def __init__(self) -> None:
        #: Called in the thread that holds or renews the lease, so each must be quick.
        self.subscribers: list[Callable[[Event], None]] = [_log]

    @property
    def are_heard(self) -> bool:
        """Whether ``acquired`` and ``released`` are worth their cost, which every task pays."""
        return len(self.subscribers) > 1 or logger.isEnabledFor(logging.DEBUG)

    def emit(self, event: Event) -> None:
        for subscriber in self.subscribers:
            try:
                subscriber(event)
            except Exception:
                logger.exception("A subscriber failed on %s", event)
