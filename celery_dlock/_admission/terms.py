"""What both kinds of gate take and give."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from celery_dlock.backends import Claim, Name


class Granted(NamedTuple):
    fences: Mapping[Name, int]
    #: The monotonic time from which the leases count.
    started: float
    #: The owner of the call's turn, if that serves as its leases.
    turn: str = ""


class Taken(NamedTuple):
    """A lease to end."""

    name: Name
    owner: str
    weight: int = 1


class Marker(NamedTuple):
    """A done marker, which is left before the key comes free."""

    name: Name
    claim: Claim
    #: A call's tag, to leave it only if a second delivery has met that call.
    if_contested: str = ""


class Ended(NamedTuple):
    #: For each lease, whether it was still running.
    held: Sequence[bool]
    has_marked: bool = False
