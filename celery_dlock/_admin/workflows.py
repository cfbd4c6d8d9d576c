"""An exclusive workflow holds its key with many leases. To an operator it is one holder."""

from collections.abc import Sequence
from dataclasses import replace

from celery_dlock._admin.facts import stored_with
from celery_dlock._core.holders import holder_of, info_of
from celery_dlock._holder import Holder
from celery_dlock.backends import Tenure


def workflow_of(tenure: Tenure) -> str | None:
    """The id of the workflow that this lease is part of, if it is."""
    return info_of(tenure).get("id") if "workflow" in stored_with(tenure) else None


def as_holders(tenures: Sequence[Tenure]) -> list[tuple[Tenure, Holder]]:
    """Each holder, with its oldest lease."""
    found: dict[str, tuple[Tenure, Holder]] = {}
    for tenure in tenures:
        who = workflow_of(tenure) or tenure.owner
        first, holder = found.get(who) or (tenure, holder_of(tenure))
        found[who] = first, replace(holder, expires_in=max(holder.expires_in, tenure.remaining))
    return list(found.values())


def running_steps(tenures: Sequence[Tenure]) -> list[Holder]:
    steps = ((tenure, stored_with(tenure)) for tenure in tenures)
    return [
        replace(holder_of(tenure), task_name=str(info["step"]), task_id=str(info.get("step_id")))
        for tenure, info in steps
        if "step" in info
    ]
