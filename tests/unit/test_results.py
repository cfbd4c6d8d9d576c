"""What a worker makes of a stored state."""

import pytest
from celery.exceptions import TaskRevokedError

from celery_dlock import TaskSkipped
from celery_dlock._celery.results import Results
from tests.unit.helpers import define


@pytest.mark.parametrize(
    ("error", "is_revoked"), [(TaskRevokedError("revoked"), True), (TaskSkipped("held"), False)]
)
def test_a_copy_of_a_skipped_call_is_not_taken_for_a_revoked_one(app, error, is_revoked):
    task = define(app)
    task.backend.store_result("id", error, "REVOKED")
    assert Results(task).is_revoked("id") is is_revoked
