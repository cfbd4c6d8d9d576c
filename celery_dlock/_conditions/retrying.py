"""A call that waits in the broker is in no line, so it leaves a note for operators to see.

Each note is a brief lease in a record of its own. It excludes no one.
"""

from contextlib import suppress

from celery_dlock._conditions.base import Condition, Timing
from celery_dlock._core.call import Call
from celery_dlock._process.store import Store
from celery_dlock.backends import Claim, Name
from celery_dlock.errors import BackendUnavailable

FACET = "retrying"
#: Several times the longest pause between two tries, since the message may meet a backlog.
_TTL = 30.0
_MOST_KEYS = 10


class Retrying(Condition):
    def when_waiting(self, call: Call, store: Store, timing: Timing) -> None:
        parks = call.options.policy.parks and store.can_park
        if parks or timing.due > _TTL:
            return
        info = call.caller.info(since=call.header.since, keys=call.keys[:_MOST_KEYS])
        with suppress(BackendUnavailable):
            store.backend.acquire(_name(call), Claim(FACET, _TTL, info))

    def when_done(self, call: Call, store: Store) -> None:
        """Not when it starts, which would keep its key idle for one more request."""
        if call.header.waits:
            with suppress(BackendUnavailable):
                store.backend.release(_name(call), FACET)


def _name(call: Call) -> Name:
    return Name(call.key, f"{FACET}.{call.tag}")
