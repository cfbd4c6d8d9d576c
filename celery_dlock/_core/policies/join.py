from celery_dlock._core.decisions import Decision, Wait
from celery_dlock._core.header import Header
from celery_dlock._core.policies.base import Policy


class JoinPolicy(Policy):
    """The call is parked, and ends with the value or the exception of the run that it met."""

    name = "join"
    waits = parks = joins = True

    def on_conflict(self, header: Header) -> Decision:
        return Wait(header, park=True)

    def objection(self, *, limit: int, several_keys: bool) -> str:
        return 'it needs lock_limit=1. Use "queue"' if limit > 1 else ""
