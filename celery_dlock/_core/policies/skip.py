from celery_dlock._core.decisions import Decision, Skip
from celery_dlock._core.header import Header
from celery_dlock._core.policies.base import Policy


class SkipPolicy(Policy):
    """The call ends as REVOKED, or with ``skip_result``."""

    name = "skip"
    skips = True

    def on_conflict(self, header: Header) -> Decision:
        return Skip(header)
