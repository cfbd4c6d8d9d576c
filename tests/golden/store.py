"""A memory store that can fail. The traces say nothing of the requests that it gets."""

import time
from dataclasses import replace

from celery_dlock.backends import Name
from celery_dlock.backends._memory import MemoryBackend
from celery_dlock.backends._step import Put


class Store(MemoryBackend):
    #: Every request fails.
    down = False
    #: The next ``"acquire"`` of a key, or ``"release"`` of a record, takes effect and then fails.
    loses_reply_to = None

    def __init__(self):
        super().__init__("golden://", "dlock", clock=lambda: time.monotonic())

    @property
    def capabilities(self):
        return replace(super().capabilities, across_processes=True)

    def release(self, *args, **kwargs):
        return self._unless_lost("release", super().release(*args, **kwargs))

    def _apply(self, step):
        if self.down:
            raise self.unavailable("down")
        changes = (change for batch in step.batches for change in batch.changes)
        acquires = any(isinstance(x, Put) and x.name == Name(x.name.key) for x in changes)
        return self._unless_lost(acquires and "acquire", super()._apply(step))

    def _unless_lost(self, request, reply):
        if request == self.loses_reply_to:
            self.loses_reply_to = None
            raise self.unavailable("no reply")
        return reply
