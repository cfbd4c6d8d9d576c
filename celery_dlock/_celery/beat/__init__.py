"""`dedupe_beat`: any number of beats run, and each tick is sent once.

record.py     the last tick of each entry, as the store keeps it
entries.py    what an entry's schedule says
gate.py       whether this beat sends a tick, and the steps of sending it
message.py    makes a repeated tick recognisable to a locked task
scheduler.py  puts the gate into a scheduler of any class
"""

import weakref

from celery import Celery, signals

from celery_dlock._celery.internals import beat as internals
from celery_dlock._process.runtime import runtime
from celery_dlock.errors import ConfigurationError


def dedupe_beat(app: Celery) -> None:
    """Let any number of this app's beats run at once. Each tick of each entry is sent by one.

    Call it where the app is made, so that it has run by the time that beat starts.
    """
    if not isinstance(app, Celery):
        raise ConfigurationError(f"dedupe_beat takes a Celery app, not {app!r:.80}")
    runtime.state_of(internals.unwrapped(app), _Hook)


class _Hook:
    def __init__(self, app: Celery) -> None:
        self._app = weakref.ref(app)
        signals.beat_init.connect(self._on_start, dispatch_uid=f"celery_dlock.beat.{id(self)}")

    def _on_start(self, sender: internals.Service, **_: object) -> None:
        if internals.unwrapped(sender.app) is self._app():
            # Only a beat pays for importing Celery's schedulers.
            from celery_dlock._celery.beat.scheduler import install

            install(sender.scheduler)
