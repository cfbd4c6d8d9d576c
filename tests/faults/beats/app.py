"""What ``celery -A`` loads in a run's beats. Their clocks are skewed, and run fast."""

import datetime
import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import celery.app.base
import celery.beat
from celery import Celery, signals
from celery.schedules import crontab

from celery_dlock import SingletonTask, dedupe_beat
from celery_dlock._celery.beat import gate, record
from tests.faults import clock
from tests.faults.beats.terms import SPEED, START, TTL
from tests.faults.journal import Journal
from tests.faults.taps import around

settings = json.loads(os.environ["BEATS"])
folder = Path(settings["folder"])
journal = Journal(folder, settings["who"])
gate.TTL, gate.GRACE = TTL, TTL / 5

app = Celery("beats", broker=settings["broker"])
app.conf.update(
    dlock_backend_url=settings["store"],
    dlock_prefix=settings["prefix"],
    broker_transport_options={"global_keyprefix": settings["prefix"]},
    result_expires=None,
    beat_max_loop_interval=3,
    task_routes={"locked": {"queue": "work"}, "reserved": {"queue": "work"}},
    beat_schedule={
        name: {"task": task, "args": [name], "schedule": crontab(x) if isinstance(x, str) else x}
        for name, (task, x) in settings["entries"].items()
    },
)
if not settings["sabotage"]:
    dedupe_beat(app)


@app.task(name="plain")
def plain(entry): ...


@app.task(name="locked", base=SingletonTask)
def locked(entry):
    journal.write("ran", entry=entry)


@app.task(name="reserved", base=SingletonTask, dedupe_on_send=True, on_conflict="queue")
def reserved(entry):
    journal.write("ran", entry=entry)


class FastOffset:
    """The clock stands still until the run has started it."""

    started = clock.Offset(folder / "started")

    def get(self):
        elapsed = time.monotonic() - self.started.get() if self.started.get() else 0
        return START + settings["skew"] + SPEED * elapsed - clock._true_time()


if settings["skew"] is not None:
    clock.install(FastOffset())
    # A schedule file can't hold an instance of the clock's own class.
    celery.app.base.datetime.fromtimestamp = datetime.datetime.fromtimestamp
    # Celery 5.3 reads the time in this way.
    celery.app.base.datetime.utcnow = lambda: datetime.datetime.utcfromtimestamp(time.time())
    scaled = {"sleep": lambda seconds: time.sleep(max(seconds / SPEED, 0.01))}
    celery.beat.time = SimpleNamespace(**vars(time) | scaled)

if settings["django"]:
    import django.conf

    options = {"timeout": 30, "transaction_mode": "IMMEDIATE"}
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db", "OPTIONS": options}
    django.conf.settings.configure(
        INSTALLED_APPS=["django_celery_beat"], DATABASES={"default": database}, TIME_ZONE="UTC"
    )
    django.setup()
    from django_celery_beat import schedulers, tzcrontab

    fast = tzcrontab.datetime = django.utils.timezone.datetime = celery.app.base.datetime
    schedulers.datetime = SimpleNamespace(**vars(datetime) | {"datetime": fast})
    app.conf.beat_scheduler = schedulers.DatabaseScheduler


def reach(step, entry):
    """If the run has asked for a fault at this step, the first beat to get here has it."""
    for number in signal.SIGKILL, signal.SIGSTOP:
        with suppress(FileNotFoundError):
            (folder / f"{number.name} {entry} {step}").unlink()
            journal.write("fault", kind=number.name, step=step, entry=entry, beat=settings["who"])
            os.killpg(0, number)


@around(record, "write")
def write(original, store, key, tick, *rest, **terms):
    reach("acquired", tick.entry)
    written = original(store, key, tick, *rest, **terms)
    if not tick.unconfirmed:
        reach("confirmed", tick.entry)
    return written


@signals.before_task_publish.connect
def stamp(body, headers, **_):
    entry = body[0][0]
    headers["stamp"] = {"entry": entry, "beat": settings["who"], "clock": time.time()}
    headers["stamp"]["at"] = time.monotonic()
    reach("recorded", entry)


@signals.after_task_publish.connect
def published(body, **_):
    reach("published", body[0][0])


@signals.task_postrun.connect
def ended(**_):
    journal.write("ended")


@signals.beat_init.connect
def report(**_):
    journal.write("ready")
