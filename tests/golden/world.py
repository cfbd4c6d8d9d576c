"""What a scenario works with: an app, its store, its broker and one worker, all recorded."""

import copy
import logging
import re
import time
from contextlib import ExitStack, contextmanager
from functools import cached_property
from unittest.mock import patch

import greenlet
from celery import Celery
from celery.result import AsyncResult, EagerResult
from celery.worker import state
from kombu.exceptions import OperationalError

from celery_dlock import DlockError, SingletonTask
from celery_dlock.backends import Name
from tests.golden.broker import Broker
from tests.golden.harness import Harness
from tests.golden.store import Store
from tests.golden.trace import Trace, number, show, words
from tests.golden.worker import Run, Worker
from tests.support import lines

_LOGGED_EVENT = re.compile(r"\S+ (backend error|lost): ")


def record(scenario, clock):
    clock.reset()
    world = World(clock)
    with world.installed():
        scenario(world)
    return f"== {scenario.__name__.replace('_', ' ')}\n{world.trace.text()}"


def pause(task):
    """Give it as ``inside``, and the body stops until `World.finish`."""
    greenlet.getcurrent().parent.switch()


class World:
    #: The worker's pool, as far as the package can tell.
    pool = "solo"
    #: How long each body takes.
    body_seconds = 0.02

    def __init__(self, clock):
        self.clock, self.trace, self.harness = clock, Trace(), Harness()
        self.store, self.broker = Store(), Broker(self.trace)
        self.app = Celery("golden", broker="memory://", backend="cache+memory://")
        self.app.conf.task_publish_retry = False
        self.app.finalize()
        self._stack, self.inside = ExitStack(), None

    @contextmanager
    def installed(self):
        self.clock.background = self.harness.renew
        self.harness.set_worker_start(time.time())
        self._stack.callback(self.app.close)  # Or it might publish for a later scenario.
        self._record_results()
        handler = logging.Handler(logging.WARNING)
        handler.emit = self._log
        with (
            self.harness.installed(self.store, self._signal),
            self.broker.installed(),
            patch.object(logging.getLogger("celery_dlock"), "handlers", [handler]),
            patch.object(logging.getLogger("celery"), "handlers", [logging.NullHandler()]),
            self._stack,
        ):
            yield
            with self.trace.muted():
                self._stack.close()

    @cached_property
    def worker(self):
        worker = Worker(self.app, self.trace, self.pool)
        self._stack.enter_context(patch("os.waitid", worker.waitid, create=True))
        self._stack.callback(worker.stop)
        return worker

    def step(self, text):
        self.trace.add(">", text)

    def task(self, name="job", **options):
        def body(task, a=None, b=2):
            self.trace.add("body", f"{name}({show(a)[:20]})")
            run = greenlet.getcurrent()
            caller = run if isinstance(run, Run) else self
            inside, caller.inside = caller.inside, None
            if inside:
                inside(task)
            time.sleep(self.body_seconds)
            return "done"

        shown = {o: "function" if callable(v) else repr(v) for o, v in options.items()}
        self.step(words("task", name, **shown))
        return self.app.task(
            body, name=name, base=SingletonTask, bind=True, shared=False, **options
        )

    def call(self, text, function, *args, inside=None, **kwargs):
        """Call a function in this process, and record how it ends."""
        self.step(text)
        self.inside = inside
        try:
            result = function(*args, **kwargs)
        except (DlockError, OSError, OperationalError) as error:
            self.trace.append(f"raises {show(error)}")
            return None
        self.trace.append(f"returns {_returned(result)}")
        return result

    def deliver(self, message=0, *, inside=None, redelivered=False):
        """Deliver the broker's message at that index, or else a copy of the one given.

        ``inside`` is called with the task, in its body.
        """
        is_copy = not isinstance(message, int)
        message = copy.deepcopy(message if is_copy else self.broker.messages.pop(message))
        message["properties"]["delivery_info"]["redelivered"] = redelivered
        self.step(words("deliver", message["headers"]["id"], copy=is_copy, redelivered=redelivered))
        return self.worker.receive(message, inside)

    def run(self, task, *args, inside=None, **options):
        """Send a call and deliver it."""
        task.apply_async(args, **options)
        return self.deliver(-1, inside=inside)

    def drain(self):
        while self.broker.messages:
            self.deliver()

    def hold(self, task, *args):
        """Start a call, unrecorded, that stays in its body until `finish`."""
        with self.trace.muted():
            run = self.run(task, *args, inside=pause)
        assert not run.dead
        self.step(f"{task.name}[{run.id}] {show(args)} is in its body")
        return run

    def park(self, task, *args, **options):
        """Send a call, unrecorded, that ends up in line."""
        with self.trace.muted():
            run = self.run(task, *args, **options)
        assert run.id in [waiter.task_id for waiter in lines.stored(self.store)]
        self.step(words(f"{task.name}[{run.id}] {show(args)} is parked", **options))
        return run

    def finish(self, run, *, recorded=True):
        self.step(f"{run.id} finishes" + ("" if recorded else " (not recorded)"))
        with ExitStack() if recorded else self.trace.muted():
            run.resume()

    def die(self, run):
        self.step(f"the process of {run.id} dies")
        self.harness.stop_renewing()

    def wait(self, seconds):
        self.step(f"{number(seconds)} s pass")
        time.sleep(seconds)

    def sweep(self):
        self.step("sweep")
        assert self.worker
        self.harness.sweep()

    def revoke(self, run):
        self.step(f"the worker hears that {run.id} is revoked")
        state.revoked.add(run.id)

    def break_key(self, key):
        self.step(f"someone breaks {key}")
        for tenure in self.store.inspect(Name(key)):
            self.store.release(Name(key), tenure.owner)

    def set_down(self, part, down=True):
        self.step(f"the {part} is {'down' if down else 'back'}")
        getattr(self, part).down = down

    def _record_results(self):
        backend = self.app.backend
        write, read = backend.store_result, backend.get_task_meta

        def store_result(task_id, result, state, *args, **kwargs):
            self.trace.add("result", f"{task_id} {state} {show(result)}")
            return write(task_id, result, state, *args, **kwargs)

        def get_task_meta(task_id, *args, **kwargs):
            meta = read(task_id, *args, **kwargs)
            self.trace.add("result", f"read {task_id} -> {meta['status']}")
            return meta

        backend.store_result, backend.get_task_meta = store_result, get_task_meta

    def _signal(self, event):
        who = f"{event.task_name or 'Lock'}[{event.task_id or ''}]"
        holder = event.holder and f"{event.holder.task_id}:{event.holder.state}"
        text = words(
            *(event.kind, event.outcome, event.key, who, f"{number(event.seconds)}s"),
            holder=holder,
            reason=event.reason and f'"{event.reason}"',
        )
        self.trace.add("signal", text)

    def _log(self, record):
        if not _LOGGED_EVENT.match(text := record.getMessage()):
            # A cause in brackets is Python's wording, and a size depends on Celery's version.
            text = re.sub(r"\d+ bytes", "N bytes", re.sub(r" \(.*\)$", "", text))
            self.trace.add("log", f"{record.levelname} {text}")


def _returned(result):
    if isinstance(result, EagerResult):
        return f"{result.state} {show(result.result)}"
    return f"the result of {result.id}" if isinstance(result, AsyncResult) else show(result)
