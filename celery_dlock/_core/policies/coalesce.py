from celery_dlock._core.decisions import Decision, Wait
from celery_dlock._core.header import Header
from celery_dlock._core.policies.base import Policy


class CoalescePolicy(Policy):
    """The call is parked, and is skipped if a later call of its task comes to wait too."""

    name = "coalesce"
    waits = parks = skips = coalesces = True

    def on_conflict(self, header: Header) -> Decision:
        return Wait(header, park=True)

    def objection(self, *, limit: int, several_keys: bool) -> str:
        if several_keys:
            return 'it takes one key only. Use "queue"'
        return 'it needs lock_limit=1. Use "queue"' if limit > 1 else ""
