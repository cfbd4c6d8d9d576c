"""For ``--include``: a task with ``lock_stop_on_loss``. The threads pool refuses it."""

import socket
import time

from celery import shared_task

from celery_dlock import SingletonTask


def _receive():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.recv(1)


def _compute():
    while True:
        sum(range(1000))


WAYS = {"sleep": lambda: time.sleep(600), "receive": _receive, "compute": _compute, "end": str}


@shared_task(
    name="stops",
    base=SingletonTask,
    lock_key="stops",
    on_conflict="retry",
    lock_stop_on_loss=True,
    lock_ttl=3,
    autoretry_for=(Exception,),
)
def stops(way):
    print(f"began to {way}")
    try:
        WAYS[way]()
    finally:
        time.sleep(0.15)
        print(f"cleaned up after {way}")
