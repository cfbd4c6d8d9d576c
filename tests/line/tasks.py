"""For ``--include``: tasks that differ in what they need, and a record of each store request."""

import json
import os
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from celery_dlock import Quota, Rate, Shared, SingletonTask, Slots
from celery_dlock._admission import gate as the_gate
from celery_dlock._admission import sweep
from celery_dlock._admission.sweep import Sweep
from celery_dlock._celery.app import runtime_of

KEYLESS = {"lock_key": []}
QUEUE = {"lock_key": "key:{name}", "on_conflict": "queue"}
PER_TENANT = {"lock_key": "key:{name}:{tenant}", "on_conflict": "queue"}
ONE_SLOT = Slots("slots:{name}", 1)
#: Always free, and so slow that no start on a busy machine is late enough to be booked again.
ROOMY = Rate("rate:{name}", "1/m", burst=1000)
STEADY = Rate("rate:{name}", "40/s")


def add_tasks(app, folder):
    folder = Path(folder)

    def number(name):
        return json.loads((folder / f"number-{name}").read_text())

    def work(self, name, label=None, tenant=None, cost=1, gate=None, seconds=0, load=None):
        record(folder, "start", name, label=label, tenant=tenant, cost=cost)
        time.sleep(seconds)
        while gate and not (folder / f"gate-{gate}").exists():
            time.sleep(0.01)
        record(folder, "end", name, label=label, cost=cost)
        return label

    def needing(need):
        return {**KEYLESS, "lock_needs": lambda name, cost, **_: [need(name, cost)]}

    options = {
        "key": QUEUE,
        "ordered": {**QUEUE, "lock_ordered": True},
        "slot": {**KEYLESS, "lock_needs": [ONE_SLOT]},
        "slot_own_key": {"lock_needs": [ONE_SLOT]},
        "slot_and_rate": {**KEYLESS, "lock_needs": [ONE_SLOT, ROOMY]},
        "all_three": {**QUEUE, "lock_needs": [ONE_SLOT, ROOMY]},
        "both_keys": {"lock_key": ["key:{name}", "key:{name}:{tenant}"], "on_conflict": "queue"},
        "reader": {**KEYLESS, "lock_ttl": 3, "lock_needs": [Shared("key:{name}")]},
        "brief_key": {**QUEUE, "lock_ttl": 1.5},
        "fair_slot": {**KEYLESS, "lock_fair_by": "{tenant}", "lock_needs": [ONE_SLOT]},
        "fair_rate": {**KEYLESS, "lock_fair_by": "{tenant}", "lock_needs": [STEADY]},
        "fair_key": {**QUEUE, "lock_fair_by": lambda tenant, **_: tenant},
        "tenant_key_slot": {**PER_TENANT, "lock_needs": [ONE_SLOT]},
        "tenant_key_rate": {**PER_TENANT, "lock_needs": [STEADY]},
        "tenant_slots": {"lock_needs": [Slots("own:{name}:{tenant}", 2), ONE_SLOT]},
        "weighed": needing(lambda name, cost: Slots(f"slots:{name}", 3, cost=cost)),
        "quota": needing(lambda name, cost: Quota(f"quota:{name}", 10, per=1, cost=cost)),
        "costly_rate": needing(lambda name, cost: Rate(f"rate:{name}", "20/s", cost=cost)),
        "deployed": {**QUEUE, "lock_limit": os.environ.get("LAB_LIMIT", "1")},
        "quota_by_file": needing(lambda name, _: Quota(f"quota:{name}", number(name), per=3600)),
        "slots_by_file": needing(lambda name, _: Slots(f"slots:{name}", number(name))),
        "rate_by_file": needing(lambda name, _: Rate(f"rate:{name}", number(name))),
    }
    define = {"base": SingletonTask, "bind": True, "lazy": False, "shared": False}
    return SimpleNamespace(
        **{k: app.task(work, name=f"line.{k}", **define, **x) for k, x in options.items()}
    )


def record(folder, event, name, **more):
    line = {"event": event, "name": name, "at": time.monotonic(), **more}
    with (folder / "history").open("a") as history:
        history.write(json.dumps(line) + "\n")


_quiet = threading.local()


def record_requests(backend, folder, looks=True):
    """As they are sent. The sweep's are left out, since no call causes them.

    The test's own process leaves out its ``looks``, with which it waits for the line to fill.
    """

    def recording(apply, step):
        is_left_out = getattr(_quiet, "now", False)
        if (looks or getattr(step, "batches", True)) and not is_left_out:
            record(folder, "request", "store")
        _quiet.now = True  # One of the two may call the other.
        try:
            return apply(step)
        finally:
            _quiet.now = is_left_out

    backend._apply = partial(recording, backend._apply)
    backend.apply_alone = partial(recording, backend.apply_alone)


def _mark_sweeps():
    run = Sweep.run

    def marked(self):
        _quiet.now = True
        try:
            return run(self)
        finally:
            _quiet.now = False

    Sweep.run = marked


if "LAB" in os.environ:
    from tests.support.worker_app import app, settings

    add_tasks(app, settings["folder"])
    if os.environ.get("LAB_HURRIES"):
        sweep._VISIT_INTERVAL = sweep._LOOK_INTERVAL = 0.5
    if os.environ.get("LAB_COUNTS"):
        _mark_sweeps()
        the_gate._HANDOVER = 5.0  # A machine that stalls for longer than usual costs a request.
        record_requests(runtime_of(app).store().backend, Path(settings["folder"]))
