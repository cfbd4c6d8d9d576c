"""What an operator sees of a key's owner.

Pickled exceptions in result backends name this module, so it must stay where it is.
"""

from dataclasses import dataclass
from typing import Literal

State = Literal["running", "shared", "hold", "turn", "pause", "remembered"]


@dataclass(frozen=True)
class Holder:
    """Who has a key, as of the moment that the backend was asked."""

    #: ``None`` for a `Lock`.
    task_name: str | None
    #: ``None`` for a `Lock` and for a direct call.
    task_id: str | None
    host: str | None
    pid: int | None
    #: Unix time, on the backend's clock.
    since: float
    #: Seconds until the key comes free, unless the lease is renewed.
    expires_in: float
    #: ``"shared"`` is a running reader. ``"hold"`` is the rest of a ``lock_min_hold``.
    #: ``"turn"`` keeps the key for a woken waiter. ``"pause"`` is what `pause` leaves.
    #: ``"remembered"`` is a run that has succeeded, under ``lock_remember``.
    state: State
    #: The name of the worker that runs the call, as in ``celery worker --hostname``.
    worker: str | None = None
    #: Its lease should have been renewed by now, so its process has probably died or hangs.
    overdue: bool = False

    def __str__(self) -> str:
        who = self.task_name or ("a pause" if self.state == "pause" else "a Lock")
        if self.task_id:
            who += f"[{self.task_id}]"
        if self.state == "turn":
            return f"{who}, whose turn it is"
        rest = {"hold": " (minimum hold)", "shared": " (shared)"}.get(self.state, "")
        return f"{who} on {self.host}, pid {self.pid}{rest}"
