"""A journal's lines, sorted into calls, tasks, deliveries, runs and faults."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from tests.faults.terms import KINDS, Kind


class Fault(NamedTuple):
    kind: str
    #: A worker or a sender. ``None`` for the store or the broker.
    victim: str | None
    since: float
    until: float
    child: int | None

    def __str__(self):
        return f"{self.kind}{f' of {self.victim}' if self.victim else ''} at {self.since:.3f}"


class Put(NamedTuple):
    """The broker took a message, or was given one back."""

    at: float
    attempt: int
    tag: str
    restored: bool


@dataclass(eq=False)
class Call:
    sender: str
    at: float
    #: For each: its id, if the sender chose one, its kind's name and its keys.
    links: list
    answered: float = inf
    #: The id that the caller got. ``None`` too if the call raised.
    answer: str | None = None
    #: The id that the library gave it, if the sender chose none.
    chosen: str | None = None


@dataclass(eq=False)
class Task:
    """All that has one task id."""

    id: str
    name: str
    keys: list[str]
    call: Call
    #: The link before it in a chain.
    parent: "Task | None" = None
    state: str = "PENDING"
    error: str | None = None
    #: The delivery whose run gave it its result.
    value: str | None = None
    #: How many turns it had come too late for.
    misses: int = 0
    #: When each parking began and ended, and when each wake-up began.
    parks: list = field(default_factory=list)
    wakes: dict[str, float] = field(default_factory=dict)
    #: For each of its messages that has tried to park, when it first did.
    entries: dict[str, float] = field(default_factory=dict)
    puts: list[Put] = field(default_factory=list)
    #: The time and the attempt of each publishing that raised.
    failed_puts: list = field(default_factory=list)
    deliveries: list["Delivery"] = field(default_factory=list)
    #: The runs that were given its item.
    collected_by: list["Run"] = field(default_factory=list)

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    @property
    def outcome(self):
        return f"{self.state}/{self.error}" if self.error else self.state

    @property
    def arrived(self):
        """When a worker's pool first took it up."""
        return min((delivery.began for delivery in self.deliveries), default=inf)

    @property
    def runs(self):
        return [delivery.run for delivery in self.deliveries if delivery.run]

    @property
    def handlers(self):
        """Its deliveries, and those that have run for its item."""
        return [*self.deliveries, *(run.delivery for run in self.collected_by)]

    def __str__(self):
        return f"{self.name}[{self.id}]"


@dataclass(eq=False)
class Delivery:
    """A message's stay in one worker. What never happened did so at infinity."""

    id: str
    task: Task
    attempt: int
    tag: str
    worker: str
    fetched: float
    #: Its header says that there may be copies, so it has to leave a done marker.
    copied: bool
    #: The worker that woke it has started it, without the broker.
    direct: bool
    child: int | None = None
    began: float = inf
    done: float = inf
    acked: float = inf
    #: When it asked for its keys, and was not told that they were busy.
    asks: list[float] = field(default_factory=list)
    run: "Run | None" = None


@dataclass(eq=False)
class Run:
    """A body. It held its lease from before ``start``, and let go after ``last_seen``."""

    delivery: Delivery
    fences: dict[str, int]
    start: float
    last_seen: float = -inf
    #: When its lease last said that it was not lost.
    assured: float = -inf
    told: bool = False
    ended: bool = False
    #: It ended by raising, as it was meant to.
    failed: bool = False
    #: Under ``lock_collect``, the calls whose items it was given.
    items: list[Task] = field(default_factory=list)
    #: If it had waited: when the store confirmed that it knew of this start.
    reported: float = inf
    #: The keys whose counters turned it away.
    refused: list[str] = field(default_factory=list)

    @property
    def holds_on(self):
        return self.delivery.task.kind.min_hold > 0

    def __str__(self):
        return f"{self.delivery.task} on {self.delivery.worker} at {self.start:.3f}"


