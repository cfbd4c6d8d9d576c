"""When each body ran. Bodies append to a file, which costs less than a request."""

import atexit
import fcntl
import os
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_RECORD = struct.Struct("ddq")
#: In place of a body's seconds: it lasts for as long as `holding` does.
HOLD = -1

if "BENCHMARK_RUNS" not in os.environ:  # Workers inherit it.
    os.environ["BENCHMARK_RUNS"] = tempfile.mkstemp(prefix="dlock-runs-")[1]
    atexit.register(os.unlink, os.environ["BENCHMARK_RUNS"])
_PATH = Path(os.environ["BENCHMARK_RUNS"])
_FILE = os.open(_PATH, os.O_WRONLY | os.O_APPEND)


class Run(NamedTuple):
    start: float
    end: float
    n: int


def body(n: int = 0, seconds: float = 0, data: object = None) -> None:
    started = time.monotonic()
    if seconds > 0:
        time.sleep(seconds)
    os.write(_FILE, _RECORD.pack(started, time.monotonic(), n))
    if seconds == HOLD:
        with _PATH.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)


@contextmanager
def holding(send: Callable[[int, float], object], calls: int = 1) -> Iterator[None]:
    """Calls that run until the block ends, so that others wait behind them."""
    clear()
    with _PATH.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        for n in range(calls):
            send(-1 - n, HOLD)
        wait_for(calls)
        yield
        clear()


def clear() -> None:
    os.truncate(_PATH, 0)


def so_far() -> list[Run]:
    return sorted(map(Run._make, _RECORD.iter_unpack(_PATH.read_bytes())))


def wait_for(calls: int, interval: float = 0.05) -> list[Run]:
    until(lambda: _PATH.stat().st_size >= calls * _RECORD.size, interval)
    return so_far()


def until(condition: Callable[[], object], interval: float = 0.05) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the worker did not finish")
        time.sleep(interval)
