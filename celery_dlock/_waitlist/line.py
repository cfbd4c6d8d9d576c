"""Parks messages behind a key, and hands the key from each holder to the oldest of them.

These hold whichever process dies between any two steps:

1. **Only leases exclude.** A turn is a lease like any other, kept for a woken message.
2. **No wake-up is lost.** A waiter parks and then looks at the key. A holder releases and then
   looks at the line. So one of them sees the other, and if that one dies, the sweep does.
3. **No message is lost.** Each parking has an entry id of its own, so a late removal can't remove
   a newer entry.
4. **No one jumps the line.** A new call joins it if anyone waits. A waiter keeps its rank.
5. **No one starves.** If two calls have both been woken, the older one gets the key. A call that
   arrives after its turn has ended gets a turn twice as long the next time.
6. **No entry blocks the rest.** One that can't be read or published is kept aside.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from celery_dlock._core.events import Event, Events
from celery_dlock._core.holders import Caller
from celery_dlock._core.ids import token
from celery_dlock._waitlist.dispatch import (
    UNLIMITED,
    BrokerUnavailable,
    Dispatcher,
    FindPublisher,
    Publish,
    Reason,
    Wake,
    waitlist_of,
)
from celery_dlock._waitlist.waiter import Waiter, WaiterInfo, read
from celery_dlock.backends import Backend, Claim, Entry, Name, Waitlist
from celery_dlock.errors import BackendUnavailable

LARGEST_MESSAGE = 256 * 1024
LONGEST_WAITLIST = 50_000


class _Then(Enum):
    """What to do after dealing with one entry."""

    STOP = auto()
    #: The entry has left the line.
    LOOK_AGAIN = auto()
    #: Another process is waking it, and there is room for the one behind.
    PASS_IT = auto()


class Line:
    def __init__(self, backend: Backend, find_publisher: FindPublisher, events: Events) -> None:
        self._backend, self._events = backend, events
        self.dispatcher = Dispatcher(backend, find_publisher)

    @property
    def _waitlist(self) -> Waitlist:
        return waitlist_of(self._backend)

    def park(self, key: str, info: WaiterInfo, message: bytes, due: float, rank: int) -> bool:
        """Returns false if the line is full. A waiter that has a rank always gets back in."""
        name = Name(key)
        room = UNLIMITED if rank else LONGEST_WAITLIST
        # Otherwise a steady stream of newer calls would keep a coalesce group at the back for ever.
        ranks = [rank, *(other.entry.rank for other in self._group(name, info.group))]
        oldest = min(filter(None, ranks), default=None)
        id, data = info.group + token(), info.wrap(message)
        if not self._waitlist.park(name, id, data, due=due, room=room, rank=oldest):
            return False
        with self._or_left_to_the_sweep(key):
            self._evict_superseded(name, info.group)
            self.advance(name)
        return True

    def remove(self, key: str, entry: str) -> None:
        self._waitlist.remove(Name(key), entry)

    def leave(self, key: str, entry: str) -> None:
        """Remove an entry that holds no message, and wake whoever is behind it."""
        with self._or_left_to_the_sweep(key):
            self.remove(key, entry)
            self.advance(Name(key))

    def is_superseded(self, key: str, info: WaiterInfo) -> bool:
        return any(other.info.order > info.order for other in self._group(Name(key), info.group))

    def wake(self, key: str, reason: Reason = "turn") -> None:
        with self._or_left_to_the_sweep(key):
            self.advance(Name(key), reason)

    def pass_turn(self, key: str, turn: str, reason: Reason) -> None:
        if self._backend.release(Name(key), turn, keep_hold=False).waiting:
            self.wake(key, reason)

    def advance(self, name: Name, reason: Reason = "turn", absent: str = "") -> Waiter | None:
        """Give each free slot to a waiter. Those from the broker ``absent`` are set aside.

        Returns the next in line if it is for a broker that this process can't reach.
        """
        passed: set[str] = set()
        while entry := self._next(name, passed):
            waiter = read(entry)
            if waiter and waiter.spins:  # It wakes the others as it leaves.
                break
            if waiter is None or waiter.info.broker == absent:
                why = f"no worker of {absent} takes it" if waiter else "it can't be read"
                self.dispatcher.set_aside(name, entry, why)
                continue
            if not (publish := self.dispatcher.find_publisher(waiter.info.broker)):
                return waiter
            then = self._offer_turn(name, waiter, publish, reason)
            if then is _Then.STOP:
                break
            if then is _Then.PASS_IT:
                passed.add(entry.id)
        return None

    def _next(self, name: Name, passed: set[str]) -> Entry | None:
        entries = self._waitlist.first(name, len(passed) + 1)
        return next((entry for entry in entries if entry.id not in passed), None)

    def _offer_turn(self, name: Name, waiter: Waiter, publish: Publish, reason: Reason) -> _Then:
        entry, info, _ = waiter
        if superseded := self._evict_superseded(name, info.group):
            return self._once_gone(name, superseded)
        # The tag keeps two processes from giving one entry a turn each.
        who = Caller(info.task_name, info.task_id).info(rank=entry.rank)
        turn = Claim(token(), info.turn, who, info.limit, tag=entry.id)
        answer = self._backend.acquire(name, turn)
        if answer.fence is None:
            return _Then.STOP if len(answer.holders) >= info.limit else _Then.PASS_IT
        if not self._send(name, waiter, publish, Wake(reason, entry.id, entry.rank, turn.owner)):
            return self._once_gone(name, [entry])
        return _Then.STOP if info.limit == 1 else _Then.LOOK_AGAIN

    def _send(self, name: Name, waiter: Waiter, publish: Publish, wake: Wake) -> bool:
        # One in a coalesce group could be evicted meanwhile, and would be both skipped and run.
        send = self.dispatcher.send_alone if waiter.info.group else self.dispatcher.send
        sent = False
        try:
            sent = send(name, waiter, publish, wake)
        finally:
            if not sent:
                self._backend.release(name, wake.turn)
        return sent

    def _once_gone(self, name: Name, entries: list[Entry]) -> _Then:
        """An entry that is still listed is being sent by another process, which will look next."""
        listed = any(self.dispatcher.is_listed(name, entry) for entry in entries)
        return _Then.STOP if listed else _Then.LOOK_AGAIN

    def _group(self, name: Name, group: str) -> list[Waiter]:
        entries = self._waitlist.find(name, group) if group else ()
        return [waiter for entry in entries if (waiter := read(entry))]

    def _evict_superseded(self, name: Name, group: str) -> list[Entry]:
        """Send off all of a coalesce group but the newest, and return them."""
        waiters = self._group(name, group)
        newest = max((waiter.info.order for waiter in waiters), default=(0.0, ""))
        superseded = [waiter.entry for waiter in waiters if waiter.info.order < newest]
        for entry in superseded:
            self.dispatcher.evict(name, entry, "superseded")
        return superseded

    @contextmanager
    def _or_left_to_the_sweep(self, key: str) -> Iterator[None]:
        try:
            yield
        except (BackendUnavailable, BrokerUnavailable) as error:
            reason = f"a hand-over is left to the sweep: {error}"
            self._events.emit(Event("backend_error", key, reason=reason))
