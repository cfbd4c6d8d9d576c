"""Starts processes that end when this one does, even if this one is killed.

A second process, the reaper, reads their ids from a pipe, and kills them when the pipe closes.
The kernel's parent-death signal would not do: `setpriv` clears it, and children don't inherit it.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache

import psutil

_ID_SIZE = 4


def spawn(command, **options):
    """As `subprocess.Popen`, in a new session."""
    pipe = _reaper().stdin
    process = subprocess.Popen(command, start_new_session=True, **options)
    pipe.write(process.pid.to_bytes(_ID_SIZE, "big"))
    return process


@cache
def _reaper():
    # In a session of its own, so that it outlives a signal to the test run's process group.
    return subprocess.Popen(
        [sys.executable, __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )


def _signal_groups(groups, number):
    """Returns the groups that still have a member."""
    alive = set()
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            alive.add(group)
    return alive


def _read_groups():
    """Returns the process groups that are left when the pipe closes."""
    groups = set()
    while True:
        # An empty group's id may be given to a stranger in time, so forget it at once.
        groups = _signal_groups(groups, 0)
        if select.select([sys.stdin], [], [], 0.5)[0]:
            if not (data := os.read(sys.stdin.fileno(), _ID_SIZE)):
                return groups
            groups.add(int.from_bytes(data, "big"))


def _kill(groups):
    # The children of PostgreSQL and RabbitMQ leave the group. Stopped, it starts no more of them.
    groups = _signal_groups(groups, signal.SIGSTOP)
    descendants = []
    for leader in groups:
        with suppress(psutil.NoSuchProcess):
            descendants += psutil.Process(leader).children(recursive=True)
    _signal_groups(groups, signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _kill(_read_groups())
