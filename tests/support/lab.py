"""An app, its real workers, and the history that their bodies write."""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import celery
import pytest

from celery_dlock._admission.state import messages_of
from celery_dlock._celery.app import runtime_of
from celery_dlock.backends._step import Batch, Put, Step
from tests.support.lines import parked
from tests.support.reaper import spawn
from tests.support.servers import ROOT
from tests.support.tasks import make_app
from tests.support.waiting import until

stores_revocations = pytest.mark.skipif(
    celery.VERSION[:3] < (5, 6, 2), reason="Celery stores REVOKED only as it discards the message"
)


class Worker:
    """A worker process, with the members that pytest-celery expects of a container."""

    def __init__(self, lab, *arguments, pool="prefork", slots=3, environment=None, folder=ROOT):
        self.name = self.id = f"w{secrets.token_hex(4)}"
        self.celeryconfig = {}
        self._log = lab.folder / f"{self.name}.log"
        command = [sys.executable, "-m", "celery", "-A", "tests.support.worker_app", "worker"]
        command += ["-P", pool, "-c", str(slots), "-n", self.name, "-l", "INFO", *arguments]
        with self._log.open("wb") as log:
            self.process = spawn(
                [*command, "--without-mingle", "--without-gossip", "--without-heartbeat"],
                cwd=folder,
                env={**os.environ, "LAB": lab.settings, "C_FORCE_ROOT": "1", **(environment or {})},
                stdout=log,
                stderr=log,
            )

    @property
    def status(self):
        return "running" if self.process.poll() is None else "exited"

    def logs(self):
        return self._log.read_text()

    def ready(self):
        until(lambda: " ready." in self.logs() or self.status == "exited", what=self.logs)
        assert " ready." in self.logs(), self.logs()
        return True

    def reload(self):
        pass

    def kill(self, signal="SIGKILL"):
        self.send(getattr(sys.modules["signal"], signal))

    def send(self, number):
        """To the main process and its children."""
        with suppress(ProcessLookupError):
            if self.process.returncode is None:
                os.killpg(self.process.pid, number)

    def teardown(self):
        self.send(signal.SIGKILL)
        self.process.wait()


class Lab:
    def __init__(self, folder, broker_url, result_backend, parking=True, **config):
        self.folder = folder
        self.queue = f"q{secrets.token_hex(4)}"
        self.config = {
            "broker_url": broker_url,
            "result_backend": result_backend,
            "task_default_queue": self.queue,
            "control_exchange": self.queue,
            "event_exchange": f"{self.queue}.events",
            "dlock_prefix": self.queue,
            "accept_content": ["json", "pickle", "msgpack", "yaml"],
            "broker_connection_retry_on_startup": True,
            **config,
        }
        arguments = {"config": self.config, "folder": str(folder), "parking": parking}
        self.settings = json.dumps(arguments)
        self.app = make_app(**arguments)
        self.t = self.app.t
        self.workers = []
        if consumer := getattr(self.app.backend, "result_consumer", None):
            # Celery unsubscribes when a result is collected. That can be in the middle of another
            # command, which deadlocks redis-py, or after the server has stopped.
            consumer.cancel_for = lambda task_id: None
        (folder / "history").touch()
        (folder / "accepted").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.teardown()
            print(worker.logs()[-6000:])
        self.app.close()

    def start(self, *arguments, count=1, **options):
        started = [Worker(self, *arguments, **options) for _ in range(count)]
        self.workers += started
        assert all(worker.ready() for worker in started)
        return started[0] if count == 1 else started

    def command(self, *arguments):
        """Run ``celery dlock`` in a process of its own."""
        line = [sys.executable, "-m", "celery", "-A", "tests.support.worker_app", "dlock"]
        environment = os.environ | {"LAB": self.settings}
        return subprocess.run(
            [*line, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
        )

    def logs(self):
        return "".join(worker.logs() for worker in self.workers)

    def history(self, name, event=None):
        lines = map(json.loads, (self.folder / "history").read_text().split("\n")[:-1])
        return [x for x in lines if x["name"] == name and event in (None, x["event"])]

    def seen(self, name, event="start", count=1):
        """Wait for that many such events, and return the last."""
        until(lambda: len(self.history(name, event)) >= count, what=lambda: self.logs()[-6000:])
        return self.history(name, event)[count - 1]

    def labels(self, name):
        return [line["label"] for line in self.history(name, "start")]

    def most_at_once(self, name):
        running = most = 0
        for line in self.history(name):
            running += {"start": 1, "end": -1}.get(line["event"], 0)
            most = max(most, running)
        return most

    def hold(self, task, name, **arguments):
        """Start a run that keeps its key until `open` is called."""
        before = len(self.history(name, "start"))
        result = task.delay(name, "holder", gate=name, **arguments)
        self.seen(name, count=before + 1)
        self.accepted(result)
        return result

    def accepted(self, result, count=1):
        """Wait until a worker's main process has heard that the call has started.

        Until then Celery takes it for one that has not, and would send it again at a shutdown.
        """
        noted = self.folder / "accepted"
        until(lambda: noted.read_text().count(result.id) >= count, what=self.logs)

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def park(self, task, name, *args, **options):
        """Send a call, and wait until it is in line."""
        before = self.waiting(task, name)
        result = task.apply_async((name, *args), **options)
        until(lambda: self.waiting(task, name) > before, what=self.logs)
        return result

    def waiting(self, task, name):
        return len(parked(self.backend, task.keys_for(name)[0]))

    @property
    def backend(self):
        return runtime_of(self.app).store().backend

    def message_of(self, waiter):
        return runtime_of(self.app).store().gate.message_of(waiter)

    def copier_of(self, waiter):
        """A function that publishes the waiter's message, as the sweep does if no one answers."""
        return partial(
            runtime_of(self.app).wake, waiter, self.message_of(waiter), None, redelivered=False
        )

    def replace_message(self, waiter, text):
        self.backend.apply(Step([Batch((), [Put(messages_of(waiter), waiter.id, "", text, 0)])]))

    def take_message(self, queue=None):
        """Take the next message off a queue that no worker reads."""
        with self.app.connection_for_write() as connection:
            bound = self.app.amqp.queues[queue or self.queue](connection.default_channel)
            bound.declare()
            return bound.get(no_ack=True, accept=["json"])

    def capture(self, task, *args, **kwargs):
        """A call's result, and a function that delivers its one message each time it is called."""
        side = f"{self.queue}.side"
        result = task.apply_async(args, kwargs, queue=side)
        message = until(lambda: self.take_message(side))
        return result, lambda: self.deliver(message)

    def deliver(self, message):
        with self.app.producer_or_acquire() as producer:
            producer.publish(
                message.body,
                routing_key=self.queue,
                declare=[self.app.amqp.queues[self.queue]],
                content_type=message.content_type,
                content_encoding=message.content_encoding,
                headers=message.headers,
                correlation_id=message.properties["correlation_id"],
            )

    def logged(self, result, text, count=1):
        """Wait until the workers have said this of the call that many times."""
        until(lambda: self.logs().count(f"[{result.id}] {text}") >= count, what=self.logs)


def outcome(result):
    """The final state and the value or exception."""
    until(result.ready, what=lambda: f"{result} to end; it is {result.state}")
    return result.state, result.result


def value(result):
    state, returned = outcome(result)
    assert state == "SUCCESS", returned
    return returned
