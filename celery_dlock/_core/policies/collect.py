from celery_dlock._core.policies.coalesce import CoalescePolicy


class CollectPolicy(CoalescePolicy):
    """What ``"coalesce"`` is under ``lock_collect``. Every call keeps its place in line."""

    skips = coalesces = False