class History:
    def __init__(self, lines):
        self.calls, self.tasks, self.faults, self.runs = [], {}, [], []
        self.deliveries, self.pauses, self.backlogs = {}, [], []
        self._calling, self._unacked = {}, defaultdict(list)
        for line in sorted(lines, key=lambda line: line["at"]):
            if line["event"] != "ready":
                getattr(self, f"_on_{line['event']}")(line)

    @property
    def deduplicated(self):
        """The calls that were given another call's id."""
        answered = (call for call in self.calls if call.answer)
        return [x for x in answered if getattr(self.tasks.get(x.answer), "call", None) is not x]

    def runs_by_key(self):
        found = defaultdict(list)
        for run in self.runs:
            for key in run.fences:
                found[key].append(run)
        return found

    def faults_on(self, victim, kinds, since, until):
        """The faults of these kinds that touched it in that time, directly or through a server."""
        return [
            fault
            for fault in self.faults
            if fault.kind in kinds and fault.victim in (victim, None)
            if fault.since <= until and since <= fault.until
        ]

    def _on_terms(self, line):
        self.parking, self.mark_lifetime = line["parking"], line["mark_lifetime"]
        self.store, self.broker = line["store"], line["broker"]
        #: Seconds by which a lease may outlast its time.
        self.lag = 2 if self.store == "consul" else 0

    def _on_calm(self, line):
        self.calm = line["at"]

    def _on_final(self, line):
        self.counters, self.leftovers = line["counters"], line["leftovers"]
        for task in self.tasks.values():
            task.state, task.error = line["states"].get(task.id, (task.state, None))
            task.value = line["values"].get(task.id)

    def _on_fault(self, line):
        facts = line["kind"], line["victim"], line["since"], line["at"], line.get("child")
        self.faults.append(Fault(*facts))

    def _on_call(self, line):
        call = self._calling[line["who"]] = Call(line["who"], line["at"], line["links"])
        self.calls.append(call)
        parent = None
        for id, name, keys in call.links:
            if id:
                parent = self.tasks[id] = Task(id, name, keys, call, parent)

    def _on_answer(self, line):
        call = self._calling[line["who"]]
        call.answered, call.answer = line["at"], line["id"]
        # Celery's signal also comes for a call that is then de-duplicated, and is never a task.
        own = self.tasks.get(call.chosen)
        if own and call.answer not in (own.id, None) and not (own.puts or own.deliveries):
            del self.tasks[own.id]

    def _on_publish(self, line):
        """The id that the library chose for the call that this sender is making."""
        call = self._calling[line["who"]]
        id, name, keys = call.links[0]
        if not id:
            call.chosen = line["id"]
            self.tasks.setdefault(call.chosen, Task(call.chosen, name, keys, call))

    def _on_put(self, line):
        put = line["at"], line["attempt"], line["tag"], line["event"] == "restore"
        self.tasks[line["id"]].puts.append(Put(*put))

    _on_restore = _on_put

    def _on_put_failed(self, line):
        self.tasks[line["id"]].failed_puts.append((line["at"], line["attempt"]))

    def _on_park(self, line):
        self.tasks[line["id"]].parks.append((line["began"], line["at"]))

    def _on_wake(self, line):
        self.tasks[line["id"]].wakes[line.get("wake")] = line["at"]

    def _on_wake_called_off(self, line):
        del self.tasks[line["id"]].wakes[line["wake"]]

    def _on_start_reported(self, line):
        for run in self.tasks[line["id"]].runs:
            if (run.delivery.child, run.delivery.attempt) == (line["pid"], line["attempt"]):
                run.reported = min(run.reported, line["at"])

    def _on_parking(self, line):
        self.tasks[line["id"]].entries.setdefault(line["entry"], line["at"])

    def _on_backlog(self, line):
        self.backlogs.append((line["began"], line["at"], line["waiting"]))

    def _on_ask(self, line):
        self.deliveries[line["delivery"]].asks.append(line["at"])

    def _on_busy(self, line):
        self.deliveries[line["delivery"]].asks.pop()

    def _on_pause(self, line):
        self.pauses.append((line["key"], line["at"], line["until"]))

    def _on_fetch(self, line):
        task = self.tasks[line["id"]]
        task.misses = max(task.misses, line.get("misses", 0))
        facts = line["attempt"], line["tag"], line["who"], line["at"]
        delivery = Delivery(
            line["delivery"], task, *facts, line.get("copied", False), line.get("direct", False)
        )
        self.deliveries[line["delivery"]] = delivery
        task.deliveries.append(delivery)
        self._unacked[delivery.worker, delivery.tag].append(delivery)

    def _on_ack(self, line):
        for delivery in self._unacked.pop((line["who"], line["tag"]), ()):
            delivery.acked = line["at"]

    def _on_begin(self, line):
        delivery = self.deliveries[line["delivery"]]
        delivery.began, delivery.child = line["at"], line["pid"]

    def _on_done(self, line):
        self.deliveries[line["delivery"]].done = line["at"]

    def _on_start(self, line):
        delivery = self.deliveries[line["delivery"]]
        delivery.run = Run(delivery, line["fences"], line["at"])
        self.runs.append(delivery.run)
        for task in (self.tasks[id] for id in line.get("items", ())):
            delivery.run.items.append(task)
            task.collected_by.append(delivery.run)
        self._on_step(line)

    def _on_step(self, line):
        run = self.deliveries[line["delivery"]].run
        run.last_seen, run.told = line["at"], line["lost"]
        if not run.told:
            run.assured = line["at"]

    def _on_end(self, line):
        self._on_step(line)
        run = self.deliveries[line["delivery"]].run
        run.ended, run.refused, run.failed = True, line["refused"], line.get("fails", False)
