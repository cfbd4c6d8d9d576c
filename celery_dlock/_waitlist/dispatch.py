"""Gets an entry off its list: to the broker, or aside if it can't be published.

An entry is removed only after it was published, so a message can arrive twice but is never lost.
Its done marker keeps it from running twice.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from celery_dlock._core.events import logger
from celery_dlock._core.holders import holder_of
from celery_dlock._core.ids import token
from celery_dlock._core.needs import UNLIMITED, Need
from celery_dlock._waitlist.waiter import Waiter, read
from celery_dlock.backends import Backend, Claim, Entry, Name, Waitlist

#: The facet of a list whose entries hold no place in line. Each is published when it is due.
ASIDE = "aside"
#: How long one process has to publish an entry, before another may.
_SENDING = 10.0
_ASIDE_RETRY = 15.0
#: How long a worker has to end an ordered call that is due, or to park it again.
_VISIT = 300.0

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


#: Raises `BrokerUnavailable`, or `ValueError` if the message is at fault.
Publish = Callable[[bytes, Wake], None]
#: Finds the way to a waiter's broker, if this process has one.
FindPublisher = Callable[[str], Publish | None]


def waitlist_of(backend: Backend) -> Waitlist:
    assert backend.waitlist is not None
    return backend.waitlist


class Dispatcher:
    def __init__(self, backend: Backend, find_publisher: FindPublisher) -> None:
        self._backend = backend
        self.find_publisher = find_publisher

    @property
    def _waitlist(self) -> Waitlist:
        return waitlist_of(self._backend)

    def evict(self, name: Name, entry: Entry, reason: Reason) -> None:
        """Publish an entry without a turn. The worker that gets it ends it or parks it again."""
        waiter = read(entry, name.key)
        if waiter is None:
            self.set_aside(name, entry, "it can't be read")
        elif not waiter.has_message:  # Its process has stopped renewing the entry.
            self._waitlist.remove(name, entry.id)
            self._backend.release(name, waiter.info.id)
        elif (publish := self.find_publisher(waiter.info.broker)) and self._may_visit(name, waiter):
            self.send_alone(name, waiter, publish, Wake(reason, waiter.info.id, entry.rank))

    def send(self, name: Name, waiter: Waiter, publish: Publish, wake: Wake) -> bool:
        """Returns whether the waiter's turn is in use."""
        if not self.is_listed(name, waiter.entry):  # A quicker process has sent it.
            return False
        try:
            publish(waiter.message, wake)
        except ValueError as error:
            return not self.set_aside(name, waiter.entry, f"it can't be published ({error})")
        self._remove(name, waiter)
        return True

    def send_alone(self, name: Name, waiter: Waiter, publish: Publish, wake: Wake) -> bool:
        """As `send`, but no other process sends the entry meanwhile for another reason."""
        sender, claim = _sender_of(waiter), Claim(token(), min(_SENDING, waiter.info.turn))
        if self._backend.acquire(sender, claim).fence is None:
            return False
        try:
            return self.send(name, waiter, publish, wake)
        finally:
            self._backend.release(sender, claim.owner)

    def is_being_sent(self, waiter: Waiter) -> bool:
        return bool(self._backend.inspect(_sender_of(waiter)))

    def is_listed(self, name: Name, entry: Entry) -> bool:
        return bool(self._waitlist.find(name, entry.id))

    def remove(self, needs: Sequence[Need], id: str, *, for_good: bool = False) -> None:
        """Remove a waiter's entries. Unless it is ``for_good``, an ordered call keeps its place."""
        for need in needs:
            if need.stays and not for_good:
                continue
            if len(needs) == 1:
                self._waitlist.remove(need.name, id)
            else:
                for entry in self._waitlist.find(need.name, id):
                    if (waiter := read(entry, need.key)) and waiter.info.id == id:
                        self._waitlist.remove(need.name, entry.id)

    def set_aside(self, name: Name, entry: Entry, why: str) -> bool:
        """Returns false for an ordered call, since those behind it must not pass it."""
        aside, waiter = Name(name.key, ASIDE), read(entry, name.key)
        if waiter and waiter.info.stays and name != aside:
            logger.error("Entry %s holds up the ordered key %r: %s", entry.id, name.key, why)
            return False
        self._waitlist.park(
            aside, entry.id, entry.data, due=_ASIDE_RETRY, room=UNLIMITED, rank=entry.rank
        )
        if name != aside:
            self._waitlist.remove(name, entry.id)
            if waiter and not waiter.info.has_one_line:
                self._remove(name, waiter)
            logger.error("Entry %s on key %r is kept aside: %s", entry.id, name.key, why)
        return True

    def _remove(self, name: Name, waiter: Waiter) -> None:
        if waiter.info.need_for(name):
            self.remove(waiter.info.needs, waiter.info.id)
        else:
            self._waitlist.remove(name, waiter.entry.id)

    def _may_visit(self, name: Name, waiter: Waiter) -> bool:
        """An ordered call is listed while it runs, and then no copy must end it as expired."""
        need, entry = waiter.info.need_for(name), waiter.entry
        if not (need and need.stays):
            return True
        self._waitlist.park(name, entry.id, entry.data, due=_VISIT, room=UNLIMITED, rank=entry.rank)
        holders = map(holder_of, self._backend.inspect(name))
        return not any(h.state == "running" and h.task_id == waiter.info.task_id for h in holders)


def _sender_of(waiter: Waiter) -> Name:
    return Name(min(need.key for need in waiter.info.needs), f"send.{waiter.info.id}")
