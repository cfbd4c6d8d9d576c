"""The tests that every store must pass. Needs pytest.

Subclass `BackendSuite` in a test module, and give it a ``url`` fixture for a running server.
For a `StepBackend`, subclass `StepSuite` too.
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{x}" for x in ("_leases", "_steps")))

from celery_dlock.backends.suite._leases import BackendSuite  # noqa: E402 (after the rewriting)
from celery_dlock.backends.suite._steps import StepSuite  # noqa: E402

__all__ = ["BackendSuite", "StepSuite"]
