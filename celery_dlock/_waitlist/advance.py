"""Gives turns to the waiters at the front of a line, for as long as they can have all they need.

A waiter that lacks something of another line joins that line too, with the same rank. If it is
the first there, it keeps its place here, so that both come free for it. Otherwise it leaves this
line, so that it holds up no one who could run. `_keeps_place` has the whole rule.
"""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from celery_dlock._core.holders import clashes
from celery_dlock._core.ids import token
from celery_dlock._core.needs import UNLIMITED, Need
from celery_dlock._leases.locker import others_beside
from celery_dlock._waitlist import groups
from celery_dlock._waitlist.dispatch import Dispatcher, Publish, Reason, Wake, waitlist_of
from celery_dlock._waitlist.needs import Lack, lack_among, lack_of, turn_for
from celery_dlock._waitlist.waiter import Waiter, read
from celery_dlock.backends import Backend, Entry, Name

#: After this many entries a timer takes over, so that a holder's release is soon done.
_MOST_STEPS = 100
_PAGE = 50


class Stop(NamedTuple):
    """Why a line goes no further."""

    #: What the waiter at its front lacks.
    lack: Lack | None = None
    #: The waiter at its front, if that is for a broker that this process can't reach.
    foreign: Waiter | None = None
    unfinished: bool = False


class _Next(Enum):
    #: The entry has left the line, or the look at it was outdated.
    LOOK_AGAIN = auto()
    #: It stays, and there may be room for the one behind it.
    PASS_IT = auto()


