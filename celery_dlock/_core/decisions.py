"""What can happen next to a call. Each decision carries the call's header from then on."""

from dataclasses import dataclass
from typing import Literal

from celery_dlock._core.header import Header


@dataclass(frozen=True, slots=True)
class Decision:
    header: Header


# These ask the store, and its answer leads to the next decision.


@dataclass(frozen=True, slots=True)
class Acquire(Decision):
    #: The owner of a lease that the call may take over.
    replacing: str = ""
    #: This is the last try.
    final: bool = False


@dataclass(frozen=True, slots=True)
class Inspect(Decision):
    """The call will not run. Look at the key only to say who has it."""


@dataclass(frozen=True, slots=True)
class CheckHolders(Decision):
    """Find out whether the holders really run, before the call is ended for their sake."""


@dataclass(frozen=True, slots=True)
class FindResult(Decision):
    """Look for the result of a run that the call has joined."""


# The rest end the call's stay in this worker.


@dataclass(frozen=True, slots=True)
class Run(Decision):
    pass


@dataclass(frozen=True, slots=True)
class Share(Decision):
    """End with the result that was found."""


@dataclass(frozen=True, slots=True)
class Wait(Decision):
    #: Wait in line. Otherwise go back to the broker.
    park: bool = False
    #: Store no state, since the state under this id may be another delivery's.
    quietly: bool = False


@dataclass(frozen=True, slots=True)
class Skip(Decision):
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Fail(Decision):
    outcome: Literal["raised", "timed_out"]


@dataclass(frozen=True, slots=True)
class Revoke(Decision):
    """It was revoked while it was parked, and this worker has not heard of that."""


@dataclass(frozen=True, slots=True)
class Drop(Decision):
    """Another delivery of the same message has finished."""
