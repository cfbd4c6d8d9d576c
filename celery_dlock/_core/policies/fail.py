from celery_dlock._core.decisions import Decision, Fail
from celery_dlock._core.header import Header
from celery_dlock._core.policies.base import Policy


class RaisePolicy(Policy):
    """The call fails with `DuplicateTask`."""

    name = "raise"

    def on_conflict(self, header: Header) -> Decision:
        return Fail(header, "raised")
