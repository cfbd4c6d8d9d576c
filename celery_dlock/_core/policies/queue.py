from celery_dlock._core.decisions import Decision, Wait
from celery_dlock._core.header import Header
from celery_dlock._core.policies.base import Policy


class QueuePolicy(Policy):
    """The call is parked until its turn."""

    name = "queue"
    waits = parks = True

    def on_conflict(self, header: Header) -> Decision:
        return Wait(header, park=True)
