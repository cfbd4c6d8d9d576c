"""A test run that is killed leaves no server and no worker running."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.reaper import spawn
from tests.support.servers import ROOT
from tests.support.waiting import until

pytestmark = pytest.mark.server

# PostgreSQL changes its user, and its children leave its session. Frozen, they notice nothing.
RUN = """
import pathlib, sys, tempfile
tempfile.tempdir = sys.argv[1]
from tests.support.databases import PostgreSQL
from tests.support.lab import Lab
from tests.support.servers import Redis

PostgreSQL().start().freeze()
redis = Redis().start()
Lab(pathlib.Path(sys.argv[1]), redis.url, redis.url).start(slots=1)
print("ready", flush=True)
sys.stdin.read()
"""


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_killed_run_ends_its_own_processes_and_no_others(redis_server):
    # Unlike pytest's own folders, this one is open to the user that PostgreSQL runs as.
    command = [sys.executable, "-c", RUN, redis_server.folder]
    with spawn(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"ready\n"
        started = psutil.Process(run.pid).children(recursive=True)
        names = {process.name() for process in started}
        os.killpg(run.pid, signal.SIGKILL)
    try:
        assert {"postgres", "redis-server"} <= names
        until(lambda: not any(map(is_running, started)), timeout=20, what=lambda: started)
    finally:
        for process in filter(is_running, started):
            process.kill()
    assert redis_server.client.ping()
