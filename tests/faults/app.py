"""The Celery app of a run's workers and senders, set up from their environment."""

import json
import math
import os
import socket
import time
from pathlib import Path

import redis
from celery import Celery

from celery_dlock import Rate, Shared, SingletonTask, Slots
from celery_dlock._admission import arrival, latest, limits, parking
from celery_dlock._celery.results import Results
from celery_dlock._conditions import retrying
from celery_dlock._core import markers
from tests.faults import taps
from tests.faults.counter import Counters
from tests.faults.journal import Journal
from tests.faults.terms import (
    API,
    API_BURST,
    API_INTERVAL,
    CANCEL_QUEUE,
    COLLECT_MAX,
    DATABASE,
    DATABASE_SLOTS,
    DEBOUNCE,
    DEBOUNCE_MAX,
    KINDS,
    REMEMBER,
    RESERVATION_TTL,
    TTL,
    keys_of,
)

_STEP = 0.1

settings = json.loads(os.environ["FAULT_RUN"])
journal = Journal(Path(settings["folder"]), settings["name"])
counters = Counters(redis.Redis.from_url(settings["results"]))
taps.install(journal)
# What outlives its call does so only briefly here, since the run is to see the store empty.
_lifetime = settings["mark_lifetime"]
Results.marker_lifetime = arrival._REMEMBERED = latest._REMEMBERED = limits._ASKED_FOR = _lifetime
parking._GROUPED_FOR = _lifetime
retrying._TTL = RESERVATION_TTL
taps.around(markers, "done")(lambda original, _, *outcome: original(_lifetime, *outcome))

app = Celery("faults", broker=settings["broker_url"], backend=settings["results"])
app.conf.update(
    dlock_backend_url=settings["store"],
    dlock_backend_options={**settings["options"], "timeout": TTL / 3},
    dlock_ttl=TTL,
    broker_transport_options=settings["transport_options"],
    broker_connection_retry_on_startup=True,
    task_publish_retry_policy={"max_retries": 300, "interval_start": 0.2, "interval_max": 0.2},
    worker_prefetch_multiplier=1,
    worker_lost_wait=1,
    worker_enable_remote_control=False,
    worker_enable_prefetch_count_reduction=False,  # See "RabbitMQ" in the manual's "Brokers".
)


@taps.around(socket, "getaddrinfo")
def through_proxy(original, host, port, *rest, **options):
    """For an address that is in no URL: a Sentinel names the primary."""
    return original(host, settings["proxies"].get(str(port), port), *rest, **options)


def work(name, keys, lease, delivery, seconds, items=(), fails=False):
    kind = KINDS[name]
    if kind.need == "rate":
        fences = {}
    else:
        fences = {key: lease.fences[key] if kind.shared else lease.fence for key in keys}

    def note(event, **facts):
        # Timed before the question, so a lease that is not lost was still held at that time.
        journal.write(event, at=time.monotonic(), lost=lease.lost, delivery=delivery, **facts)

    note("start", kind=name, fences=fences, items=items)
    guarded = {key: fence for key, fence in fences.items() if kind.limit_on(key) == 1}
    values = {key: counters.read(key, fence) for key, fence in guarded.items()}
    steps = math.ceil(seconds / _STEP)
    try:
        for _ in range(steps):  # It carries on after a loss, to leave the fence something to stop.
            time.sleep(seconds / steps)
            note("step")
    finally:
        if kind.policy == "cancel":  # It is slow to stop, and the next must wait for that.
            time.sleep(_STEP)
            note("step")
    refused = [
        key
        for key, value in values.items()
        if value is None or not counters.write(key, fences[key], value + 1)
    ]
    note("end", refused=refused, fails=fails)


def body(task, a, b, seconds, items=()):
    """Its value names this run, so a joiner's result shows whose it is."""
    delivery = taps.delivery_of(task.request)
    fails = KINDS[task.name].remembers and b == 0
    work(task.name, keys_of(task.name, a, b), task.lease, delivery, seconds, items, fails)
    if fails:
        raise ArithmeticError("this run is meant to fail")
    if task.request.retries < KINDS[task.name].retries:
        raise task.retry(countdown=0)
    return delivery


def naming_of(kind):
    match kind.need:
        case "reader":
            return {"lock_key": [], "lock_needs": [Shared(*kind.shared)]}
        case "rate":
            return {"lock_key": [], "lock_needs": [Rate(API, 1, per=API_INTERVAL, burst=API_BURST)]}
        case "slots":
            return {"lock_key": kind.shared[0], "lock_needs": [Slots(DATABASE, DATABASE_SLOTS)]}
    return {"lock_key": list(kind.shared)} if kind.shared else {"unique_on": "a"}


def options_of(kind):
    parks = kind.policy in ("queue", "coalesce")
    debounce = {"lock_debounce": DEBOUNCE, "lock_debounce_max": DEBOUNCE_MAX}
    options = {
        **naming_of(kind),
        **(debounce if kind.debounced else {}),
        "on_conflict": "retry" if parks and not settings["parking"] else kind.policy,
        "lock_limit": kind.limit,
        "lock_min_hold": kind.min_hold,
        "lock_max_wait": kind.max_wait,
        "lock_ordered": kind.ordered,
        "dedupe_on_send": kind.dedupe,
        "reservation_ttl": RESERVATION_TTL,
        "acks_late": kind.acks_late,
        "reject_on_worker_lost": kind.acks_late,
        "lock_remember": REMEMBER if kind.remembers else None,
    }
    if kind.policy == "collect":
        collect = {"lock_collect": "items", "lock_collect_max": COLLECT_MAX}
        return options | debounce | collect | {"on_conflict": "coalesce", "lock_ordered": False}
    return options | ({"queue": CANCEL_QUEUE} if kind.policy == "cancel" else {})


for name, kind in KINDS.items():
    is_elsewhere = kind.policy == "lock" or (kind.policy == "cancel" and settings.get("threads"))
    if not is_elsewhere and (settings["parking"] or not kind.needs_a_line):
        app.task(body, name=name, base=SingletonTask, bind=True, **options_of(kind))
