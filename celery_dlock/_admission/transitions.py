"""Each change of a waiter's state, as one guarded batch."""

from time import time
from typing import NamedTuple

from celery_dlock._admission import changes, state
from celery_dlock._admission.waiter import Waiter
from celery_dlock._core.ids import token
from celery_dlock.backends import Name
from celery_dlock.backends import _leases as leases
from celery_dlock.backends._step import Batch, Delete, Guard, Has, Put, Row


class Move(NamedTuple):
    """One batch, and the waiter before and after it."""

    batch: Batch
    before: Waiter | None = None
    after: Waiter | None = None
    #: Its message is to be published if the batch is applied.
    sends: bool = False
    #: For the log, if the batch is applied.
    problem: str = ""

    @property
    def lines(self) -> list[Name]:
        """Those in which the waiter stands, before or after it."""
        return [line for waiter in (self.before, self.after) if waiter for line in waiter.lines]


def turn_of(waiter: Waiter) -> str:
    """A listener knows its turn beforehand, and so can claim it with no look at the store."""
    return leases.tagged(waiter.tag, f"{waiter.id if waiter.listener else token()}.0")


def token_in(turn: str) -> str:
    return turn.rpartition("~")[2].partition(".")[0]


def change(before: Waiter, after: Waiter, *guards: Guard) -> Move:
    batch = Batch([changes.is_unchanged(before), *guards], changes.restated(before, after))
    return Move(batch, before, after)


def removal(waiter: Waiter, *guards: Guard) -> Move:
    done = [*changes.removed(waiter), *changes.turn_ended(waiter)]
    return Move(Batch([changes.is_unchanged(waiter), *guards], done), waiter)


def dismissal(waiter: Waiter, reason: str, *guards: Guard, again_in: float | None = None) -> Move:
    """Send it to a worker with no turn, now or else ``again_in`` so many seconds."""
    away = changes.renewed(waiter, lines=(), turn="", handed=False, reason=reason)
    seconds = changes.silence_seconds(away, away.ttl) if again_in is None else again_in
    done = [*changes.restated(waiter, away), *changes.turn_ended(waiter)]
    done += [changes.due(away, seconds), changes.counted(away)]
    batch = Batch([changes.is_unchanged(waiter), *guards], done)
    return Move(batch, waiter, away, sends=again_in is None)


def visit(waiter: Waiter) -> Move:
    """Send a worker a copy, which ends the call or parks it anew. It keeps its place meanwhile."""
    sent = changes.renewed(waiter, reason="due")
    done = [*changes.restated(waiter, sent), changes.due(sent, changes.stay_seconds(sent, time()))]
    return Move(Batch([changes.is_unchanged(waiter)], done), waiter, sent, sends=True)


def return_to_line(woken: Waiter, waiter: Waiter, *guards: Guard) -> Move:
    """End a turn that was not used. ``waiter`` has the lines to stand in."""
    back = changes.renewed(waiter, turn="", handed=False)
    done = [*changes.restated(woken, back), *changes.turn_ended(woken), changes.counted(back)]
    done.append(changes.due(back, changes.stay_seconds(back, time()) if back.lines else 0))
    return Move(Batch([changes.is_unchanged(woken), *guards], done), woken, back)


def reversal(move: Move, stamp: int) -> Move:
    """For a move whose message could not be published. The sweep tries again.

    It may have gone out all the same, so it counts as a miss.
    """
    assert move.before
    assert move.after
    before = move.before.stamped(stamp)
    return return_to_line(move.after.stamped(stamp), before._replace(misses=before.misses or 1))


def setting_aside(line: Name, row: Row) -> Move:
    kept = Put(Name(line.key, state.ASIDE), row.id, row.owner, row.data, row.at, "zero")
    batch = Batch([Has(line, row.id, row.owner)], [Delete(line, row.id), kept])
    return Move(
        batch, problem=f"Entry {row.id} on key {line.key!r} is kept aside: it can't be read"
    )
