"""What a delivery has in the lines that it waited in: its entries, and its turn."""

from collections.abc import Sequence

from celery import states

from celery_dlock._celery.calls.common import Execution
from celery_dlock._celery.calls.waiting import Waiting
from celery_dlock._core.header import Header
from celery_dlock._core.needs import Need
from celery_dlock._runtime import runtime
from celery_dlock._waitlist.dispatch import Reason
from celery_dlock.backends import Name


def remove_entries(execution: Execution) -> None:
    """Those of a woken message, in case the process that woke it is slow or dead."""
    header = execution.call.header
    if header.entry and execution.store.can_park:
        execution.store.line.dispatcher.remove(_waited_for(execution, header), header.entry)


def on_arrival(execution: Execution) -> Header:
    """The header that is returned says so if the call was superseded or revoked meanwhile."""
    call, header, line = execution.call, execution.call.header, execution.store.line
    if not header.entry:
        return header
    remove_entries(execution)
    coalesces = call.options.policy.coalesces and execution.store.can_park
    if coalesces and header.reason == "turn":
        info = Waiting(execution).info(_waited_for(execution, header))
        if line.is_superseded(info):
            header = header._replace(reason="superseded")
    # Workers keep revocations in memory, so one that started later may not know of this one.
    unheard = header.since < runtime.started
    if unheard and execution.locking.results.state(header.id) == states.REVOKED:
        header = header._replace(reason="revoked")
    return header


def pass_on(
    execution: Execution,
    header: Header,
    freed: set[Name],
    *,
    unless: Sequence[Need] = (),
    has_left: bool = False,
) -> None:
    """Let the next waiters have what was kept for this call, and the keys that it has ``freed``."""
    line, kept = execution.store.line, {need.name for need in unless}
    needs = [n for n in _waited_for(execution, header) if n.has_turns and n.name not in kept]
    # Once only, or a steady stream of calls would supersede each other and none would run.
    reason: Reason = "last_call" if header.reason == "superseded" else "turn"
    to_wake = freed - kept
    freed.clear()
    if header.turn:
        to_wake -= line.pass_turn(needs, header.turn, reason)
    elif has_left:  # An ordered call may have been at the front without a turn.
        to_wake |= {need.name for need in needs if need.stays}
    for name in sorted(to_wake):
        line.wake(name, reason)


def _waited_for(execution: Execution, header: Header) -> Sequence[Need]:
    return header.needs or [Need(execution.call.key)]
