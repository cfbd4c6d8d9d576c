from collections.abc import Callable, Hashable
from typing import NamedTuple

from celery_dlock._base.clock import Clock
from celery_dlock._core.events import Events
from celery_dlock.backends import Backend

#: Takes the timer's name, the seconds until it is due, and what to call then.
SetTimer = Callable[[Hashable, float, Callable[[], object]], None]


class Environment(NamedTuple):
    """What leases and lines work with. A test can replace each part."""

    backend: Backend
    clock: Clock
    events: Events
    #: Without timers, a timed wait lasts until the next sweep.
    set_timer: SetTimer = lambda *_: None
    #: For slow work, which must hold up neither its caller nor a timer. It takes a name too.
    run_apart: Callable[[Hashable, Callable[[], object]], object] = lambda _, work: work()
