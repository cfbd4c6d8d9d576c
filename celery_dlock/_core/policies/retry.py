from celery_dlock._core.decisions import Decision, Wait
from celery_dlock._core.header import Header
from celery_dlock._core.policies.base import Policy


class RetryPolicy(Policy):
    """The call goes back to the broker, and tries again after a pause."""

    name = "retry"
    waits = True

    def on_conflict(self, header: Header) -> Decision:
        return Wait(header)
