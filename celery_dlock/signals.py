"""Celery signals for what happens to locks.

Each is sent with ``event=``, an `Event`, and with the task's name as its sender. Each has its own
thread, so a receiver can hold up only the later events of its own signal.
"""

import os

from celery.utils.dispatch import Signal

from celery_dlock._core.events import Event, Kind, subscribers
from celery_dlock._native import mutex
from celery_dlock._relay import Relay

__all__ = ["Event", "backend_error", "lock_acquired", "lock_conflict", "lock_lost", "lock_released"]

_routes: dict[Kind, tuple[Signal, Relay]] = {}


def _signal(name: str, kind: Kind) -> Signal:
    signal = Signal(name=name, providing_args={"event"})

    def replace_lock() -> None:
        # Celery's own may be green, and a fork may copy it while the relay's thread has it.
        signal.lock = mutex()

    replace_lock()
    os.register_at_fork(after_in_child=replace_lock)
    _routes[kind] = signal, Relay(name, lambda event: signal.send(event.task_name, event=event))
    return signal


#: A key was taken.
lock_acquired = _signal("lock_acquired", "acquired")
#: A key was given back, also after it was lost.
lock_released = _signal("lock_released", "released")
#: A call found its key taken. ``event.outcome`` says what became of it.
lock_conflict = _signal("lock_conflict", "conflict")
#: A lease ended under its holder, whose body may still be running.
lock_lost = _signal("lock_lost", "lost")
#: The backend did not answer.
backend_error = _signal("backend_error", "backend_error")


def _forward(event: Event) -> None:
    signal, relay = _routes[event.kind]
    if signal.receivers:
        relay.put(event)


subscribers.append(_forward)
