"""Tells the store, from the renewer's thread, that the bodies of woken calls have started."""

from collections import deque
from typing import NamedTuple

from celery_dlock._admission.gate import Beginning, Gate
from celery_dlock._base.clock import Clock
from celery_dlock._leases.lease import HeldLease
from celery_dlock._leases.renewer import REQUEST_PAUSE, Renewer
from celery_dlock.errors import BackendUnavailable

#: This long after the start. For a shorter body the release does it, which saves a request.
_DELAY = 0.01
_BATCH = 100


class _Untold(NamedTuple):
    held: HeldLease
    beginning: Beginning
    due: float


class Beginnings:
    def __init__(self, gate: Gate, renewer: Renewer, clock: Clock) -> None:
        self._gate, self._renewer, self._now = gate, renewer, clock.now
        self._untold: deque[_Untold] = deque()

    def add(self, held: HeldLease, beginning: Beginning) -> None:
        self._untold.append(_Untold(held, beginning, self._now() + _DELAY))
        self._renewer.once(self._tell, _DELAY)

    def _tell(self) -> None:
        """Once one is due, the others go with it."""
        batch, pause = list[_Untold](), 0.0
        while self._untold and len(batch) < _BATCH:
            held, _, due = self._untold[0]
            if not (held.closed or held.inherited):
                if due > self._now() and not batch:
                    break
                batch.append(self._untold[0])
            self._untold.popleft()
        try:
            if batch:
                self._gate.begin([each.beginning for each in batch])
        except BackendUnavailable:
            self._untold.extendleft(reversed(batch))
            pause = REQUEST_PAUSE
        if self._untold:
            self._renewer.once(self._tell, max(self._untold[0].due - self._now(), pause))
