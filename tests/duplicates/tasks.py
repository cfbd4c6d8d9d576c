"""For ``--include``: tasks that remember a success, cancel an older run, or collect calls."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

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
    return SimpleNamespace(**tasks)


if "LAB" in os.environ:
    from tests.support.worker_app import app, settings

    add_tasks(app, settings["folder"])
