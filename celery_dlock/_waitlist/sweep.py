"""Does what a process that died would have done, and publishes the entries that are due."""

from celery_dlock._core.events import Event
from celery_dlock._core.ids import token
from celery_dlock._leases.environment import Environment
from celery_dlock._waitlist.dispatch import ASIDE, waitlist_of
from celery_dlock._waitlist.line import TIMER_HORIZON, Line
from celery_dlock._waitlist.needs import Lack, lack_of
from celery_dlock._waitlist.waiter import LONGEST_STAY, Waiter
from celery_dlock.backends import Claim, Name

SWEEP_INTERVAL = 1.0
#: How long a free key waits for the workers of another broker to wake their own message.
_PATIENCE = 10.0
_MOST_DUE = 200
_MOST_LINES = 2000


class Sweep:
    def __init__(self, env: Environment, line: Line, broker: str = "") -> None:
        self._env, self._line, self._broker = env, line, broker
        self._waitlist = waitlist_of(env.backend)
        #: By entry id: since when another broker's message has kept a free key idle.
        self._idle_since: dict[str, float] = {}
        self._failing: set[Name] = set()

    def run(self) -> None:
        """Look at the lines that need it, unless another worker of this broker just has."""
        if not self._waitlist.names(1):
            return
        claim = Claim(token(), SWEEP_INTERVAL * 0.9)
        if self._env.backend.acquire(Name(self._broker, "sweep"), claim).fence is None:
            return
        idle_since: dict[str, float] = {}
        failing: set[Name] = set()
        for name in self._waitlist.neglected(_MOST_LINES):
            try:
                idle, quiet_for = self._look_at(name)
                idle_since |= idle
                if quiet_for > SWEEP_INTERVAL:
                    self._waitlist.postpone(name, quiet_for)
            except Exception as error:
                self._waitlist.names(1)  # Raises if the whole store is away, which ends the sweep.
                if name not in self._failing:
                    reason = f"the sweep passes over key {name.key!r}: {error}"
                    self._env.events.emit(Event("backend_error", name.key, reason=reason))
                failing.add(name)
        self._idle_since, self._failing = idle_since, failing

    def look_at(self, name: Name) -> None:
        """One line only, for a process that waits in it and can't count on a worker's sweep."""
        self._idle_since, _ = self._look_at(name)

    def _look_at(self, name: Name) -> tuple[dict[str, float], float]:
        """Returns the line's part of `_idle_since`, and for how long it needs no other look."""
        for entry in self._waitlist.due(name, _MOST_DUE):
            self._line.dispatcher.evict(name, entry, "due")
        if name.facet == ASIDE:
            return {}, LONGEST_STAY  # The store knows when an entry is due.
        stop = self._line.advance(name, thorough=True)
        if stop.foreign:
            return self._wait_for_its_workers(name, stop.foreign), 0
        return {}, _quiet_for(stop.lack, name)

    def _wait_for_its_workers(self, name: Name, waiter: Waiter) -> dict[str, float]:
        if any(lack_of(self._env.backend, need, waiter) for need in waiter.info.needs):
            return {}
        now = self._env.clock.now()
        since = self._idle_since.get(waiter.entry.id, now)
        if now - since > _PATIENCE:
            self._line.advance(name, absent=waiter.info.broker)
        return {waiter.entry.id: since}


def _quiet_for(lack: Lack | None, line: Name) -> float:
    """The store knows of a release only if the lease has the line's own name."""
    if not lack or lack.behind or lack.woken or lack.need.name != line:
        return 0
    if not (lack.need.is_lease or lack.need.kind == "timer"):
        return 0
    return min(lack.seconds, LONGEST_STAY) - (TIMER_HORIZON if lack.timed else 0)
