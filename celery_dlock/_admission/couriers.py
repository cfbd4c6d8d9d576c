"""How a waiter's message gets from the store to a worker."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from celery_dlock._admission.state import View
from celery_dlock._admission.waiter import Waiter
from celery_dlock.backends import Name


class Wake(NamedTuple):
    """What a message is told as it is sent. These are fields of its header."""

    #: ``turn``, or why it is sent without one.
    reason: str
    entry: str
    rank: int
    turn: str
    #: The waiter as the store has it, so that the worker need not read that first.
    waiter: str

    @classmethod
    def of(cls, waiter: Waiter) -> "Wake":
        reason = "turn" if waiter.turn else waiter.reason or "due"
        return cls(reason, waiter.id, waiter.rank, waiter.turn, waiter.dump())


class Handover(NamedTuple):
    """A turn that its call can use as its lease. It never leaves the host."""

    fence: int
    #: The monotonic time at which the request for it was sent.
    asked: float
    #: The lines as they were then, from which its release can tell who is next.
    view: View | None


class BrokerUnavailable(Exception):
    """Publishing failed, through no fault of the message. It may have gone out all the same."""


class Courier(Protocol):
    """An app of this process."""

    def starts_here(self, waiter: Waiter) -> bool:
        """Whether this process's worker would start it without the broker."""

    def wake(
        self, waiter: Waiter, message: bytes, handover: Handover | None, *, redelivered: bool
    ) -> None:
        """Raises `BrokerUnavailable`, or `ValueError` if the message is at fault."""


#: Finds the way to a waiter's broker, if this process has one.
FindCourier = Callable[[str], Courier | None]
#: Has a longer-lived process advance lines after so many seconds. Returns whether it will.
PassTimer = Callable[[tuple[Name, ...], float, View | None], bool]
