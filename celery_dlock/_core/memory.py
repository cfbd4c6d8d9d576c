"""The memory of a run that has succeeded, which ``lock_remember`` keeps under the run's key.

It is a family of records of its own, so nothing that looks for holders or waiters passes over it.
"""

from celery_dlock.backends import Name

FACET = "memory"
#: The id of its one row. The row's owner is that of the run's lease.
RUN = "run"


def name_of(key: str) -> Name:
    return Name(key, FACET)
