"""How a workflow holds its key from its first task to its last, in either kind of store.

The key is held while a step runs or a message is listed. A step lists what it sends before it
leaves, so there is no gap. A running step's lease is short, and ends soon after its worker dies.
Listed messages keep the key for ``max_idle`` after the last work, or after they are due.
"""

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from celery_dlock._base.values import LONGEST
from celery_dlock._celery.workflow.header import ENTRY, Workflow
from celery_dlock._core.events import Event
from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import digest, token
from celery_dlock._leases.lease import HeldLease
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim, Name

#: A message stays listed for this much longer than ``max_idle``. Then it counts as lost.
LISTED = 7 * 86400.0
#: For how long the renewer repeats the unlisting of a message, if the store is away.
LONGEST_REPEAT = 3600.0
RUNNING, QUEUED = "running", "queued"


def message_name(due: float = 0.0) -> str:
    """``due`` is rounded up by a second, or an eighth of the wait, so that many share a lease."""
    if (wait := due - time.time()) <= 0:
        return token()
    step = 2 ** int(math.log2(max(wait / 8, 1)))
    return f"{token()}.due{math.ceil(due / step) * step}"


def due_of(name: str) -> int:
    """Unix time, from a message's name or a queued lease's owner. 0 if it has no countdown."""
    found = re.search(r"\.due([0-9]{1,12})\b", name)
    return int(found[1]) if found else 0


def after_countdown(name: str, seconds: float) -> float:
    return min(max(due_of(name) - time.time(), 0) + seconds, LONGEST)


class WorkflowLeases(ABC):
    #: How many messages one request can list.
    most_listed = 1

    def __init__(self, store: Store, workflow: Workflow, *, is_work: bool = True) -> None:
        """What is no work keeps the key while it runs, but does not start ``max_idle`` anew."""
        self.store, self.workflow, self._is_work = store, workflow, is_work
        self._name = Name(workflow.key)

    def owner_of(self, run: str) -> str:
        """The owner of the lease of one run of a step."""
        return f"{RUNNING}.{run}.{self.workflow.id}"

    @abstractmethod
    def take_over(self, entry: Claim) -> bool:
        """From the entry's lease. Returns false if that has ended."""

    @abstractmethod
    def enter(self, run: str, step: Caller, worker: str | None, message: str = "") -> bool:
        """Acquire a step's lease, and unlist ``message``. Returns false if the key is lost."""

    @abstractmethod
    def renew(self, run: str) -> object:
        """Renew this run's lease, if it has one, and what keeps the key for the messages."""

    @abstractmethod
    def confirm(self, run: str) -> bool:
        """The run's lease has been renewed. Returns whether the workflow still has its key."""

    @abstractmethod
    def is_running(self, run: str) -> bool: ...

    @abstractmethod
    def has_others_running(self) -> bool: ...

    @abstractmethod
    def list_messages(self, messages: Sequence[str]) -> None:
        """Before they are sent, by a step that has its lease."""

    @abstractmethod
    def give_up_message(self, message: str) -> None:
        """It will not run, so no step can unlist it."""

    @abstractmethod
    def leave(self, run: str, held: HeldLease | None, messages: Sequence[str]) -> None:
        """Unlist the messages and release the step's lease, later if the store is away."""

    @abstractmethod
    def end_run(self, run: str) -> object:
        """Release the lease of a run in which no body runs any more."""

    def _info(self, kind: str, **facts: object) -> str:
        return Caller(ENTRY, self.workflow.task_id).info(workflow=kind, **facts)

    def _facts(self, step: Caller, worker: str | None) -> dict[str, object]:
        ttl = round(self.workflow.ttl * 1000)
        return {"step": step.task_name, "step_id": step.task_id, "worker": worker, "ttl": ttl}

    def _side_record(self, which: str) -> Name:
        return Name(self.workflow.key, f"workflow.{digest(self.workflow.id)}.{which}")

    def _report_release(self) -> None:
        key, held = self.workflow.key, max(time.time() - self.workflow.since, 0)
        self.store.events.emit(Event("released", key, ENTRY, self.workflow.task_id, held))
