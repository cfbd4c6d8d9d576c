"""The plumbing that the examples share. None of it is needed in a real project.

A `Stage` is a temporary folder that serves as broker, result backend and lock store, with real
Celery processes on it. Bodies write a journal there, and the examples are judged by that.
"""

import atexit
import json
import os
import secrets
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import combinations
from math import inf
from pathlib import Path
from typing import Any
from urllib.parse import quote

from celery import Celery
from celery.__main__ import main as celery_command
from kombu.transport import filesystem
from kombu.utils.json import dumps

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PATIENCE = 60
_SCRIPT = Path(__file__).resolve()


@atexit.register
def _remove_bytecode() -> None:
    for package in (".", "django_shop"):
        shutil.rmtree(_SCRIPT.parent / package / "__pycache__", ignore_errors=True)


def folder() -> Path:
    return Path(os.environ["STAGE_FOLDER"])


def settings() -> dict[str, Any]:
    """Celery's settings, the same in every process of the stage."""
    common = {
        "result_backend": f"file://{folder() / 'results'}",
        "broker_connection_retry_on_startup": True,
        "worker_enable_remote_control": False,
        "worker_prefetch_multiplier": 0,  # At its limit, a polling worker stalls for seconds.
    }
    if broker := os.environ["STAGE_BROKER"]:
        # Everything under one prefix, since the server may be in use for other things.
        return common | {
            "broker_url": broker,
            "broker_transport_options": {"global_keyprefix": f"{folder().name}:"},
            "dlock_prefix": folder().name,
        }
    return common | {
        "broker_url": "filesystem://",
        "broker_transport_options": {
            "data_folder_in": str(folder() / "queue"),
            "data_folder_out": str(folder() / "queue"),
            "control_folder": str(folder() / "control"),
            "processed_folder": str(folder() / "taken"),
            "store_processed": True,
            "polling_interval": 0.05,
        },
        "dlock_backend_url": f"sqlite:///{quote(str(folder() / 'locks.db'))}",
    }


def make_app(name: str) -> Celery:
    app = Celery(name)
    app.add_defaults(settings)
    return app


class _Channel(filesystem.Channel):
    def _put(self, queue: str, payload: Any, **_: Any) -> None:
        # kombu writes in place, so a consumer can read a message that is still empty.
        draft = folder() / f"{time.time_ns()}_{secrets.token_hex(4)}.{queue}.msg"
        draft.write_text(dumps(payload))
        draft.rename(Path(self.data_folder_out, draft.name))


filesystem.Transport.Channel = _Channel


def until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {_PATIENCE} s for {what}")
        time.sleep(0.02)


def finish(*results: Any) -> None:
    until(lambda: all(result.ready() for result in results), "the calls to end")


def pause(gate: str) -> None:
    """In a body: go on once `resume` is called. It stands for work that takes long enough."""
    until((folder() / f"gate-{gate}").exists, f"the gate {gate}")


def resume(gate: str) -> None:
    (folder() / f"gate-{gate}").touch()


def note(event: str, **facts: Any) -> None:
    line = {"event": event, "time": time.time(), "process": os.environ.get("STAGE_PROCESS")}
    with (folder() / "journal").open("a") as file:
        file.write(json.dumps(line | facts) + "\n")


def notes(event: str) -> list[dict[str, Any]]:
    lines = (folder() / "journal").read_text().split("\n")[:-1]
    return [line for line in map(json.loads, lines) if line["event"] == event]


@dataclass(frozen=True)
class Run:
    resource: str
    label: str
    worker: str
    start: float
    end: float


@contextmanager
def using(resource: str, label: str) -> Iterator[None]:
    """In a body: record a `Run`."""
    run = secrets.token_hex(8)
    note("start", run=run, resource=resource, label=label)
    try:
        yield
    finally:
        note("end", run=run)


def runs(resource: str | None = None) -> list[Run]:
    ends = {line["run"]: line["time"] for line in notes("end")}
    deaths = {line["victim"]: line["time"] for line in notes("kill")}
    return [
        Run(
            *(line["resource"], line["label"], line["process"], line["time"]),
            end=ends.get(line["run"], deaths.get(line["process"], inf)),
        )
        for line in notes("start")
        if resource in (None, line["resource"])
    ]


