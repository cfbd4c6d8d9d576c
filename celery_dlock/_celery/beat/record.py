"""The last tick of each entry. It is the ``info`` of the only lease on the facet ``beat``.

A write replaces the lease that the writer has read, and is refused if that one has gone.
"""

import json
from typing import NamedTuple

from celery_dlock._core.holders import Caller, holder_of
from celery_dlock._holder import Holder
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim, Name, Tenure

FACET = "beat"
_FORMAT = 1


class Tick(NamedTuple):
    #: The entry's name.
    entry: str = ""
    #: A digest of the entry's schedule.
    schedule: str = ""
    #: When it was first sent, in Unix time on that beat's clock.
    at: float = 0.0
    #: The entry's run before it, in the same way.
    after: float = 0.0
    #: As in our header. It is the same when the tick is sent again.
    sending: str = ""
    #: It may not have reached the broker, so it is sent again unless its beat confirms it.
    unconfirmed: bool = False
    #: Seconds for which the store keeps it.
    lifetime: float = 0.0


class Record(NamedTuple):
    key: str
    tick: Tick
    #: The beat's host and pid, the message's task name and id, and the time by the store's clock.
    sender: Holder
    #: Differs for each write.
    version: str
    #: Seconds since it was written, by the store's clock.
    age: float

    def __str__(self) -> str:
        verb = "is being sent" if self.tick.unconfirmed else "was sent"
        beat = f"the beat on {self.sender.host}, pid {self.sender.pid}"
        return f"the last tick of {self.tick.entry!r} {verb} by {beat}"


def key_of(app_name: str | None, entry_name: str | None) -> str:
    """Apps that share a store may have entries with the same name."""
    return f"beat:{app_name or ''}:{entry_name}"


def read(store: Store, key: str) -> Record | None:
    tenures = store.backend.inspect(Name(key, FACET))
    return _load(store, key, tenures[-1]) if tenures else None


def write(
    store: Store, key: str, tick: Tick, message: Caller, *, version: str, replacing: str
) -> bool:
    info = message.info(v=_FORMAT, **tick._asdict())
    claim = Claim(version, tick.lifetime, info, replacing=replacing)
    return store.backend.acquire(Name(key, FACET), claim).fence is not None


def _load(store: Store, key: str, tenure: Tenure) -> Record:
    """A field that can't be read gets its default, so that the entry goes on."""
    try:
        stored = json.loads(tenure.info).items()
    except (ValueError, AttributeError, RecursionError):
        stored = ()
    known = {name: x for name, x in stored if type(x) is Tick.__annotations__.get(name)}
    tick = Tick(at=tenure.since, after=tenure.since, lifetime=tenure.remaining)._replace(**known)
    # A store whose clock has coarse steps gives each lease one step more.
    age = tick.lifetime + store.capabilities.clock_step - tenure.remaining
    return Record(key, tick, holder_of(tenure), tenure.owner, max(age, 0))
