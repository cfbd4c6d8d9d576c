"""What a step's message says about the exclusive workflows that it is part of."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from celery_dlock._base.values import count, seconds
from celery_dlock._keys.limits import LARGEST_LIMIT, check_key
from celery_dlock.errors import ConfigurationError

#: The task that acquires the key and starts the workflow.
ENTRY = "celery_dlock.exclusive"
#: A step is sent under this task name, so a worker that can't check the key can't run it either.
STEP = "celery_dlock.step"
HEADER = "dlock_workflow"
_FORMAT = 1


class Workflow(NamedTuple):
    """One run of a workflow, from when it has its key."""

    key: str
    #: The owner of the entry's lease. The owner of each later lease ends with it.
    id: str
    #: The id of the entry, which the last step inherits.
    task_id: str
    fence: int
    max_idle: float
    #: The TTL of a running step's lease.
    ttl: float
    #: Unix time at which the key was acquired.
    since: float
    #: How many workflows may hold the key.
    limit: int = 1
    #: Its leases are `JointLeases`.
    is_joint: bool = False


class StepHeader(NamedTuple):
    task_name: str
    task_id: str
    #: Tells this message from the others with its task id, such as retries.
    token: str
    #: Outermost first.
    workflows: tuple[Workflow, ...]

    @classmethod
    def read(cls, headers: Mapping[str, object]) -> "StepHeader | None":
        """``None`` if there is none, if it is damaged, or if it was copied from another call."""
        if HEADER not in headers:
            return None
        try:
            stored = json.loads(str(headers[HEADER]))
            if stored["v"] != _FORMAT or stored["id"] != str(headers.get("id")):
                return None
            workflows = tuple(_read_workflow(**each) for each in stored["workflows"])
            return cls(str(stored["task"]), stored["id"], str(stored["token"]), workflows)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, ConfigurationError):
            return None

    def as_stored(self) -> str:
        """Text, since brokers differ in the numbers and lists that a header can have."""
        call = {"task": self.task_name, "id": self.task_id, "token": self.token}
        return json.dumps(
            {"v": _FORMAT, **call, "workflows": [w._asdict() for w in self.workflows]}
        )


@lru_cache(maxsize=64, typed=True)
def _read_workflow(**stored: str) -> Workflow:
    return Workflow(
        key=check_key(stored["key"]),
        id=check_key(stored["id"]),
        task_id=str(stored["task_id"]),
        fence=int(stored["fence"]),
        max_idle=seconds("max_idle", stored["max_idle"], least=0.1),
        ttl=seconds("ttl", stored["ttl"], least=0.1),
        since=float(stored["since"]),
        limit=count("limit", stored.get("limit", 1), least=1, most=LARGEST_LIMIT),
        is_joint=bool(stored.get("is_joint")),
    )
