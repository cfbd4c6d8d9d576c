"""Gets an entry off its list: to the broker, or aside if it can't be published.

An entry is removed only after it was published, so a message can arrive twice but is never lost.
Its done marker keeps it from running twice.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from celery_dlock._core.events import logger
from celery_dlock._core.ids import token
from celery_dlock._waitlist.waiter import Waiter, read
from celery_dlock.backends import Backend, Claim, Entry, Name, Waitlist

#: The facet of a list whose entries hold no place in line. Each is published when it is due.
ASIDE = "aside"
UNLIMITED = 2**31 - 1
#: How long one process has to publish an entry, before another may.
_SENDING = 10.0
_ASIDE_RETRY = 15.0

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

    def evict(self, name: Name, entry: Entry, reason: Reason) -> None:
        """Publish an entry without a turn. The worker that gets it ends it or parks it again."""
        waiter = read(entry)
        if waiter is None:
            self.set_aside(name, entry, "it can't be read")
        elif waiter.spins:
            waitlist_of(self._backend).remove(name, entry.id)
        elif publish := self.find_publisher(waiter.info.broker):
            self.send_alone(name, waiter, publish, Wake(reason, entry.id, entry.rank))

    def send(self, name: Name, waiter: Waiter, publish: Publish, wake: Wake) -> bool:
        """Returns whether this process has sent it."""
        if not self.is_listed(name, waiter.entry):  # A quicker process has sent it.
            return False
        try:
            publish(waiter.message, wake)
        except ValueError as error:
            self.set_aside(name, waiter.entry, f"it can't be published ({error})")
            return False
        waitlist_of(self._backend).remove(name, waiter.entry.id)
        return True

    def send_alone(self, name: Name, waiter: Waiter, publish: Publish, wake: Wake) -> bool:
        """As `send`, but no other process sends the entry meanwhile for another reason."""
        sender = Name(name.key, f"send.{wake.entry}")
        claim = Claim(token(), min(_SENDING, waiter.info.turn))
        if self._backend.acquire(sender, claim).fence is None:
            return False
        try:
            return self.send(name, waiter, publish, wake)
        finally:
            self._backend.release(sender, claim.owner)

    def is_listed(self, name: Name, entry: Entry) -> bool:
        return bool(waitlist_of(self._backend).find(name, entry.id))

    def set_aside(self, name: Name, entry: Entry, why: str) -> None:
        aside, waitlist = Name(name.key, ASIDE), waitlist_of(self._backend)
        waitlist.park(
            aside, entry.id, entry.data, due=_ASIDE_RETRY, room=UNLIMITED, rank=entry.rank
        )
        if name != aside:
            waitlist.remove(name, entry.id)
            logger.error("Entry %s on key %r is kept aside: %s", entry.id, name.key, why)
