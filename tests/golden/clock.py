"""Makes a whole process repeatable: its clocks, its pauses and its random values."""

import itertools
import math
import time
from contextlib import contextmanager
from datetime import datetime, timedelta
from unittest.mock import patch

import kombu.serialization  # noqa: F401 (its C extensions must see the real datetime)
from freezegun import freeze_time

# Halfway between two of the store's milliseconds, so that no rounding error ends a lease.
_START = datetime(2030, 1, 1, microsecond=500)


class Clock:
    """Time passes only in `sleep`, which does what falls due on the way."""

    def __init__(self, frozen):
        self._frozen = frozen
        self.reset()

    def reset(self):
        self._frozen.move_to(_START)
        self._plans = []
        #: Does the background work that is due, and returns the seconds until there is more.
        self.background = lambda: math.inf

    def after(self, seconds, action):
        self._plans.append((time.time() + seconds, action))
        self._plans.sort(key=lambda plan: plan[0])

    def sleep(self, seconds):
        end = time.time() + seconds
        while True:
            while self._plans and self._plans[0][0] <= time.time() + 1e-6:
                self._plans.pop(0)[1]()
            idle = max(self.background(), 0.001)
            if (left := end - time.time()) < 1e-6:
                return
            planned = [moment - time.time() for moment, _ in self._plans]
            self._frozen.tick(timedelta(seconds=min(left, idle, *planned)))


@contextmanager
def freeze():
    # Tokens count upwards, so that the older of two wins a tie however many were made between.
    counter = itertools.count(1)
    with (
        freeze_time(_START) as frozen,
        patch("time.sleep", (clock := Clock(frozen)).sleep),
        patch("random.uniform", max),
        patch("os.urandom", lambda size: (next(counter) % 256**size).to_bytes(size, "big")),
        patch("socket.gethostname", lambda: "host"),
    ):
        yield clock
