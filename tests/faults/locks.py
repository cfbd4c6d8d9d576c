"""Calls that are no tasks: a `Lock` in a thread of a sender, and a pause."""

import threading
import time
from contextlib import suppress

from celery_dlock import BackendUnavailable, Lock, pause
from celery_dlock._admission.listener import Listener
from tests.faults.app import app, journal, work
from tests.faults.taps import around
from tests.faults.terms import PAUSE, TTL

_this_thread = threading.local()


def start_lock(id, name, keys, seconds):
    """To the journal, it is a task that is delivered once, to its sender."""
    journal.write("fetch", id=id, attempt=0, tag=id, delivery=id)
    threading.Thread(target=_hold, args=(id, name, *keys, seconds)).start()


def _hold(id, name, key, seconds):
    _this_thread.id = id
    app.set_current()
    journal.write("begin", delivery=id)
    while True:
        with suppress(BackendUnavailable), Lock(key, ttl=TTL) as lease:
            work(name, [key], lease, id, seconds)
            break
        journal.write("wake", id=id, wake=time.monotonic())
        time.sleep(0.1)
    app.backend.mark_as_done(id, id)
    journal.write("done", delivery=id)


@around(Listener, "_join")
def note_place(original, *arguments, **options):
    began = time.monotonic()
    original(*arguments, **options)
    journal.write("park", id=_this_thread.id, began=began)


def start_pause(key):
    asked = time.monotonic()
    with suppress(BackendUnavailable):
        pause(key, PAUSE)
        journal.write("pause", key=key, until=asked + PAUSE)
