"""In a worker that imports this, Celery never hears that a call has ended, though it is stored."""

import time

from celery.signals import task_postrun


@task_postrun.connect
def linger(**_):
    time.sleep(600)
