"""Wakes 200 greenlets that listen on one backend. Arguments: library, URL, options as JSON."""

import sys

if sys.argv[1] == "gevent":
    from gevent import monkey

    monkey.patch_all()
else:
    import eventlet

    eventlet.monkey_patch()

import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from celery_dlock.backends import open_backend
from celery_dlock.backends._step import Batch, Notify, Step

IDS = [f"{number:x}" for number in range(200)]
backend = open_backend(sys.argv[2], json.loads(sys.argv[3]), secrets.token_hex(4))
asleep, told = threading.Semaphore(0), set()


def listen(id):
    with backend.listen(id) as sleep:
        sleep(0.01)
        asleep.release()
        while id not in told:
            sleep(600)


files = len(list(Path("/dev/fd").iterdir()))
with ThreadPoolExecutor(len(IDS)) as greenlets:
    listeners = [greenlets.submit(listen, id) for id in IDS]
    assert all(asleep.acquire(timeout=60) for _ in IDS)
    assert len(list(Path("/dev/fd").iterdir())) < files + 20
    for id in IDS:
        told.add(id)
        backend.apply(Step([Batch((), [Notify(id)])]))
    for listener in listeners:
        listener.result()
print("done")
