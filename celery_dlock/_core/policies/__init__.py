"""The values of ``on_conflict``. A new one is a module here and an item in `POLICIES`."""

from celery_dlock._base.values import wrong
from celery_dlock._core.policies.base import Policy
from celery_dlock._core.policies.cancel import CancelPolicy
from celery_dlock._core.policies.coalesce import CoalescePolicy
from celery_dlock._core.policies.fail import RaisePolicy
from celery_dlock._core.policies.join import JoinPolicy
from celery_dlock._core.policies.queue import QueuePolicy
from celery_dlock._core.policies.retry import RetryPolicy
from celery_dlock._core.policies.skip import SkipPolicy

__all__ = ["POLICIES", "Policy", "policy_named"]

POLICIES = (
    SkipPolicy(),
    RaisePolicy(),
    RetryPolicy(),
    QueuePolicy(),
    CoalescePolicy(),
    CancelPolicy(),
    JoinPolicy(),
)


def policy_named(name: object) -> Policy:
    for policy in POLICIES:
        if isinstance(name, str) and name.strip().lower() == policy.name:
            return policy
    known = ", ".join(repr(policy.name) for policy in POLICIES)
    raise wrong("on_conflict", name, f"use one of {known}")
