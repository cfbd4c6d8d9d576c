"""Each key has one line. A holder that releases the key hands it to the oldest waiter.

These hold whichever process dies between any two steps:

1. **Only leases exclude.** A turn is a lease like any other, kept for a woken message.
2. **No wake-up is lost.** A waiter parks and then looks at the key. A holder releases and then
   looks at the line. So one of them sees the other, and if that one dies, the sweep does.
3. **No message is lost.** Each parking has an entry id of its own, so a late removal can't remove
   a newer entry.
4. **No one jumps the line.** A new call joins it if anyone waits. A waiter keeps its rank.
5. **No one starves.** A waiter has the same rank in every line, so the oldest is first in all of
   them, and no two wait for each other. If two calls have both been woken, the older one gets the
   key. A call that arrives after its turn has ended gets a turn twice as long the next time.
6. **No entry blocks the rest.** One that can't be read or published is kept aside, unless it is
   an ordered call.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from celery_dlock._core.events import Event, logger
from celery_dlock._core.ids import token
from celery_dlock._core.needs import UNLIMITED, Need
from celery_dlock._leases.environment import Environment
from celery_dlock._waitlist import groups
from celery_dlock._waitlist.advance import Advance, Stop
from celery_dlock._waitlist.dispatch import (
    BrokerUnavailable,
    Dispatcher,
    FindPublisher,
    Reason,
    waitlist_of,
)
from celery_dlock._waitlist.waiter import WaiterInfo, read
from celery_dlock.backends import Backend, Claim, Name, Waitlist
from celery_dlock.errors import BackendUnavailable

LARGEST_MESSAGE = 256 * 1024
LONGEST_WAITLIST = 50_000
#: A timer is set for a wait that ends this soon. For a longer one, a later sweep sets it.
TIMER_HORIZON = 5.0
#: How many lines one release may advance before timers take over.
_MOST_PASSES = 20
#: One process is enough for a timer this short. It is unlikely to exit meanwhile.
_BRIEF_TIMER = 0.25


class Line:
    def __init__(self, env: Environment, backend: Backend, find_publisher: FindPublisher) -> None:
        """``backend`` is that of ``env``, or stands in for it."""
        self._env, self._backend = env, backend
        self.dispatcher = Dispatcher(backend, find_publisher)

    @property
    def _waitlist(self) -> Waitlist:
        return waitlist_of(self._backend)

    def park(
        self, info: WaiterInfo, message: bytes, rank: int = 0, *, always: bool = False
    ) -> bool:
        """Join the line of the waiter's first need, and every line in which it stays.

        Returns false if the line is full. A waiter that has a rank always gets back in.
        """
        room = UNLIMITED if rank or always else LONGEST_WAITLIST
        # Otherwise a steady stream of newer calls would keep a coalesce group at the back for ever.
        ranks = [rank, *(other.entry.rank for _, other in groups.members(self._waitlist, info))]
        oldest = min(filter(None, ranks), default=None)
        # The lines in which it stays come first: it may be woken as soon as it is in the other.
        lines = [need.name for need in info.needs if need.stays]
        lines += [] if info.needs[0].stays else [info.needs[0].name]
        park = partial(self._waitlist.park, id=info.id, data=info.wrap(message), due=info.due_in)
        if not park(lines[0], room=room, rank=oldest):
            return False
        if len(lines) > 1:
            oldest = oldest or self.rank_of(lines[0], info.id)
            for line in lines[1:] if oldest else ():
                park(line, room=UNLIMITED, rank=oldest)
        with self._or_left_to_the_sweep(lines[-1]):
            if groups.evict_superseded(self._waitlist, self.dispatcher, info):
                for need in info.needs:  # Another process may have stopped for them in any line.
                    self.advance(need.name)
            elif not self._is_behind_its_like(info):
                self.advance(lines[-1])
        return True

    def _is_behind_its_like(self, info: WaiterInfo) -> bool:
        """At a rate, a timer serves the front of the line. A look now would only race with it."""
        if info.needs[0].kind != "rate" or info.stays:
            return False
        front = (read(entry) for entry in self._waitlist.first(info.needs[0].name, 1))
        return any(x and x.info.id != info.id and x.info.needs == info.needs for x in front)

    def rank_of(self, line: Name, id: str) -> int:
        """0 if the waiter is no longer in that line."""
        return next((entry.rank for entry in self._waitlist.find(line, id)), 0)

    def is_first(self, line: Name, rank: int, id: str) -> bool:
        """Whether no one in the line is older."""
        ahead = self._waitlist.first(line, 1)
        return not any((e.rank, e.id) < (rank, id) and not e.id.startswith(id) for e in ahead)

    def is_empty(self, line: Name) -> bool:
        return not self._waitlist.first(line, 1)

    def is_superseded(self, info: WaiterInfo) -> bool:
        return any(x.info.order > info.order for _, x in groups.members(self._waitlist, info))

    def wake(self, line: Name, reason: Reason = "turn") -> None:
        with self._or_left_to_the_sweep(line):
            self.advance(line, reason)

    def wake_later(self, line: Name, seconds: float = 0.0, *, thorough: bool = False) -> None:
        wake = partial(self._on_timer, line, thorough=thorough)
        self._env.set_timer((self._env.backend, line), seconds, wake)

    def pass_turn(self, needs: Sequence[Need], turn: str, reason: Reason = "turn") -> set[Name]:
        """Returns the lines that it has woken. If the store is away, the turn expires."""
        waiting = set()
        with suppress(BackendUnavailable):
            release = partial(self._backend.release, owner=turn, keep_hold=False)
            waiting = {need.name for need in needs if release(need.name).waiting}
        for line in sorted(waiting):
            self.wake(line, reason)
        return waiting

    def advance(
        self, line: Name, reason: Reason = "turn", *, thorough: bool = False, absent: str = ""
    ) -> Stop:
        """Advance the line, and then the other lines that this changes."""
        first = Advance(
            self._backend, self.dispatcher, line, reason, thorough=thorough, absent=absent
        )
        stop, pending = self._run(line, first), first.touched - {line}
        for _ in range(_MOST_PASSES):
            if not pending:
                break
            pending.remove(other := min(pending))
            self._run(other, advance := Advance(self._backend, self.dispatcher, other, reason))
            pending |= advance.touched - {other}
        for other in pending:
            self.wake_later(other)
        return stop

    def _run(self, line: Name, advance: Advance) -> Stop:
        stop = advance.run()
        if stop.unfinished:
            self.wake_later(line, thorough=True)
        elif stop.lack and stop.lack.timed and stop.lack.seconds <= TIMER_HORIZON:
            self._wake_once(line, stop.lack.seconds + 0.001)  # The store counts milliseconds.
        return stop

    def _wake_once(self, line: Name, seconds: float) -> None:
        """Otherwise every process that has parked a call at a fast rate would wake it for ever.

        A lease says that a process has set the timer. It ends just before the timer does, so the
        next timer finds it free. That timer has a name of its own: an earlier one of this process
        must not stand in for it, since it would leave the line to the lease.
        """
        claim = Claim(token(), seconds - 2 * self._backend.capabilities.clock_step)
        if not 0 < claim.ttl < _BRIEF_TIMER:
            self.wake_later(line, seconds)
        elif (answer := self._backend.acquire(Name(line.key, f"timer.{line.facet}"), claim)).fence:
            self._env.set_timer(claim.owner, seconds, partial(self._on_timer, line))
        elif all(other.remaining > seconds for other in answer.holders):
            self.wake_later(line, seconds)

    def _on_timer(self, line: Name, *, thorough: bool = False) -> None:
        try:
            with self._or_left_to_the_sweep(line):
                self.advance(line, thorough=thorough)
        except Exception:  # The timers of other lines must still run.
            logger.exception("Waking the line of key %r failed", line.key)

    @contextmanager
    def _or_left_to_the_sweep(self, line: Name) -> Iterator[None]:
        try:
            yield
        except (BackendUnavailable, BrokerUnavailable) as error:
            reason = f"a hand-over is left to the sweep: {error}"
            self._env.events.emit(Event("backend_error", line.key, reason=reason))
