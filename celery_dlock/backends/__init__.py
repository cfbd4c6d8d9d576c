"""Where leases and waitlists are stored. These names are for those who add a store."""

from celery_dlock.backends._contract import (
    Answer,
    Backend,
    Capabilities,
    Claim,
    Name,
    Released,
    Tenure,
)
from celery_dlock.backends._registry import open_backend
from celery_dlock.backends._stepping import StepBackend
from celery_dlock.backends._swap import Cell, SwapBackend

__all__ = [
    "Answer",
    "Backend",
    "Capabilities",
    "Cell",
    "Claim",
    "Name",
    "Released",
    "StepBackend",
    "SwapBackend",
    "Tenure",
    "open_backend",
]
