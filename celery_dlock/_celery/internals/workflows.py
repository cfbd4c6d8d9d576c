"""The parts of Celery that `exclusive` uses and that Celery does not document.

``tests/unit/test_workflow_internals.py`` says what each function relies on.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any

from celery import Task
from celery.app import trace
from celery.worker.consumer import Consumer
from kombu.serialization import loads, prepare_accept_content

#: Is given a message, as Celery's consumer would give it.
Strategy = Callable[..., object]
#: A message's body, its content type and its encoding.
Content = tuple[Any, str | None, str | None]
#: On a result backend without native chords, this task polls until a chord's header has ended.
CHORD_POLLER = "celery.chord_unlock"
#: Returns one of its arguments.
PASS_ON = "celery.accumulate"
#: The option with which Celery marks a replacement, and all that follows it.
REPLACED = "replaced_task_nesting"


def add_strategy(consumer: Consumer, name: str, strategy: Strategy) -> None:
    """Have the worker accept messages with this name, though no task has it."""
    consumer.strategies[name] = strategy


class _With:
    """An object, with one attribute replaced."""

    def __init__(self, original: object, **attribute: object) -> None:
        vars(self).update(attribute, _original=original)

    def __getattr__(self, name: str) -> object:
        return getattr(self._original, name)


def strategy_with(task: Task, consumer: Consumer, submit: Callable[..., object]) -> Strategy:
    """The task's usual strategy, except that it calls ``submit`` for the pool's ``apply_async``."""
    stand_in = _With(consumer, pool=_With(consumer.pool, apply_async=submit))
    return Task.start_strategy(task, task.app, stand_in)


def refuse_unknown(consumer: Consumer, message: object, name: str) -> None:
    consumer.on_unknown_task(None, message, KeyError(name))


def prepare_for_pool(task: Task, hostname: str | None) -> None:
    """As a pool's child does for the tasks that it has at its start."""
    app = task.app
    task.__trace__ = trace.build_tracer(task.name, task, app.loader, hostname, app=app)


def run_traced(
    task: Task, request: dict[str, Any], content: Content, around: Callable[..., object]
) -> object:
    """Run a request as a pool does, but call ``around(body, *args, **kwargs)`` for the body.

    Celery has no hook that can stop the body of a task whose class it is not part of.
    """
    app, (payload, content_type, encoding) = task.app, content
    if content_type:
        accept = prepare_accept_content(app.conf.accept_content)
        payload = loads(payload, content_type, encoding, accept=accept)
    args, kwargs, embedded = payload
    request.update(args=args, kwargs=kwargs, is_eager=False, **embedded or {})
    tracer = trace.build_tracer(task.name, task, app.loader, request.get("hostname"), app=app)
    celerys = inspect.unwrap(tracer)  # Sentry wraps it.
    body = celerys.__closure__[celerys.__code__.co_freevars.index("fun")]
    body.cell_contents = partial(around, body.cell_contents)
    result, failed, runtime, described = tracer(request["id"], args, kwargs, request)
    return (1, result, runtime) if failed else (0, described, runtime)


def is_extending_the_canvas() -> bool:
    """Whether this is inside ``replace`` or ``add_to_chord``. Their messages don't always say."""
    return _is_inside(Task.replace.__code__, Task.add_to_chord.__code__)


def is_replacing() -> bool:
    return _is_inside(Task.replace.__code__)


def _is_inside(*methods: CodeType) -> bool:
    frame: FrameType | None = sys._getframe()
    ids = set(map(id, methods))  # Code objects are slow to compare, and lines to look up.
    while frame and id(frame.f_code) not in ids:
        frame = frame.f_back
    return frame is not None
