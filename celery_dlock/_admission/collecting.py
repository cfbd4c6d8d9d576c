"""What the first call of a line asks the store, to run for the calls that wait behind it.

Those calls stay in line until the run has ended. No one wakes them meanwhile, since the first is
ahead of them. If its worker dies, they are still there for the next run.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from celery_dlock._admission import changes, state
from celery_dlock._admission.link import Link
from celery_dlock._admission.waiter import Waiter, waiter_in
from celery_dlock.backends import Claim, Name
from celery_dlock.backends._leases import id_of
from celery_dlock.backends._step import Batch, Has, Load, Read

#: How many calls one request is about.
PAGE = 100


def in_line(link: Link, first: Waiter) -> Iterator[Waiter]:
    """Up to the first that can't be read. Each look starts at the front, as some may have left."""
    line, count, seen = first.needs[0].line, PAGE, set()
    while True:
        _, view = link.ask(_prolonging(first), [Read(line, count=count)])
        for row in (row for row in view[line].rows if row.id not in seen):
            if not (waiter := waiter_in(row)):
                return
            seen.add(row.id)
            yield waiter
        if not view[line].has_more:
            return
        count *= 4


def _prolonging(waiter: Waiter) -> list[Batch]:
    """Its turn must outlast the collecting. One that was handed over may be a lease by now."""
    if not waiter.turn or waiter.handed:
        return []
    turns = [Has(x.name, id_of(waiter.turn), waiter.turn) for x in waiter.needs if x.has_turns]
    return [Batch(turns, changes.turn_given(waiter))]


def messages_of(link: Link, waiters: Sequence[Waiter]) -> list[bytes]:
    """Empty for one that has left."""
    reads = [Read(state.messages_of(waiter), waiter.id) for waiter in waiters]
    _, view = link.ask(reads=reads)
    rows = (view[read.name].get(read.id) for read in reads)
    return [row.data.encode() if row else b"" for row in rows]


def take(link: Link, calls: Sequence[tuple[Waiter, Name]]) -> int:
    """Each has its done marker's name. Returns how many of the first ones the run may stand for.

    These no longer expire or time out, since their run is about to begin.
    """
    batches = [
        Batch(
            [changes.is_unchanged(waiter), Load(marker, 0, 0)],
            [changes.due(waiter, changes.LONGEST_STAY)],
        )
        for waiter, marker in calls
    ]
    return len(list(takewhile(bool, link.ask(batches)[0]))) if batches else 0


def ending(waiter: Waiter, marker: Name, done: Claim) -> Batch:
    """The marker is for any copy of its message."""
    return Batch((), [*changes.removed(waiter), *changes.marked(marker, done)])