def started(resource: str) -> Run:
    until(lambda: runs(resource), f"a run on {resource}")
    return runs(resource)[0]


def refuse_overlaps() -> None:
    for a, b in combinations(runs(), 2):
        if a.resource == b.resource and a.start < b.end and b.start < a.end:
            sys.exit(f"OVERLAP on {a.resource}: {a.label} and {b.label} ran at once")
    print(f"Runs: {len(runs())}. No two overlapped on one resource.")


class Stage(ExitStack):
    """Leaving it, in any way, ends its processes and removes all that it stored."""

    def __init__(self, module: str, broker: str = "") -> None:
        super().__init__()
        self._module, self._broker = module, broker
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "Stage":
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]  # CELERY_BROKER_URL and its kin would beat our settings.
        path = Path(tempfile.gettempdir(), f"dlock-example-{secrets.token_hex(8)}").resolve()
        os.environ.update(STAGE_FOLDER=str(path), STAGE_BROKER=self._broker)
        try:
            for number in _SIGNALS:
                signal.signal(number, _interrupt)
            self.callback(shutil.rmtree, path, ignore_errors=True)
            path.mkdir(mode=0o700)
            for name in ("queue", "taken", "control", "results"):
                (path / name).mkdir()
            (path / "journal").touch()
            if self._broker:
                self.callback(_delete_keys, _connect(self._broker), f"{path.name}:*")
            # kombu's table of bindings is not safe for two processes to create at once.
            with make_app("stage") as app, app.connection_for_write() as connection:
                app.amqp.queues["celery"](connection.default_channel).declare()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        _ignore_signals()
        if isinstance(error, Exception):
            for log in sorted(folder().glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}", file=sys.stderr)
        super().__exit__(kind, error, traceback)

    def start_workers(self, *names: str) -> None:
        """Each has two slots, and reads both the default queue and one with its own name."""
        alone = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        for name in names:
            pool = ["--pool=threads", "--concurrency=2", f"--queues=celery,{name}"]
            self._start(name, ["worker", f"--hostname={name}", *pool, *alone])
        until(lambda: all(map(self._is_ready, names)), "the workers to start")

    def start_beats(self, *names: str) -> None:
        for name in names:
            self._start(name, ["beat", f"--schedule={name}.schedule"])

    def kill(self, name: str) -> None:
        _kill(self._processes[name])
        note("kill", victim=name)

    @contextmanager
    def frozen(self, name: str) -> Iterator[None]:
        process = self._processes[name]
        # Frozen in the middle of a write to SQLite, it would block the whole store.
        with closing(sqlite3.connect(folder() / "locks.db", timeout=_PATIENCE)) as store:
            store.execute("BEGIN IMMEDIATE")
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    def _start(self, name: str, command: Sequence[str]) -> None:
        with (folder() / f"{name}.log").open("wb") as log:
            process = self._processes[name] = subprocess.Popen(
                [sys.executable, _SCRIPT, f"--app={self._module}", *command, "--loglevel=INFO"],
                cwd=folder(),
                env={**os.environ, "STAGE_PROCESS": name},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_kill, process)

    def _is_ready(self, name: str) -> bool:
        if self._processes[name].poll() is not None:
            raise RuntimeError(f"worker {name} has stopped")
        return " ready." in (folder() / f"{name}.log").read_text()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def _connect(url: str) -> Any:
    import redis  # Slow to import, and rarely needed.

    try:
        client = redis.Redis.from_url(url, socket_timeout=5, socket_connect_timeout=5)
        client.ping()
    except (redis.RedisError, ValueError) as error:
        sys.exit(f"The broker can't be used: {error}")
    return client


def _delete_keys(client: Any, pattern: str) -> None:
    for key in client.scan_iter(pattern, count=1000):
        client.delete(key)


def _ignore_signals() -> None:
    """So that a second Ctrl-C does not cut the clean-up short."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(number: int, _: object) -> None:
    _ignore_signals()
    sys.exit(128 + number)


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    celery_command()
