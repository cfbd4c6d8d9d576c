"""What a condition is told, and when. A condition knows neither Celery nor any other condition."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._core.options import Options
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._store import Store

#: Sends the call, and returns what ``apply_async`` is to return.
Send = Callable[[], object]


class Results(Protocol):
    """One task's result backend."""

    def of(self, task_id: str) -> object:
        """The call's ``AsyncResult``."""

    def has_ended(self, task_id: str) -> bool: ...

    def ended_at(self, task_id: str) -> float:
        """Unix time. Infinite if that is not known."""


class Timing(NamedTuple):
    """Seconds from now."""

    due: float
    expires: float


class Outgoing(Protocol):
    """A call that is about to be sent."""

    task_name: str
    options: Options
    args: Args
    kwargs: Kwargs
    #: The other arguments of ``apply_async``.
    celery_options: Mapping[str, object]
    #: It is sent with the header that is here by then.
    header: Header
    #: The caller gave a task id, as Celery does for a retry and for a step of a workflow.
    has_id: bool
    #: The caller gave ``on_conflict``.
    has_policy: bool

    @property
    def keys(self) -> list[str]:
        """Empty if the arguments give no key. Then a worker fails the call."""

    @property
    def store(self) -> Store: ...

    @property
    def timing(self) -> Timing: ...

    @property
    def is_eager(self) -> bool: ...


class Condition:
    """Each task has its own instance of each condition that applies to it."""

    def __init__(self, results: Results) -> None:
        self.results = results

    @staticmethod
    def applies(options: Options) -> bool:
        return True

    def when_sent(self, call: Outgoing, send: Send) -> object:
        """In the sender. Return what ``send`` returns, or something else to send nothing."""
        return send()

    def when_waiting(self, call: Call, store: Store, timing: Timing) -> None:
        """The call leaves its worker to wait, and will be at a worker again when it is due."""

    def before_starting(self, call: Call, store: Store) -> None:
        """The call has its keys. `BackendUnavailable` releases them, and makes it wait."""

    def when_ended(self, call: Call, store: Store) -> None:
        """The call will not run: it was skipped, refused, revoked or has expired."""
