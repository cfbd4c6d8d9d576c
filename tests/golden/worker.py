"""A worker with no consumer loop. Celery's own strategy, request and tracer handle each message."""

import copy
import os
import pickle
import time
from collections import defaultdict
from types import SimpleNamespace

import greenlet
from billiard.einfo import ExceptionInfo
from celery import signals
from celery.concurrency import get_implementation
from celery.exceptions import WorkerLostError
from celery.worker import state

from tests.golden.harness import start_receiving_steps
from tests.golden.trace import words


class Run(greenlet.greenlet):
    """One delivery. A greenlet, so that it can stop in its body while the scenario goes on."""

    def __init__(self, receive, message, inside):
        super().__init__(receive)
        self.message, self.inside = message, inside
        self.id, self.request = message["headers"]["id"], None

    def resume(self):
        self.parent = greenlet.getcurrent()
        self.switch()


class Worker:
    time_limit = soft_time_limit = None

    def __init__(self, app, trace, pool):
        self.app, self.pool_cls, self._trace = app, get_implementation(pool), trace
        self._runs = []
        #: Whether the pool's process has exited.
        self.child_is_dead = False
        for step in app.steps["worker"]:
            self._step = step(self)
            self._step.start(self)
        self._channel = app.connection_for_read().default_channel
        self._consumer = SimpleNamespace(
            hostname="worker",
            connection_errors=(),
            event_dispatcher=SimpleNamespace(enabled=True, send=self._send_event),
            timer=SimpleNamespace(call_at=self._call_at),
            qos=SimpleNamespace(increment_eventually=lambda: None),
            controller=SimpleNamespace(state=state),
            pool=SimpleNamespace(apply_async=self._apply),
            on_task_request=self._execute,
            apply_eta_task=self._execute,
            disable_rate_limits=True,
            task_buckets=defaultdict(lambda: None),
            _limit_task=None,
            _limit_post_eta=None,
            app=app,
            strategies={},
        )
        start_receiving_steps(self._consumer)

    def receive(self, message, inside):
        received = self._channel.Message(copy.deepcopy(message), channel=self._channel)
        strategies = self._consumer.strategies
        for name in self.app.tasks.keys() - strategies.keys():
            strategies[name] = self.app.tasks[name].start_strategy(self.app, self._consumer)
        handle = strategies[received.headers["task"]]
        run = Run(lambda: handle(received, None, self._ack, self._reject, []), message, inside)
        self._runs.append(run)
        run.resume()
        return run

    def report_lost(self, run):
        """As the pool does, some time after a process has exited."""
        try:
            raise WorkerLostError("killed")
        except WorkerLostError:
            run.request.on_failure(ExceptionInfo())

    def waitid(self, *_):
        """Stands in for `os.waitid`."""
        return object() if self.child_is_dead else None

    def stop(self):
        for run in self._runs:
            run.throw()
        signals.worker_shutdown.send(sender=self)
        state.reset_state()

    def _execute(self, request):
        greenlet.getcurrent().request = request
        if not request.revoked():
            request.execute_using_pool(self._consumer.pool)

    def _apply(self, target, args, *, callback, accept_callback, **_):
        args = pickle.loads(pickle.dumps(args))  # As on the way to a process of the pool.
        accept_callback(os.getpid(), time.monotonic())
        callback(target(*args))

    def _call_at(self, eta, function, args, priority):
        self._trace.append(f"held until {self._trace.moment(eta)}")
        time.sleep(eta - time.time())
        function(*args)

    def _ack(self, *_):
        self._trace.append("ack")

    def _reject(self, logger, errors, requeue):
        self._trace.append(words("reject", requeue=requeue))

    def _send_event(self, kind, expired=False, **_):
        if kind != "task-received":
            self._trace.append(words(kind, expired=expired))
