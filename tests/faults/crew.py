"""The workers, the senders and the observer. Each start of one has a new name in the journal."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack, suppress

import psutil

from tests.faults.clock import Offset
from tests.faults.terms import CANCEL_QUEUE, SLOTS
from tests.support.proxy import Proxy
from tests.support.servers import ROOT, Server
from tests.support.waiting import until

_STACK = "Current thread 0x"


class _Member(Server):
    """It has its own proxy to each server of the store, which is ``distance`` seconds away."""

    def __init__(self, seat, journal, settings, ports, distance):
        super().__init__()
        self.seat, self._journal, self._settings = seat, journal, dict(settings)
        self._starts, self._distance, self._closing = 0, distance, ExitStack()
        self.proxies = [self._closing.enter_context(Proxy(port)) for port in ports]
        self._settings["proxies"] = routes = {x.target_port: x.port for x in self.proxies}
        address = json.dumps([settings["store"], settings["options"]])
        address = re.sub(r"\d+", lambda x: str(routes.get(int(x[0]), x[0])), address)
        self._settings["store"], self._settings["options"] = json.loads(address)
        self.heal()

    def heal(self):
        for proxy in self.proxies:
            proxy.heal()
            proxy.delay = self._distance / 2

    @property
    def name(self):
        return f"{self.seat}.{self._starts}"

    @property
    def running(self):
        return self.process.poll() is None

    def start(self):
        self._starts += 1
        self.environment = {
            "FAULT_RUN": json.dumps({**self._settings, "name": self.name}),
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
            "C_FORCE_ROOT": "1",
            # Restarts are many, and without bytecode each would spend seconds compiling.
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(ROOT / "__pycache__"),
        }
        return super().start()

    def answers(self):
        return self._journal.latest("ready", who=self.name)

    def __exit__(self, *_):
        with suppress(FileNotFoundError):
            shutil.copy(self.folder / "log", f"{self._settings['folder']}/{self.seat}.log")
        super().__exit__()
        self._closing.close()


class Worker(_Member):
    """It has its own wall clock."""

    def __init__(self, *member, pool):
        super().__init__(*member)
        self.pool, self.clock = pool, Offset(self.folder / "clock")
        self._settings |= {"clock": str(self.folder / "clock"), "threads": pool == "threads"}

    def command(self):
        return [
            *(sys.executable, "-m", "celery", "-A", "tests.faults.worker", "worker"),
            *("-P", self.pool, "-c", SLOTS, "-n", self.name, "-l", "INFO"),
            *("-Q", "celery" if self.pool == "threads" else f"celery,{CANCEL_QUEUE}"),
            *("--without-mingle", "--without-gossip", "--without-heartbeat"),
        ]

    def children(self):
        return {child.pid for child in psutil.Process(self.process.pid).children()}

    def log_stacks(self):
        before = self.logs().count(_STACK)
        self.send(signal.SIGUSR2)
        processes = 1 + len(self.children())
        with suppress(AssertionError):  # One may exit first.
            until(lambda: self.logs().count(_STACK) >= before + processes, timeout=1)

    def stop(self):
        if self.process and self.process.returncode is None:
            with suppress(ProcessLookupError):  # Children may outlive the main process.
                os.killpg(self.process.pid, signal.SIGKILL)
        super().stop()


class Sender(_Member):
    """It makes the calls with these numbers. A successor goes on after the last that was begun."""

    def __init__(self, *member, numbers):
        super().__init__(*member)
        self._numbers = numbers

    def command(self):
        return [sys.executable, "-m", "tests.faults.sender"]

    def start(self):
        numbers = self._numbers
        if last := self._journal.latest("call", who=self.name):
            numbers = self._numbers = numbers[numbers.index(last["number"]) + 1 :]
        self._settings["numbers"] = [numbers.start, numbers.stop, numbers.step]
        return super().start()


class Observer(_Member):
    def command(self):
        return [sys.executable, "-m", "tests.faults.observer"]
