"""Parks messages behind a key, and hands the key from each holder to the oldest of them.

The invariants, whichever process dies between any two steps:

1. **Exclusion rests on leases alone.** A turn is a lease like any other, kept for a woken message.
2. **No wake-up is lost.** A waiter parks and then looks at the key; a holder releases and then
   looks at the waitlist. One of them sees the other, and if that one dies the sweep does. Whoever
   stops at an entry that a live process will remove, relies on that process to look next.
3. **No message is lost.** An entry leaves the list only after it was published, and each parking
   has an id of its own, so a late removal can't take a newer entry. A message may thus arrive
   twice, which its finished mark settles.
4. **No one jumps the line.** A new arrival joins it if anyone waits. A waiter keeps its rank.
5. **No one starves.** A woken message yields to a running holder and to an older message's turn,
   and takes a younger one's. Its next turn is longer, until one outlasts the broker's delay.
6. **No entry blocks the rest.** One that can't be read or published is kept on a list aside.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from celery_dlock._core.events import Event, emit, logger
from celery_dlock._core.holders import Caller, info_of, token
from celery_dlock._waitlist.waiter import Waiter, WaiterInfo, read
from celery_dlock.backends import Backend, Claim, Entry, Name, Tenure, Waitlist
from celery_dlock.errors import BackendUnavailable

LARGEST_MESSAGE = 256 * 1024
LONGEST_WAITLIST = 50_000
SWEEP_INTERVAL = 1.0
ASIDE = "aside"
#: How long one process has to publish an entry, before another may.
_SENDING = 10.0
_ASIDE_RETRY = 15.0
#: How long a free key waits for the workers of another broker to wake their own message.
_STRANDED = 10.0
_UNLIMITED = 2**31 - 1

#: ``last_call`` is a turn that its message uses even if a newer one has parked meanwhile.
Reason = Literal["turn", "last_call", "due", "superseded"]


class Wake(NamedTuple):
    """What a message is told when it leaves the waitlist."""

    reason: Reason
    entry: str
    rank: int
    #: The owner of its turn, if it has one.
    turn: str = ""


class BrokerUnavailable(Exception):
    """Publishing failed, through no fault of the message. It may have gone out all the same."""


Publish = Callable[[bytes, Wake], None]
#: Finds the publisher for a info's broker, if this process can reach it.
FindPublisher = Callable[[str], Publish | None]


def turn_to_take(holders: Sequence[Tenure], rank: int) -> Tenure | None:
    """The youngest turn that a woken message of this rank may take over."""
    ranked = [(info_of(tenure).get("rank", -1), tenure) for tenure in holders]
    theirs, tenure = max(ranked, default=(-1, None))
    return tenure if theirs >= rank else None


class Line:
    def __init__(
        self, backend: Backend, find_publisher: FindPublisher, now: Callable[[], float]
    ) -> None:
        self._backend = backend
        self._find_publisher = find_publisher
        self._now = now
        self._stranded_since: dict[str, float] = {}
        self._failing: set[Name] = set()

    @property
    def _waitlist(self) -> Waitlist:
        assert self._backend.waitlist is not None
        return self._backend.waitlist

    def park(
        self, key: str, info: WaiterInfo, message: bytes, due: float, rank: int | None
    ) -> bool:
        """Returns false if the waitlist is full. One that had a rank always gets back in."""
        name = Name(key)
        room = LONGEST_WAITLIST if rank is None else _UNLIMITED
        # Else a steady stream of newer calls would keep a lane at the back for ever.
        ranks = [rival.entry.rank for rival in self._lane(name, info.lane)]
        rank = min(ranks if rank is None else [rank, *ranks], default=None)
        id = info.lane + token()
        if not self._waitlist.park(name, id, info.wrap(message), due=due, room=room, rank=rank):
            return False
        self._calmly(key, lambda: (self._prune(name, info.lane), self._wake(name, "turn")))
        return True

    def arrived(self, key: str, entry: str) -> None:
        """Remove a woken message's entry, in case its waker is slow or dead."""
        self._waitlist.remove(Name(key), entry)

    def vacate(self, key: str, entry: str) -> None:
        """Remove a lingerer's entry, and wake who is behind it."""
        name = Name(key)
        self._calmly(key, lambda: (self._waitlist.remove(name, entry), self._wake(name, "turn")))

    def is_superseded(self, key: str, info: WaiterInfo) -> bool:
        return any(w.info.order > info.order for w in self._lane(Name(key), info.lane))

    def wake(self, key: str, *, last_call: bool = False) -> None:
        """Give each free slot to a waiter. What fails here is left to the sweep."""
        self._calmly(key, lambda: self._wake(Name(key), "last_call" if last_call else "turn"))

    def sweep(self, broker: str) -> None:
        """Publish what is due and wake the waiters of free keys, unless a peer has just done so."""
        if not self._waitlist.names(1):
            return
        duty = Claim(token(), SWEEP_INTERVAL * 0.9)
        if self._backend.acquire(Name(broker, "sweep"), duty).fence is None:
            return
        stranded: dict[str, float] = {}
        failing: set[Name] = set()
        for name in self._waitlist.names():
            try:
                stranded |= self._sweep_list(name)
            except Exception as error:
                self._waitlist.names(1)  # Raises if the whole store is away, which ends the sweep.
                if name not in self._failing:
                    reason = f"the sweep passes over key {name.key!r}: {error}"
                    emit(Event("backend_error", name.key, reason=reason))
                failing.add(name)
        self._stranded_since, self._failing = stranded, failing

    def _sweep_list(self, name: Name) -> dict[str, float]:
        for entry in self._waitlist.due(name, 200):
            self.evict(name, entry, "due")
        if name.facet != ASIDE and (foreigner := self._wake(name, "turn")):
            return self._bear_with(name, foreigner)
        return {}

    def evict(self, name: Name, entry: Entry, reason: Reason) -> None:
        """Publish an entry without a turn. The worker that gets it ends it or parks it again."""
        waiter = read(entry)
        if waiter is None:
            self._set_aside(name, entry, "it can't be read")
        elif waiter.spins:
            self._waitlist.remove(name, entry.id)
        elif publisher := self._find_publisher(waiter.info.broker):
            self._send_alone(name, waiter, publisher, Wake(reason, entry.id, entry.rank))

    def _wake(self, name: Name, reason: Reason, absent: str = "") -> Waiter | None:
        """Returns the next in line if it is for a broker that this process can't reach."""
        passed: set[str] = set()
        while entry := self._next(name, passed):
            waiter = read(entry)
            if waiter and waiter.spins:
                break
            if waiter is None or waiter.info.broker == absent:
                why = f"no worker of {absent} takes it" if waiter else "it can't be read"
                self._set_aside(name, entry, why)
                continue
            info, publisher = waiter.info, self._find_publisher(waiter.info.broker)
            if publisher is None:
                return waiter
            if superseded := self._prune(name, info.lane):
                if any(self._is_listed(name, stale) for stale in superseded):
                    break
                continue
            # The tag keeps two wakers from giving one entry a turn each.
            who = Caller(info.task_name, info.task_id).info(rank=entry.rank)
            turn = Claim(token(), info.turn, who, info.limit, tag=entry.id)
            answer = self._backend.acquire(name, turn)
            if answer.fence is None:
                if len(answer.holders) >= info.limit:
                    break
                passed.add(entry.id)
            elif self._give_turn(name, waiter, publisher, reason, turn.owner):
                if info.limit == 1:
                    break
            elif self._is_listed(name, entry):
                break
        return None

    def _next(self, name: Name, passed: set[str]) -> Entry | None:
        entries = self._waitlist.first(name, len(passed) + 1)
        return next((entry for entry in entries if entry.id not in passed), None)

    def _is_listed(self, name: Name, entry: Entry) -> bool:
        return bool(self._waitlist.find(name, entry.id))

    def _give_turn(
        self, name: Name, waiter: Waiter, publisher: Publish, reason: Reason, turn: str
    ) -> bool:
        # One in a lane could be evicted meanwhile, and would then be both skipped and run.
        send, sent = self._send_alone if waiter.info.lane else self._send, False
        try:
            sent = send(
                name, waiter, publisher, Wake(reason, waiter.entry.id, waiter.entry.rank, turn)
            )
        finally:
            if not sent:
                self._backend.release(name, turn)
        return sent

    def _send_alone(self, name: Name, waiter: Waiter, publisher: Publish, wake: Wake) -> bool:
        duty = Name(name.key, f"send.{wake.entry}")
        claim = Claim(token(), min(_SENDING, waiter.info.turn))
        if self._backend.acquire(duty, claim).fence is None:
            return False
        try:
            return self._send(name, waiter, publisher, wake)
        finally:
            self._backend.release(duty, claim.owner)

    def _send(self, name: Name, waiter: Waiter, publisher: Publish, wake: Wake) -> bool:
        if not self._is_listed(name, waiter.entry):  # A quicker process has sent it.
            return False
        try:
            publisher(waiter.message, wake)
        except ValueError as error:
            self._set_aside(name, waiter.entry, f"it can't be published ({error})")
            return False
        self._waitlist.remove(name, waiter.entry.id)
        return True

    def _lane(self, name: Name, lane: str) -> list[Waiter]:
        entries = self._waitlist.find(name, lane) if lane else ()
        return [waiter for entry in entries if (waiter := read(entry))]

    def _prune(self, name: Name, lane: str) -> list[Entry]:
        """Send off all of a lane but the newest, and return them."""
        waiters = self._lane(name, lane)
        newest = max((waiter.info.order for waiter in waiters), default=(0.0, ""))
        superseded = [waiter.entry for waiter in waiters if waiter.info.order < newest]
        for entry in superseded:
            self.evict(name, entry, "superseded")
        return superseded

    def _bear_with(self, name: Name, foreigner: Waiter) -> dict[str, float]:
        if len(self._backend.inspect(name)) >= foreigner.info.limit:
            return {}
        since = self._stranded_since.get(foreigner.entry.id, self._now())
        if self._now() - since > _STRANDED:
            self._wake(name, "turn", absent=foreigner.info.broker)
        return {foreigner.entry.id: since}

    def _set_aside(self, name: Name, entry: Entry, why: str) -> None:
        aside = Name(name.key, ASIDE)
        self._waitlist.park(
            aside, entry.id, entry.data, due=_ASIDE_RETRY, room=_UNLIMITED, rank=entry.rank
        )
        if name != aside:
            self._waitlist.remove(name, entry.id)
            logger.error("Entry %s on key %r is kept aside: %s", entry.id, name.key, why)

    def _calmly(self, key: str, step: Callable[[], object]) -> None:
        try:
            step()
        except (BackendUnavailable, BrokerUnavailable) as error:
            emit(Event("backend_error", key, reason=f"a hand-over is left to the sweep: {error}"))
