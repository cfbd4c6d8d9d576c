"""An app with a task of another package, which annotations try to lock."""

import os

from celery import Celery, shared_task

from celery_dlock import SingletonTask, current_lease

app = Celery("shop", broker="memory://", backend="cache+memory://")
app.conf.task_annotations = {"vendor.job": {"base": SingletonTask, "lock_min_hold": 30}}


@shared_task(name="vendor.job")
def job():
    return current_lease().key


if os.environ.get("REMEDY"):
    exec(os.environ["REMEDY"])
