from celery_dlock._core.policies.coalesce import CoalescePolicy


class CancelPolicy(CoalescePolicy):
    """As ``"coalesce"``, and the running call is interrupted."""

    name = "cancel"
    cancels = True
