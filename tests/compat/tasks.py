"""The same tasks on the real packages and on ours. Only the base class differs."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import celery_once
import celery_singleton
from celery.exceptions import Retry

from celery_dlock import compat
from celery_dlock.compat.celery_singleton import util

ONCE = {
    "once": {},
    "graceful": {"once": {"graceful": True}},
    "by_name": {"once": {"keys": ["name"]}},
    "by_nothing": {"once": {"keys": []}},
    "unlocked": {"once": {"keys": ["name"], "unlock_before_run": True}},
    "once_brief": {"once": {"keys": ["name"], "timeout": 2}},
    "once_unknown": {"once": {"colour": "blue"}},
}
SINGLETON = {
    "singleton": {},
    "on_name": {"unique_on": "name"},
    "on_list": {"unique_on": ["name", "label"]},
    "on_empty": {"unique_on": []},
    "raising": {"unique_on": "name", "raise_on_duplicate": True},
    "quiet": {"raise_on_duplicate": False},
    "singleton_brief": {"unique_on": "name", "lock_expiry": 2},
}


def define(app, folder):
    """Returns each flavour's tasks and public names."""
    folder = Path(folder)

    def record(event, name, label):
        with (folder / "history").open("a") as history:
            history.write(json.dumps({"event": event, "name": name, "label": label}) + "\n")

    def work(self, name, label=None, gate=None, how=None):
        record("start", name, label)
        while gate and not (folder / f"gate-{gate}").exists():
            time.sleep(0.02)
        record("end", name, label)
        if how == "fail":
            raise ValueError(name)
        if how == "again":
            return self.delay(name).id
        if how == "free and again":
            if hasattr(self, "once"):
                self.once_backend.clear_lock(self.get_key((name,)))
            else:
                self.release_lock((name,))
            return self.delay(name, "next").id
        if how in ("retry", "retry later") and not self.request.retries:
            try:
                self.retry(countdown=0 if how == "retry" else 600)
            except Exception as error:
                record("retry", name, "sent" if isinstance(error, Retry) else "refused")
                raise
        return label

    def before_start(self, task_id, args, kwargs):
        if kwargs.get("how") == "fail early":
            record("refused", args[0], None)
            raise ValueError(args[0])
        if kwargs.get("how") == "retry early" and not self.request.retries:
            raise self.retry(countdown=600)

    def flavour(prefix, once, singleton):
        # Celery calls a hook that is set on a task only if its class has one.
        hook = {"before_start": before_start, "abstract": True}
        bases = [type("Base", (base,), hook) for base in (once.QueueOnce, singleton.Singleton)]
        common = {"bind": True, "shared": False, "lazy": False}
        tasks = {
            name: app.task(name=f"{prefix}.{name}", base=base, **common, **options)(work)
            for base, table in zip(bases, (ONCE, SINGLETON), strict=True)
            for name, options in table.items()
        }
        return SimpleNamespace(
            **tasks,
            util=celery_singleton.util if prefix == "theirs" else util,
            QueueOnce=once.QueueOnce,
            AlreadyQueued=once.AlreadyQueued,
            Singleton=singleton.Singleton,
            DuplicateTaskError=singleton.DuplicateTaskError,
            clear_locks=singleton.clear_locks,
        )

    return SimpleNamespace(
        theirs=flavour("theirs", celery_once, celery_singleton),
        ours=flavour("ours", compat, compat),
    )
