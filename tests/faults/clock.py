"""A wall clock that the run can set from outside, for all of a worker's processes at once."""

import datetime
import mmap
import sys
import time

_true_time, _TrueDatetime = time.time, datetime.datetime
#: With a wrong clock it would redeliver every worker's messages, and so excuse any repeat.
_SPARED = "kombu.transport.redis"


class Offset:
    """Seconds, in a file that every process maps."""

    def __init__(self, path):
        with path.open("a+b") as file:
            file.truncate(8)
            self._cell = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")

    def get(self):
        return self._cell[0]

    def set(self, seconds):
        self._cell[0] = seconds


class _LikeDatetime(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _TrueDatetime)


def install(offset):
    """Call it once Celery and the library are imported."""

    def shifted():
        return _true_time() + offset.get()

    class Datetime(_TrueDatetime, metaclass=_LikeDatetime):
        @classmethod
        def now(cls, tz=None):
            return _TrueDatetime.fromtimestamp(shifted(), tz)

    time.time, time.time_ns = shifted, lambda: int(shifted() * 1e9)
    for name, module in sys.modules.copy().items():
        if name.startswith(("celery", "kombu")) and name != _SPARED:
            for attribute, value in vars(module).copy().items():
                if value is _true_time or value is _TrueDatetime:
                    setattr(module, attribute, shifted if value is _true_time else Datetime)
