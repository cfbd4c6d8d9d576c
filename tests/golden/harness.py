"""All that the golden traces know of the package's private modules.

When those are moved or renamed, this file changes and no other one here does.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from celery_dlock._admission import changes, gate, state, transitions
from celery_dlock._celery.app import find_courier
from celery_dlock._celery.worker import steps
from celery_dlock._celery.workflow.worker import Receiver
from celery_dlock._core.environment import Environment
from celery_dlock._leases.renewer import Renewer
from celery_dlock._process.runtime import runtime
from celery_dlock._process.store import Store
from celery_dlock.backends._step import Batch, Put, Step
from tests.support import lines


def start_receiving_steps(consumer):
    """Those of exclusive workflows."""
    Receiver(consumer).start(consumer)


class _Renewer(Renewer):
    def _wake_by(self, moment):
        """There is no thread to wake."""


class Harness:
    """Does on demand what the package does on its threads."""

    def __init__(self):
        self._renewer, self._loops = _Renewer(runtime.clock), []

    @contextmanager
    def installed(self, store, on_event):
        """Every lock goes to ``store``, and each event to ``on_event`` as it happens."""
        self._store = store
        env = Environment(store, runtime.clock, runtime.events)
        runtime.overrides.append(Store(env, self._renewer, find_courier))
        runtime.events.subscribers.append(on_event)
        try:
            with patch.object(steps, "Loop", self._loop):
                yield
        finally:
            runtime.events.subscribers.remove(on_event)
            runtime.overrides.pop()

    def renew(self):
        """Renew leases and repeat failed calls. Returns the seconds until more is due."""
        return self._renewer.tick() - runtime.clock.now()

    def stop_renewing(self):
        """As if the process that holds the leases had died or frozen."""
        self._renewer.reset()

    def set_worker_start(self, unix_time):
        runtime.started = unix_time

    def sweep(self):
        self._loops[0]()

    def monitor_children(self):
        self._loops[2]()

    def without_room_in_lines(self):
        return patch.object(gate, "LONGEST_LINE", 1)

    def change_the_waiter(self, **fields):
        [waiter] = lines.stored(self._store)
        self._store.apply(
            Step([transitions.change(waiter, changes.renewed(waiter, **fields)).batch])
        )

    def damage_the_line(self):
        """Cut its one message short, and put a row that can't be read ahead of it."""
        [waiter] = lines.stored(self._store)
        message = Put(state.messages_of(waiter), waiter.id, "", '{"body": "', 0)
        self._store.apply(Step([Batch((), [message, Put(*waiter.lines, "bad", "", "?", 0)])]))

    def _loop(self, tick, interval):
        self._loops.append(tick)
        return SimpleNamespace(tick_now=lambda: None, stop=lambda: None)
