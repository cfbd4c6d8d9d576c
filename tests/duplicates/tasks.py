"""For ``--include``: tasks that remember a success, cancel an older run, or collect calls."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

from celery.exceptions import Ignore

from celery_dlock import SingletonTask
from tests.line.tasks import record

LATE = {"acks_late": True, "reject_on_worker_lost": True, "lock_ttl": 2}
REMEMBER = {"lock_remember": 600, "on_conflict": "queue"}


def add_tasks(app, folder):
    folder = Path(folder)

    def pass_gate(gate):
        while gate and not (folder / f"gate-{gate}").exists():
            time.sleep(0.01)

    def work(self, name, label=None, gate=None, how=None, stop_gate=None):
        record(folder, "start", name, label=label, pid=os.getpid())
        try:
            pass_gate(gate)
            if how == "fail":
                raise ValueError(label)
            if how == "retry" and not self.request.retries:
                raise self.retry(countdown=1)
        finally:
            record(folder, "stopping", name, label=label)
            pass_gate(stop_gate)
            record(folder, "end", name, label=label)
        return label

    def index(self, name, ids, label=None, gate=None, how=None):
        record(folder, "start", name, ids=ids, label=label, pid=os.getpid())
        pass_gate(gate)
        if how == "fail":
            raise ValueError(name)
        if how == "ignore":
            raise Ignore
        if how == "retry" and not self.request.retries:
            raise self.retry(countdown=0.2)
        if how == "retry odd" and not self.request.retries:
            raise self.retry(args=(name, [id for id in ids if id % 2]), countdown=0.2)
        record(folder, "end", name, ids=ids)
        return ids

    collecting = {
        "collect": {},
        "collect_five": {"lock_collect_max": "5"},
        "collect_late": LATE,
        "collect_quietly": {"lock_debounce": 1},
        "collect_until_full": {"lock_debounce": 600, "lock_collect_max": 5},
        "collect_at_most": {"lock_debounce": 1, "lock_debounce_max": 1.5},
    }
    options = {
        "remember": REMEMBER,
        "remember_late": {**REMEMBER, **LATE},
        "remember_ordered": {**REMEMBER, "lock_ordered": True},
        "remember_briefly": {**REMEMBER, "lock_remember": 1},
        "remember_raise": {**REMEMBER, "on_conflict": "raise"},
        "remember_join": {**REMEMBER, "on_conflict": "join"},
        "cancel": {"on_conflict": "cancel", "lock_ttl": 600},
        "cancel_late": {"on_conflict": "cancel", **LATE},
    }
    common = {"base": SingletonTask, "bind": True, "shared": False, "unique_on": "name"}
    tasks = {x: app.task(work, name=x, **common, **own) for x, own in options.items()}
    common |= {"on_conflict": "coalesce", "lock_collect": "ids"}
    tasks |= {x: app.task(index, name=x, **common, **own) for x, own in collecting.items()}
    return SimpleNamespace(**tasks)


if "LAB" in os.environ:
    from tests.support.worker_app import app, settings

    add_tasks(app, settings["folder"])
