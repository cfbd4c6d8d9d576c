"""Elapsed time, as one object that a test can replace."""

import time


class Clock:
    def now(self) -> float:
        """Seconds since an arbitrary start. It never goes back."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
