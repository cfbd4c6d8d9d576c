"""Celery signals for what happens to locks.

Each is sent with ``event=``, an `Event`, and with the task's name as its sender. Each has its own
thread, so a receiver can hold up only the later events of its own signal.
"""

import os

from celery.utils.dispatch import Signal

from celery_dlock._base.native import mutex
from celery_dlock._celery import internals
from celery_dlock._core.events import Event, Kind
from celery_dlock._process.runtime import runtime

__all__ = ["Event", "backend_error", "lock_acquired", "lock_conflict", "lock_lost", "lock_released"]


def _signal(name: str, kind: Kind) -> Signal:
    signal = Signal(name=name, providing_args=["event"])
    # Celery's own lock may be green, and a fork may copy it while the relay's thread has it.
    internals.replace_lock(signal, mutex())
    os.register_at_fork(after_in_child=lambda: internals.replace_lock(signal, mutex()))
    relay = runtime.relay(name, lambda event: signal.send(event.task_name, event=event))

    def forward(event: Event) -> None:
        if event.kind == kind and signal.receivers:
            relay.put(event)

    runtime.events.subscribers.append(forward)
    return signal


#: A key was acquired.
lock_acquired = _signal("lock_acquired", "acquired")
#: A key was released, even if its lease had been lost.
lock_released = _signal("lock_released", "released")
#: A call found its key held. ``event.outcome`` says what became of it.
lock_conflict = _signal("lock_conflict", "conflict")
#: A lease ended under its holder, whose body may still be running.
lock_lost = _signal("lock_lost", "lost")
#: The backend did not answer.
backend_error = _signal("backend_error", "backend_error")
