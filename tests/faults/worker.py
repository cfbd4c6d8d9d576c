"""What ``celery -A`` loads in a run's workers."""

import faulthandler
import signal
from pathlib import Path

import redis
from celery import signals
from kombu.transport.redis import Channel

from celery_dlock._admission.lines import Lines
from celery_dlock._celery.app import runtime_of
from celery_dlock._celery.worker import steps
from tests.faults import clock, sabotage
from tests.faults.app import app, journal, settings
from tests.faults.taps import around
from tests.faults.terms import PURGE_INTERVAL
from tests.support import redelivery

faulthandler.register(signal.SIGUSR2)
redelivery.look_every_second()
steps._UPKEEP_INTERVAL = PURGE_INTERVAL
if settings["sabotage"]:
    sabotage.BUILDS[settings["sabotage"]](runtime_of(app).store())


@around(Lines, "announce")
def announce_until_calm(original, *arguments):
    """Running workers keep their broker's name in the store, which the run is to see empty."""
    if not (Path(settings["folder"]) / "faults-over").exists():
        original(*arguments)


@around(Channel, "_connparams")
def refuse_if_closed(original, channel, **options):
    """With kombu 5.7, an ack left over from before a broker's restart can crash any worker."""
    if getattr(channel.connection, "client", None) is None:
        raise redis.ConnectionError("the channel is closed")
    return original(channel, **options)


@signals.worker_init.connect
def set_clock(**_):
    clock.install(clock.Offset(Path(settings["clock"])))


@signals.worker_ready.connect
def report(**_):
    journal.write("ready")
