"""Run as a program: migrates a lab's store in processes that are killed, each a little further on.

Prints how many were killed.
"""

import os
import signal
from itertools import cycle

from celery_dlock._admission import migration
from celery_dlock._celery.app import runtime_of
from tests.support.worker_app import app


def migrate(method, after):
    store = runtime_of(app).store()
    original = getattr(store.backend.old, method)

    def die(*args):
        if after:
            original(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(store.backend.old, method, die)
    migration.run(store.gate.lines.link)
    list(store.backend.scan())  # Converts the records.


killed = 0
for method in "remove", "convert":
    for after in cycle((False, True)):
        if not os.fork():
            migrate(method, after)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            assert code == 0
            break
        killed += 1
print(killed)
