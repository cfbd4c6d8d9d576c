"""The tasks that real workers run. Each body writes what it does to the lab's history."""

import ctypes
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from celery import Celery
from celery.exceptions import Reject

from celery_dlock import Lock, Rate, Shared, SingletonTask, Slots, current_lease

LATE = {"acks_late": True, "reject_on_worker_lost": True}
BY_NAME = {"unique_on": "name"}
QUEUE = {"lock_key": "res:{name}", "on_conflict": "queue"}
RETRY = {"lock_key": "res:{name}", "on_conflict": "retry"}
JOIN = {**BY_NAME, "on_conflict": "join"}
DEBOUNCE = {**BY_NAME, "on_conflict": "coalesce", "lock_debounce": 2}
PARKING = ("queue", "coalesce", "join")

#: Tasks with the same body, by their options.
OPTIONS = {
    "skip": BY_NAME,
    "skip_brief": {**BY_NAME, "lock_ttl": 2},
    "skip_long": {**BY_NAME, "lock_ttl": 600},
    "skip_late": {**BY_NAME, **LATE, "lock_ttl": 2, "track_started": True},
    "skip_to_value": {**BY_NAME, "skip_result": "skipped"},
    "raises": {**BY_NAME, "on_conflict": "raise"},
    "held": {**BY_NAME, **LATE, "lock_min_hold": 600, "lock_ttl": 2},
    "held_briefly": {**QUEUE, "lock_min_hold": 1},
    "capped": {**BY_NAME, "lock_max_hold": 2, "lock_ttl": 1.5},
    "retry": {**RETRY, "max_retries": 0},
    "retry_two": {**RETRY, "lock_limit": 2},
    "retry_impatient": {**RETRY, "lock_max_wait": 1},
    "transfer": {"lock_key": ["res:{name}", "res:{other}"], "on_conflict": "retry"},
    "queue": {**QUEUE, "max_retries": 0},
    "queue_both": {**QUEUE, "lock_key": ["res:{name}", "res:{other}"]},
    "ordered": {**QUEUE, "lock_ordered": True, "lock_ttl": 2},
    "ordered_impatient": {**QUEUE, "lock_ordered": True, "lock_max_wait": 1},
    "ordered_late": {**QUEUE, **LATE, "lock_ordered": True, "lock_ttl": 2},
    "ordered_limited": {**QUEUE, "acks_late": True, "lock_ordered": True, "time_limit": 1},
    "ordered_at_a_rate": {
        **QUEUE,
        "lock_ordered": True,
        "lock_needs": [Rate("api:{name}", "20/s")],
    },
    "reader": {"lock_key": [], "lock_needs": [Shared("res:{name}")], "lock_ttl": 600},
    "one_of_two": {**QUEUE, "lock_needs": [Slots("db:{other}", 2)]},
    "by_plan": {"lock_key": [], "lock_needs": lambda name, **_: [Slots(f"res:{name}", len(name))]},
    "export": {"lock_key": [], "lock_needs": [Slots("export", 1)]},
    "ten_a_second": {"lock_key": [], "lock_needs": [Rate("api:{name}", "10/s")]},
    "five_a_second": {"lock_key": [], "lock_needs": [Rate("api:{name}", "5/s", burst=2)]},
    "hourly": {**BY_NAME, "lock_needs": [Slots("db:{other}", 1), Rate("api:{other}", "1/h")]},
    "tenant": {"lock_key": [], "lock_needs": [Slots("db:{other}", 1), Rate("api:{name}", "1/h")]},
    "queue_brief": {**QUEUE, **LATE, "lock_ttl": 2},
    "queue_late": {**QUEUE, **LATE},
    "queue_short": {**QUEUE, "lock_ttl": 2},
    "queue_two": {**QUEUE, "lock_limit": 2},
    "queue_impatient": {**QUEUE, "lock_max_wait": 1},
    "skip_shared": {"lock_key": "res:{name}", "on_conflict": "skip"},
    "limited": {**BY_NAME, "time_limit": 3},
    "limited_softly": {**BY_NAME, "soft_time_limit": 3},
    "rated": {**RETRY, "rate_limit": "1/h"},
    "unacknowledged": {
        **QUEUE,
        "acks_late": True,
        "acks_on_failure_or_timeout": False,
        "lock_max_wait": 4,
    },
    "coalesce": {**BY_NAME, "on_conflict": "coalesce"},
    "debounced": DEBOUNCE,
    "debounced_long": {**DEBOUNCE, "lock_debounce": 600},
    "debounced_at_most": {**DEBOUNCE, "lock_debounce_max": 2.5},
    "join": JOIN,
    "join_brief": {**JOIN, "lock_ttl": 2},
    "join_held": {**JOIN, "lock_min_hold": 600},
    "join_quietly": {**JOIN, "ignore_result": True},
    "join_slowly": {**JOIN, "lock_ttl": 2, "lock_needs": [Rate("api:{name}", "12/m")]},
    "join_at_a_rate": {**JOIN, "lock_needs": [Rate("api:{name}", "1/h")]},
    "deduped": {**BY_NAME, "dedupe_on_send": True},
    "deduped_brief": {**BY_NAME, "dedupe_on_send": True, "lock_ttl": 2},
    "deduped_queue": {**BY_NAME, "dedupe_on_send": True, "on_conflict": "queue"},
    "deduped_raise": {**BY_NAME, "dedupe_on_send": True, "on_conflict": "raise"},
}


