"""Celery's tasks for ``map`` and ``starmap``. ``chunks`` is a group of the second."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any

from celery import Celery, Task, _state

#: Calls a task with each tuple of arguments, and returns the results.
Loop = Callable[[Task, list[Sequence[object]]], list[object]]
#: By task name: how it makes arguments of an item.
_ARGUMENTS: dict[str, Callable[[Any], Sequence[object]]] = {
    "celery.map": lambda item: (item,),
    "celery.starmap": tuple,
}


def replace_loop(app: Celery, applies: Callable[[Task], bool], loop: Loop) -> None:
    """For the tasks that it ``applies`` to. Celery adds its own tasks as it finalizes the app."""

    def replace(**_: object) -> None:
        for name in _ARGUMENTS:
            if (builtin := app._tasks.get(name)) and not hasattr(builtin, "_dlock_loop"):
                builtin._dlock_loop = loop
                builtin.run = wraps(builtin.run)(partial(run, name, builtin.run))

    def run(name: str, celerys: Callable[..., object], task: Any, it: Iterable[Any]) -> object:
        if applies(mapped := app.signature(task).type):
            return loop(mapped, [_ARGUMENTS[name](item) for item in it])
        return celerys(task, it)

    replace()
    app.on_after_finalize.connect(replace, weak=False, dispatch_uid=__name__)


def is_calling() -> bool:
    """Whether one of them is the innermost task of this thread."""
    task = _state.get_current_task()
    return task is not None and task.name in _ARGUMENTS
