"""Celery marks a replacement and also the rest of its chain, and a marked call is never skipped.

A worker can't tell the two apart. So the mark is taken off the rest as the replacement is sent.
"""

from celery import Celery, current_task

from celery_dlock._celery.internals import canvas, workflows
from celery_dlock._celery.locking import is_locked


def before_publish(body: object, **_: object) -> None:
    if not (current_task and current_task.request.chain and workflows.is_extending_the_canvas()):
        return
    rest = canvas.rest_of_chain(current_task.request, protocol=2)
    following = {call["options"].get("task_id") for call, _ in rest} - {None}
    for node in canvas.carried_by(body):
        calls = [call for call, _ in canvas.calls_in(node)]
        follows = calls and calls[0]["options"].get("task_id") in following
        if follows and any(_may_be_locked(current_task.app, call["task"]) for call in calls):
            node["options"].pop(workflows.REPLACED, None)


def _may_be_locked(app: Celery, name: str) -> bool:
    return name not in app.tasks or is_locked(app.tasks[name])