class Wary(SingletonTask):
    def before_start(self, task_id, args, kwargs):
        if kwargs.get("other") == "fail early":
            raise ValueError(args[0])
        if kwargs.get("other") == "requeue early":
            raise Reject(requeue=True)
        if kwargs.get("other") == "retry early" and not self.request.retries:
            raise self.retry(countdown=0)


def make_app(config, folder, parking=True):
    folder = Path(folder)
    app = Celery("lab", set_as_current=False)
    app.conf.update(config)

    def record(event, task, name, **more):
        line = {"event": event, "name": name, "id": task.request.id, "pid": os.getpid(), **more}
        with (folder / "history").open("a") as history:
            history.write(json.dumps({**line, "at": time.monotonic()}, default=str) + "\n")

    def pass_gate(gate):
        while gate and not (folder / f"gate-{gate}").exists():
            time.sleep(0.02)

    def on_retry(task, *_):
        (folder / f"gate-{task.request.id}-{task.request.retries}").touch()

    def await_stored_retries(task):
        """Celery publishes a retry and then stores RETRY, which could overwrite a quick SUCCESS."""
        for attempt in range(task.request.retries):
            pass_gate(f"{task.request.id}-{attempt}")

    def work(self, name, label=None, gate=None, seconds=0, how=None, other=None):
        request = self.request
        seen = {"retries": request.retries, "headers": request.headers}
        seen.update(request.delivery_info or {})
        seen.update(argsrepr=request.get("argsrepr"), expires=request.expires)
        record("start", self, name, label=label, fences=self.lease.fences, seen=seen)
        try:
            behaviours[how](self, name, gate, seconds)
        finally:
            record("end", self, name, label=label, lost=current_lease().lost)
        return label

    def rest(task, name, gate, seconds):
        time.sleep(seconds)
        pass_gate(gate)

    def spin(task, name, gate, seconds):
        while not (folder / f"gate-{gate}").exists():
            # Each look gives up the GIL for an instant, which restarts the 5 ms after which CPython
            # would hand it over. More frequent looks can keep any other thread from it for seconds.
            next_look = time.monotonic() + 0.05
            while time.monotonic() < next_look:
                pass

    def keep_the_gil(task, name, gate, seconds):
        ctypes.PyDLL(None).sleep(seconds)

    def swallow_exit(task, name, gate, seconds):
        with suppress(SystemExit):
            pass_gate(gate)
        record("swallowed", task, name)
        pass_gate(gate)

    def ignore_sigterm(task, name, gate, seconds):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pass_gate(gate)

    def fail(task, name, gate, seconds):
        pass_gate(gate)
        raise ValueError(name)

    def retry_thrice(task, name, gate, seconds):
        try:
            if task.request.retries < 3:
                raise task.retry(countdown=0, max_retries=3)
            await_stored_retries(task)
            pass_gate(gate)
        finally:
            time.sleep(seconds)  # The retry arrives while this attempt still has the key.

    def send_again(task, name, gate, seconds):
        task.delay(name, "by delay")
        app.send_task(task.name, (name, "by send_task"))
        pass_gate(gate)

    def replace(task, name, gate, seconds):
        try:
            task.replace(task.si(name, "replacement"))
        finally:
            time.sleep(seconds)

    def requeue_once(task, name, gate, seconds):
        if not task.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)

    def requeue(task, name, gate, seconds):
        time.sleep(seconds)
        raise Reject(requeue=True)

    def nest(task, name, gate, seconds):
        with Lock(task.lease.key, wait=0) as lease:
            assert lease.fence == task.lease.fence
        task(name, "inner")

    def retry_later(task, name, gate, seconds):
        if not task.request.retries:
            raise task.retry(countdown=seconds)

    def fail_once(task, name, gate, seconds):
        if not (failed := folder / f"failed-{name}").exists():
            failed.touch()
            time.sleep(seconds)
            raise ValueError(name)

    def forget_a_lock(task, name, gate, seconds):
        Lock(f"forgotten:{name}").acquire()

    def fork(task, name, gate, seconds):
        if (child := os.fork()) == 0:
            sys.exit()
        record("forked", task, name, child=child)
        pass_gate(gate)

    kinds = (
        retry_later,
        fail_once,
        requeue,
        forget_a_lock,
        fork,
        spin,
        keep_the_gil,
        swallow_exit,
        ignore_sigterm,
        fail,
        retry_thrice,
        send_again,
    )
    behaviours = {None: rest, **{f.__name__: f for f in (*kinds, replace, requeue_once, nest)}}

    def define(function, name, **options):
        return app.task(function, name=name, bind=True, shared=False, on_retry=on_retry, **options)

    def autoretry(self, name):
        record("start", self, name)
        if self.request.retries < 3:
            raise ValueError(name)
        await_stored_retries(self)
        return self.request.retries

    def any_value(self, value, extra=None):
        record("start", self, "any_value", key=self.lease.key)
        if isinstance(value, list):
            value.append("changed")
        return self.lease.key

    def link(self, previous, name):
        return [*previous, name]

    def echo(self, value):
        return value

    def note(self, *args, name):
        record("note", self, name)

    def plain(self, gate=None, seconds=0):
        rest(self, None, gate, seconds)

    locked = {"base": SingletonTask}
    has_results = str(app.conf.result_backend).startswith("redis")
    tasks = {
        name: define(work, name, **locked, **options)
        for name, options in OPTIONS.items()
        if parking or not ("lock_needs" in options or options.get("on_conflict") in PARKING)
        if has_results or options.get("on_conflict") != "join"
    }
    again = {"autoretry_for": [ValueError], "default_retry_delay": 0}
    tasks["autoretry"] = define(autoretry, "autoretry", **locked, **again)
    tasks["any_value"] = define(any_value, "any_value", **locked)
    tasks["link"] = define(link, "link", **locked, **BY_NAME)
    for name in ("deduped", "deduped_queue", "ordered") if parking else ():
        tasks[f"{name}_wary"] = define(work, f"{name}_wary", base=Wary, **OPTIONS[name])
    tasks |= {f.__name__: define(f, f.__name__) for f in (echo, note, plain)}
    app.t = SimpleNamespace(**tasks)
    return app
