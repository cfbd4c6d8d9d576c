"""The record of the latest of a task's calls that replace each other.

Its one row names that call, and weighs what the store's clock showed as the call was sent. So a
guard on the record's load says whether a call is still the latest.
"""

from collections.abc import Sequence

from celery_dlock._admission.link import Link
from celery_dlock._admission.state import latest_among as name_of
from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import token
from celery_dlock.backends import Name, Tenure
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import Batch, Load, Put, Read, micros

__all__ = ["announce", "later_than", "name_of", "naming", "next_order"]

#: For how long a late call can learn that a later one has been sent.
_REMEMBERED = 7200.0


def naming(name: Name, caller: Caller, order: int, entry: str = "") -> Put:
    return Put(name, "latest", entry or token(), caller.info(), micros(_REMEMBERED), weight=order)


def announce(link: Link, name: Name, caller: Caller, order: int) -> None:
    """Unless a later call has been sent."""
    link.ask([Batch([Load(name, 0, order)], [naming(name, caller, order)])])


def next_order(link: Link, name: Name) -> int:
    """Later than the latest call, even if the store's clock has not moved since."""
    _, view = link.ask(reads=[Read(name)])
    return max(view.now, view[name].load + 1)


def later_than(link: Link, calls: Sequence[tuple[Name, int]]) -> list[Tenure | None]:
    """For each record and order, the latest call, if that is a later one."""
    _, view = link.ask(reads=list(dict.fromkeys(Read(name, count=1) for name, _ in calls)))
    return [
        leases.tenures(view[name].rows, view.now)[0] if view[name].load > order else None
        for name, order in calls
    ]
