"""What is to happen in a run, and the record of what did."""

import math
from dataclasses import dataclass, field

from tests.simulation.tasks import KINDS


@dataclass(slots=True, eq=False)
class Call:
    kind_name: str
    #: When it is sent.
    at: float = 0.0
    a: str = "x"
    b: str = "y"
    seconds: float = 0.01
    #: The countdown of each of its retries.
    retries: tuple = ()
    fails: bool = False
    revoked_at: float = math.inf
    priority: int = 0
    #: How long its body takes to stop once it is interrupted.
    cleanup: float = 0.01
    #: The length of its list, under ``lock_collect``.
    size: int = 2
    #: A run that retries has done half of its items, and gives the retry the rest.
    halves: bool = False
    id: str = ""

    #: When `delay` was called, and when it returned. It never does if it fails.
    sending: float = math.inf
    sent: float = math.inf
    #: When its sender read the store's clock, or else when `delay` was called.
    dated: float = math.inf
    has_read_the_clock: bool = False
    #: The id of the pending call that `delay` gave instead.
    stand_in: str = ""
    #: When the store first kept it as a waiter.
    parked: float = math.inf
    #: When the store first let its message out again.
    woken: float = math.inf
    state: str = "PENDING"
    #: An exception, or the id of the call that ran.
    result: object = None
    #: The Unix time at which that was stored.
    stored: float = 0.0
    visits: list = field(default_factory=list)
    #: The faults that struck a thread which was working on it, and that may excuse something.
    faults: list = field(default_factory=list)

    @property
    def kind(self):
        return KINDS[self.kind_name]

    @property
    def items(self):
        return [f"{self.id}.{number}" for number in range(self.size)]

    @property
    def args(self):
        return (self.a, self.b, self.items) if self.kind.policy == "collect" else (self.a, self.b)

    @property
    def holds(self):
        names = {"a": self.a, "b": self.b, "own": f"{self.kind_name}:{self.a}"}
        return {names.get(key, key): limit for key, limit in self.kind.holds.items()}

    @property
    def needs(self):
        return {*self.holds, *self.kind.rates}

    @property
    def runs(self):
        return [visit for visit in self.visits if visit.start is not None]

    def __str__(self):
        return f"{self.id} ({self.kind_name} {self.a} {self.b})"


def stream(kind, count, gap, **terms):
    return [Call(kind, n * gap, **terms) for n in range(count)]


@dataclass(slots=True, eq=False)
class Visit:
    """One thread's work on a call: a delivery, or a local call. It is a run if the body started."""

    call: Call
    process: object
    arrived: float
    #: `None` for a local call.
    trip: object = None
    attempt: int = 0
    left: float = math.inf
    #: The state that it stored.
    state: str = ""
    crashed: bool = False
    #: A request of its own to the store has failed.
    missed_the_store: bool = False

    #: When it asked for its leases, or arrived with them. And when its body started and ended.
    asked: float = math.inf
    start: float | None = None
    end: float = math.inf
    fences: dict | None = None
    #: What can interrupt its body, and when that did.
    watch: object = None
    interrupted: float = math.inf
    #: The arguments that its body got, and the items that this has dealt with for good.
    b: str = ""
    items: list | tuple = ()
    done: list | tuple = ()

    @property
    def was_stalled(self):
        """Its process was frozen or cut off, so its leases may have expired."""
        return self.process.was_stalled(min(self.asked, self.left), min(self.end, self.left))

    @property
    def was_troubled(self):
        """It may have left a lease behind."""
        is_stalled = self.process.was_stalled(self.arrived, self.left)
        return self.crashed or self.missed_the_store or is_stalled

    @property
    def woken(self):
        """When the store let its message out, if that has waited there."""
        return self.trip and self.trip.woken

    def cut_short(self, now):
        self.crashed, self.left, self.end = True, now, min(self.end, now)

    def __str__(self):
        return f"{self.call} on {self.process.name} at {self.start or self.arrived:.4f}"


@dataclass(slots=True)
class Pause:
    key: str
    at: float
    seconds: float
    #: `resume` is called this long after it, if at all.
    resumed_after: float | None = None
    #: The time for which it was certainly in force.
    since: float = math.inf
    until: float = math.inf


@dataclass(slots=True)
class Override:
    """`set_limit`, and then its end. The value of a rate is in starts a second."""

    key: str
    at: float
    value: float
    seconds: float
    #: The time for which it was certainly in force, and that for which it may have been.
    since: float = math.inf
    until: float = math.inf
    earliest: float = math.inf
    latest: float = math.inf


@dataclass
class Case:
    calls: list
    pauses: list = field(default_factory=list)
    overrides: list = field(default_factory=list)
    workers: int = 2
    slots: int = 1
    sweeps: bool = True
    wake_ups: bool = True
    #: Its workers have child processes, and not threads.
    prefork: bool = False
    #: A worker starts the calls that it wakes.
    direct: bool = False
    #: A sender can tell from the store that workers read its broker.
    announced: bool = True
    #: The seconds that a request to the store takes, there and back.
    distance: float = 0.0
    #: The least and the most time that a message spends in the broker.
    transit: tuple = (0.0, 0.0)
