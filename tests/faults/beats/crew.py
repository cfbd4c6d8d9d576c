"""Starts and stops a run's beats, and reads what they sent from the broker."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress

from tests.faults.beats.terms import SPEED, START
from tests.faults.clock import Offset
from tests.faults.journal import Journal
from tests.support.reaper import spawn
from tests.support.servers import ROOT
from tests.support.waiting import until

_APP = "tests.faults.beats.app"
_WORKER = "worker -P solo --without-mingle --without-gossip --without-heartbeat -Q work"


class Crew:
    def __init__(self, folder, redis, entries, *, store=None, django=False, sabotage=False):
        """``entries`` has a task for each name, and a crontab's minutes or an interval."""
        self.folder, self._redis, self._prefix = folder, redis, secrets.token_hex(4)
        self._settings = {"folder": str(folder), "prefix": self._prefix, "entries": entries}
        self._settings |= {"broker": redis.url, "store": store or redis.url}
        self._settings |= {"django": django, "sabotage": sabotage}
        self.journal, self._started = Journal(folder, "run"), Offset(folder / "started")
        self.processes, self._launches, self._starts = {}, {}, 0
        if django:
            self.python("from django.core.management import call_command as c; c('migrate')")

    def beat(self, who, skew=0, embedded=False):
        """Each start has a new schedule file, as in a container."""
        self._starts += 1
        arguments = [*_WORKER.split(), "-B"] if embedded else ["beat"]
        self._launches[who] = skew, embedded
        self._spawn(who, skew, [*arguments, "-s", str(self.folder / f"file{self._starts}")])

    def worker(self):
        self._spawn("worker", None, _WORKER.split())

    def restart(self, who):
        self.send(who, signal.SIGKILL)
        self.processes[who].wait()
        self.beat(who, *self._launches[who])

    def python(self, code):
        command = [sys.executable, "-c", f"import {_APP}\n{code}"]
        done = subprocess.run(command, cwd=ROOT, env=self._env("shell", 0), capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    def wait_until_ready(self, *names):
        for who in names or self._launches:
            began = self.processes[who].began
            self.until(lambda w=who, t=began: self.journal.latest("ready", who=w).get("at", 0) > t)

    def start_clocks(self):
        self.wait_until_ready()
        self._started.set(time.monotonic())

    @property
    def clock(self):
        return START + SPEED * (time.monotonic() - self._started.get())

    def fault_at(self, number, entry, step):
        (self.folder / f"{number.name} {entry} {step}").touch()

    def send(self, who, number):
        with suppress(ProcessLookupError):
            if self.processes[who].poll() is None:
                os.killpg(self.processes[who].pid, number)

    def lines(self, event):
        return [line for line in self.journal.read() if line["event"] == event]

    def messages(self, entry=None):
        queued = self._redis.client.lrange(f"{self._prefix}celery", 0, -1)
        headers = [json.loads(message)["headers"] for message in reversed(queued)]
        stamps = [each["stamp"] | {"id": each["id"]} for each in headers]
        return [stamp for stamp in stamps if entry in (None, stamp["entry"])]

    def until(self, condition):
        return until(condition, what=self.logs)

    def logs(self):
        return "\n".join(f"{x.name}:\n{x.read_text()[-3000:]}" for x in self.folder.glob("*.log"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for who, process in self.processes.items():
            self.send(who, signal.SIGKILL)
            process.wait()

    def _env(self, who, skew):
        settings = json.dumps(self._settings | {"who": who, "skew": skew})
        return {**os.environ, "BEATS": settings, "C_FORCE_ROOT": "1"}

    def _spawn(self, who, skew, arguments):
        command = [sys.executable, "-m", "celery", "-A", _APP, *arguments, "-l", "INFO"]
        began = time.monotonic()
        with (self.folder / f"{who}.log").open("ab") as log:
            process = spawn(command, cwd=ROOT, env=self._env(who, skew), stdout=log, stderr=log)
        self.processes[who], process.began = process, began
