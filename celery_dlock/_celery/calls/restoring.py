"""Puts back a final state that another delivery of the same message has overwritten.

Two copies may not know of each other. One is refused, the other ends, and then the first stores
RETRY. Celery's backends keep only SUCCESS from that. The first then finds the done marker, which
says how the other has ended.
"""

from celery import states

from celery_dlock._celery.calls.common import ERRORS, Execution
from celery_dlock._conditions.base import Cancelled
from celery_dlock._core import markers
from celery_dlock._core.holders import Busy
from celery_dlock.errors import DlockError, TaskSkipped


def outcome_of(execution: Execution, error: Exception) -> str:
    """For a body that has raised."""
    if isinstance(error, Cancelled):
        return "cancelled"
    return "failed" if execution.locking.results.is_final(error) else ""


def restore_state(execution: Execution, busy: Busy) -> None:
    outcome, results = markers.outcome_in(busy.markers), execution.locking.results
    if not outcome or results.state(execution.call.header.id) != states.RETRY:
        return
    reason = f"another delivery of this message has ended ({outcome}), and its error is lost"
    error = ERRORS[outcome](reason, busy.key) if outcome in ERRORS else DlockError(reason)
    state = states.REVOKED if isinstance(error, TaskSkipped) else states.FAILURE
    results.store_again(execution.request, error, state)
