from abc import ABC, abstractmethod

from celery_dlock._core.decisions import Decision
from celery_dlock._core.header import Header


class Policy(ABC):
    """One value of ``on_conflict``."""

    name: str
    #: A call that finds its key held waits for it.
    waits = False
    #: It waits in line, so the store needs a waitlist.
    parks = False
    #: A call can end as skipped, so ``skip_result`` has a meaning.
    skips = False
    #: Of one task's calls that wait for a key, only the one sent last stays.
    coalesces = False
    #: That call also interrupts the one that runs.
    cancels = False
    #: A call that meets a run ends with that run's result.
    joins = False

    @abstractmethod
    def on_conflict(self, header: Header) -> Decision:
        """What happens to a call that finds its key held."""

    def objection(self, *, limit: int, several_keys: bool) -> str:
        """Why a task with these options can't have this policy. Empty if it can."""
        return ""
