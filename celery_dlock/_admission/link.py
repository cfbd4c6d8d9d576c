"""This process's way to a store that takes steps, and what it has learnt of that store's time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from celery_dlock._admission import rates
from celery_dlock._admission.couriers import PassTimer
from celery_dlock._admission.state import View
from celery_dlock._core.environment import Environment
from celery_dlock.backends import StepBackend
from celery_dlock.backends._step import Alone, Batch, Read, Step

#: A request that takes longer says more of an outage than of the distance.
_SLOWEST = 0.25
#: If the only reply so far took this long, it has told the store's time too roughly.
_ROUGH = 0.06
#: The two clocks may drift apart by this share of the time that passes.
_DRIFT = 0.001


@dataclass
class Known:
    """Shared by all links of a process to one store."""

    #: How long a request has lately taken, or a little more.
    round_trip: float = 0.0
    #: This host's monotonic time less the store's time, and when that was worked out.
    offset: float = math.inf
    measured: float = 0.0
    is_rough: bool = False
    #: The waitlists of earlier releases have been moved.
    is_migrated: bool = False
    #: By another name of a broker, the name that its workers use. And when they were last read.
    aliases: dict[str, str] = field(default_factory=dict)
    aliases_read: float = -math.inf
    #: The brokers and queues to which a waiter has been sent, or whose workers know the name.
    introduced: set[tuple[str, str]] = field(default_factory=set)
    #: For a pool child, which may be replaced before its timer is due.
    pass_timer: PassTimer | None = None
    #: By process id: what its listeners share.
    presence: dict[int, Any] = field(default_factory=dict)


class Link:
    def __init__(self, env: Environment, backend: StepBackend, known: Known) -> None:
        """``backend`` is that of ``env``, or stands in for it."""
        self.env, self.backend, self.known, self.clock = env, backend, known, env.clock

    @property
    def lead(self) -> float:
        """How long before a rate's next start a waiter is woken."""
        return rates.LEAD + 2 * self.known.round_trip

    def ask(
        self, batches: Sequence[Batch] = (), reads: Sequence[Read] = ()
    ) -> tuple[Sequence[int], View]:
        """Returns each batch's stamp, which is 0 if it was not applied, and what was read."""
        sent = self.clock.now()
        now, stamps, found = self.backend.apply(Step(batches, reads))
        self._learn(sent, received := self.clock.now(), now / 1e6)
        return stamps, View.of(reads, found, now, received)

    def ask_alone(self, alone: Alone) -> int | View:
        """The stamp, or else what is in the way."""
        if isinstance(reply := self.backend.apply_alone(alone), int):
            return reply
        return View.of(alone.step.reads, reply.found, reply.now, self.clock.now())

    def now(self) -> int:
        """The store's time."""
        return self.ask()[1].now

    def local(self, at: int) -> float:
        """The monotonic time at which the store's clock will have reached ``at``."""
        if self.known.is_rough:
            self.now()
        return at / 1e6 + self.known.offset

    def _learn(self, sent: float, received: float, now: float) -> None:
        known, took = self.known, min(received - sent, _SLOWEST)
        known.round_trip += (took - known.round_trip) * (0.3 if took > known.round_trip else 0.1)
        known.is_rough = known.offset == math.inf and took > _ROUGH
        # The quickest reply has told the time best, unless the store's clock has since gone back.
        best = known.offset + (received - known.measured) * _DRIFT
        known.offset, known.measured = max(min(best, received - now), sent - now), received