class Advance:
    """One pass over one line."""

    def __init__(
        self,
        backend: Backend,
        dispatcher: Dispatcher,
        name: Name,
        reason: Reason = "turn",
        *,
        thorough: bool = False,
        absent: str = "",
    ) -> None:
        """Waiters from the broker ``absent`` are set aside. For ``thorough``, see `_behind`."""
        self._backend, self._waitlist, self._dispatcher = backend, waitlist_of(backend), dispatcher
        self._name, self._reason, self._thorough, self._absent = name, reason, thorough, absent
        self._passed: set[str] = set()
        #: The lines that waiters have been moved to.
        self._moving_to: set[Name] = set()
        self._looks_first = False
        #: Other lines that have changed, and need a pass of their own.
        self.touched: set[Name] = set()

    def run(self) -> Stop:
        for _ in range(_MOST_STEPS):
            entries = self._waitlist.first(self._name, len(self._passed) + 1)
            if not (entry := next((e for e in entries if e.id not in self._passed), None)):
                return Stop()
            outcome = self._step(entry)
            if isinstance(outcome, Stop):
                return outcome
            if outcome is _Next.PASS_IT:
                self._passed.add(entry.id)
        return Stop(unfinished=len(self._passed) < _PAGE)

    def _step(self, entry: Entry) -> Stop | _Next:
        waiter = read(entry, self._name.key)
        if waiter is None or not (need := waiter.info.need_for(self._name)):
            return self._set_aside(entry, "it can't be read")
        if not waiter.has_message:
            # Release 0.1.0 lets a call poll from its worker slot. That call wakes the next itself.
            return self._offer(waiter, need, None) if waiter.info.listens else Stop()
        if waiter.info.broker == self._absent:
            return self._set_aside(entry, f"no worker of {self._absent} takes it")
        if not (publish := self._dispatcher.find_publisher(waiter.info.broker)):
            return Stop(foreign=waiter)
        if superseded := groups.evict_superseded(self._waitlist, self._dispatcher, waiter.info):
            outcome = self._once_gone([(name, other.entry) for name, other in superseded])
            if outcome is _Next.LOOK_AGAIN:  # Another process may have stopped for them elsewhere.
                self.touched.update(each.name for each in waiter.info.needs)
            return outcome
        return self._offer(waiter, need, publish)

    def _offer(self, waiter: Waiter, need: Need, publish: Publish | None) -> Stop | _Next:
        if lack := self._look(waiter, need):
            return self._on_lack(waiter, need, lack)
        if waiter.info.group and waiter.info.needs[1:] and self._dispatcher.is_being_sent(waiter):
            return Stop()  # Turns that are given and taken back would wake its lines without end.
        owner = token() if publish else waiter.info.id
        outcome = self._give_turns(waiter, need, owner)
        if outcome is not None:
            return outcome
        self.touched |= {other.name for other in waiter.info.needs if not other.is_exclusive}
        if not (self._send(waiter, publish, owner) if publish else self._notify(waiter)):
            return self._once_gone([(self._name, waiter.entry)])
        if need.is_exclusive:
            return Stop()
        return _Next.LOOK_AGAIN if publish else _Next.PASS_IT

    def _look(self, waiter: Waiter, need: Need) -> Lack | None:
        """For the usual waiter, the attempt to give it a turn tells as much."""
        needs = waiter.info.needs
        if len(needs) == 1 and need.kind == "key" and not (self._passed or self._looks_first):
            return None
        lacks = (lack_of(self._backend, each, waiter) for each in dict.fromkeys((need, *needs)))
        return next(filter(None, lacks), None)

    def _give_turns(self, waiter: Waiter, here: Need, owner: str) -> Stop | _Next | None:
        """On all of its needs, or on none. Returns ``None`` if it has them."""
        given: list[Name] = []
        for need in sorted(waiter.info.needs):
            if not (turn := turn_for(need, waiter, owner)):
                continue
            answer = self._backend.acquire(need.name, turn)
            if answer.repeated:  # Only a listener's turns have the same owner each time.
                return self._on_lack(waiter, here, Lack(here, woken=True))
            if answer.fence is None and waiter.info.has_one_line and need.is_lease:
                lack = lack_among(need, waiter, answer.holders)
                return self._on_lack(waiter, here, lack) if lack else Stop()
            given += [need.name] if answer.fence else []
            several = answer.fence and need.is_lease and need.limit > 1
            others = others_beside(self._backend, need.name, turn, answer) if several else ()
            if answer.fence is None or clashes(need, others):
                self._take_turns_back(given, owner)
                self._looks_first = True
                return _Next.LOOK_AGAIN
        return None

    def _take_turns_back(self, names: list[Name], owner: str) -> None:
        for name in names:
            self._backend.release(name, owner)
        self.touched.update(names)  # Another process may have stopped at one of these turns.

    def _send(self, waiter: Waiter, publish: Publish, owner: str) -> bool:
        # One in a coalesce group could be evicted meanwhile, and would be both skipped and run.
        send = self._dispatcher.send_alone if waiter.info.group else self._dispatcher.send
        wake, sent = Wake(self._reason, waiter.info.id, waiter.entry.rank, owner), False
        try:
            sent = send(self._name, waiter, publish, wake)
        finally:
            if not sent:
                self._take_turns_back(waiter.info.turns, owner)
        return sent

    def _notify(self, waiter: Waiter) -> bool:
        """A listener releases its turns as it leaves. One that has left already never will."""
        if not self._dispatcher.is_listed(self._name, waiter.entry):
            self._take_turns_back(waiter.info.turns, waiter.info.id)
            return False
        if self._backend.capabilities.wake_ups:
            self._waitlist.notify(waiter.info.needs[0].name, waiter.info.id)
        return True

    def _on_lack(self, waiter: Waiter, here: Need, lack: Lack) -> Stop | _Next:
        if lack.woken:
            return Stop(lack) if here.is_exclusive else _Next.PASS_IT
        there = lack.need.name
        if there == self._name:
            return Stop(lack)
        # A waiter that leaves needs a new entry there: one that it has may be about to leave too.
        keeps_place = _keeps_place(waiter, here, lack)
        if not keeps_place and self._holds_up_others(there):
            self._join(waiter, lack.need)
            self._waitlist.remove(self._name, waiter.entry.id)
            return _Next.LOOK_AGAIN
        if not self._waitlist.find(there, waiter.info.id):
            if not self._join(waiter, lack.need):
                return _Next.LOOK_AGAIN
        elif lack.timed:  # A pause, for one, may have begun since the last look at that line.
            self.touched.add(there)
        return _Next.PASS_IT if keeps_place and not here.is_exclusive else Stop()

    def _join(self, waiter: Waiter, need: Need) -> bool:
        """Returns false if the entry here has gone meanwhile: the waiter has left, or was moved.

        An entry that stays never moves on, so the waiter needs no second one in that line.
        """
        (entry, info, _), line = waiter, need.name
        id = info.id if need.stays else info.id + token()[:12]
        self._waitlist.park(line, id, entry.data, due=info.due_in, room=UNLIMITED, rank=entry.rank)
        self.touched.add(line)
        if info.listens and self._backend.inspect(info.departure):
            self._waitlist.remove(self._name, entry.id)  # A slow process may have added it late.
        if need.stays or self._dispatcher.is_listed(self._name, entry):
            return True
        self._waitlist.remove(line, id)
        if info.listens:  # Another process may have seen the new entry, and given it turns.
            self._take_turns_back(info.turns, info.id)
        return False

    def _holds_up_others(self, there: Name) -> bool:
        """If all behind it need the same, moving them back and forth would be wasted work."""
        if there not in self._moving_to:
            behind = (read(entry, self._name.key) for entry in self._behind())
            if not all(other and other.info.need_for(there) for other in behind):
                self._moving_to.add(there)
        return there in self._moving_to

    def _behind(self) -> Iterator[Entry]:
        """The front of the line and its newest entry. The sweep is thorough, and reads it all."""
        for skip in count(len(self._passed) + 1, _PAGE):
            yield from (page := self._waitlist.first(self._name, _PAGE, skip))
            if len(page) < _PAGE:
                return
            if not self._thorough:
                yield from self._waitlist.first(
                    self._name, 1, self._waitlist.length(self._name) - 1
                )
                return

    def _set_aside(self, entry: Entry, why: str) -> Stop | _Next:
        return _Next.LOOK_AGAIN if self._dispatcher.set_aside(self._name, entry, why) else Stop()

    def _once_gone(self, entries: list[tuple[Name, Entry]]) -> Stop | _Next:
        """An entry that is still listed is being sent by another process, which will look next."""
        listed = any(self._dispatcher.is_listed(name, entry) for name, entry in entries)
        return Stop() if listed else _Next.LOOK_AGAIN


def _keeps_place(waiter: Waiter, here: Need, lack: Lack) -> bool:
    """Whether what it has ``here`` is to stand idle until it has what it lacks."""
    if here.stays or lack.behind:
        return here.stays
    if not lack.timed:
        return here.is_lease
    # A busy key and a busy rate may never be free at the same moment. So once the waiter has had
    # to change lines, a key waits for the rate's next start, and a slower rate for a faster one.
    is_next_start = lack.need.kind == "rate" and not lack.paused
    is_slower = here.kind == "rate" and here.seconds >= lack.need.seconds
    return waiter.has_moved and is_next_start and (here.is_lease or is_slower)
