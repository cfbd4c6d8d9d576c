"""What a condition is told, and when. A condition knows neither Celery nor any other condition."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from celery_dlock._core.call import Call
from celery_dlock._core.header import Header
from celery_dlock._core.holders import Busy
from celery_dlock._core.options import Options
from celery_dlock._keys.maker import Args, Kwargs
from celery_dlock._leases.lease import Lease
from celery_dlock._process.store import Store

#: Sends the call, and returns what ``apply_async`` is to return.
Send = Callable[[], object]
Body = Callable[[], object]


class Results(Protocol):
    """One task's result backend, and how its messages are delivered."""

    def of(self, task_id: str) -> object:
        """The call's ``AsyncResult``."""

    @property
    def acks_late(self) -> bool:
        """Whether a call is delivered again if its worker dies during the body."""

    @property
    def marker_lifetime(self) -> float:
        """Longer than the broker can keep a copy of a message back."""

    @property
    def are_ignored(self) -> bool:
        """The task's own ``ignore_result``."""

    def has_ended(self, task_id: str) -> bool: ...

    def ended_at(self, task_id: str) -> float:
        """Unix time. Infinite if that is not known."""

    def why_not_shared(self, across_processes: bool) -> str:
        """Why one call can't read what another has stored, with the remedy. Empty if it can."""

    def is_final(self, error: Exception) -> bool:
        """Whether a body that raises this has failed, as opposed to being retried or ignored."""

    def store_shared(self, id: str, result: object, *, failed: bool) -> bool:
        """Store a value or an exception under an id that is no call's. False if that fails."""

    def read_shared(self, id: str) -> Body | None:
        """A function that returns that value or raises that exception, if it can be read."""


class SharedResult(NamedTuple):
    #: Stands in for the call's own body.
    body: Body
    #: The call that ran.
    task_id: str | None


class Cancelled(Exception):
    """From `Condition.around_body`: the body was stopped for another call."""

    def __init__(self, busy: Busy) -> None:
        self.busy = busy


class Timing(NamedTuple):
    """Seconds from now."""

    due: float
    expires: float


class Parcel(NamedTuple):
    """A message, as it would be parked."""

    packed: bytes
    #: That of its body, in bytes.
    size: int
    #: Empty if it goes to an exchange.
    queue: str
    attempt: tuple[int, int]
    #: Seconds for which the broker would hold it back.
    delay: float = 0.0
    #: The broker would drop it if it has lately had a message with this id.
    deduplication_id: str = ""
    #: The same for each message of one tick of beat.
    tick: str = ""


class Outgoing(Protocol):
    """A call that is about to be sent."""

    task_name: str
    options: Options
    args: Args
    kwargs: Kwargs
    #: The other arguments of ``apply_async``.
    celery_options: dict[str, Any]
    #: It is sent with the header that is here by then.
    header: Header
    #: The caller gave a task id, as Celery does for a retry and for a step of a workflow.
    has_id: bool
    #: The caller gave ``on_conflict``.
    has_policy: bool
    #: If set, it is offered the message as it would be parked. Unless it returns true, the message
    #: is published as usual.
    intercept: Callable[[Parcel], bool] | None

    @property
    def broker(self) -> str:
        """The broker's name, as a waitlist entry has it."""

    @property
    def earlier(self) -> Header:
        """The header of the attempt that this one retries or replaces. Otherwise an empty one."""

    @property
    def keys(self) -> list[str]:
        """Empty if the arguments give no key. Then a worker fails the call."""

    @property
    def peers(self) -> str:
        """See `Call.peers`."""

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

    def check(self, across_processes: bool) -> None:
        """Where the task is to run. Raise `ConfigurationError` if it can't work there."""

    def when_sent(self, call: Outgoing, send: Send) -> object:
        """In the sender. Return what ``send`` returns, or something else to send nothing."""
        return send()

    def when_arrived(self, call: Call, store: Store) -> Call:
        """Before it tries its keys, and again after each wait. Return it, with what it needs."""
        return call

    def when_waiting(self, call: Call, store: Store, timing: Timing) -> None:
        """The call leaves its worker to wait, and will be at a worker again when it is due."""

    def when_parked(self, call: Call, store: Store) -> None:
        """The call is in line."""

    def shared_result(self, call: Call, store: Store, busy: Busy) -> SharedResult | None:
        """A call that `Call.joins` could not start. Return what it is to end with instead."""
        return None

    def may_try(self, call: Call, store: Store) -> Busy | None:
        """Before each attempt. If it returns a refusal, the store is not asked."""
        return None

    def may_start(self, call: Call, store: Store) -> Busy | None:
        """The call has its leases. Return what it still lacks, and it releases them and waits."""
        return None

    def before_starting(self, call: Call, store: Store) -> None:
        """No condition has objected. `BackendUnavailable` still makes the call wait."""

    def around_body(self, call: Call, store: Store, lease: Lease, body: Body) -> object:
        """Return what ``body`` returns. The lease is released after this."""
        return body()

    def after_running(self, call: Call, store: Store) -> None:
        """The body has ended, and its leases are released."""

    def when_refused(self, call: Call, store: Store) -> None:
        """The call will not run: it was skipped, refused or revoked, has expired or has joined."""

    def when_done(self, call: Call, store: Store) -> None:
        """No delivery of this message will run any more, whether or not one has."""
