"""Where a call's headers come from, besides the options of ``apply_async``."""

from celery import Task, _state, signals
from celery.app.amqp import AMQP
from celery.app.task import Context


def is_celerys_own(name: str) -> bool:
    """Whether Celery keeps a header of this name out of ``request.headers``."""
    others = ("lang", "task", "argsrepr", "kwargsrepr", "compression")
    return name in vars(Context) or name in others


def of_running_calls() -> dict[str, object]:
    """Those of the tasks that run in this thread. An inner one's come before an outer one's."""
    requests = (
        request for task in _state._task_stack.stack for request in task.request_stack.stack
    )
    return {name: x for request in requests for name, x in (request.headers or {}).items()}


def may_be_added(task: Task, after: type) -> bool:
    """Whether code other than Celery's sees a message once class ``after`` has passed it on."""
    classes, app = type(task).__mro__, task.app
    later = classes[classes.index(after) + 1 : classes.index(Task)]
    return (
        any("apply_async" in vars(each) for each in later)
        or not (_is_celerys(Task.apply_async) and _is_celerys(app.send_task))
        or type(app.amqp) is not AMQP
        or not all(map(_is_ours, signals.before_task_publish._live_receivers(task.name)))
    )


def _is_ours(receiver: object) -> bool:
    return str(getattr(receiver, "__module__", "")).startswith("celery_dlock.")


def _is_celerys(method: object) -> bool:
    """By where its code is, since a wrapper takes on the name of what it wraps."""
    return str(getattr(method, "__globals__", {}).get("__name__")).startswith("celery.app.")
