"""Finds our options on a task that lacks our base class, and so would run unlocked."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType

from celery import Task

from celery_dlock._celery.config.options import NAMES, Defaults
from celery_dlock._celery.internals import settings as internals
from celery_dlock._core.policies import POLICIES


def stray_options(task: Task) -> list[str]:
    """An option that the task's own classes declare or read is theirs."""
    given = {**vars(type(task)), **vars(task)}
    base = given.get("base")  # From `task_annotations`.
    found = ["base"] if isinstance(base, type) and issubclass(base, Defaults) else []
    names = [name for name in NAMES if hasattr(type(task), name) or name in given]
    if not names:
        return found
    classes = [each for each in type(task).__mro__ if each not in (Task, object)]
    left_alone = {*_read_by(classes), *internals.annotated_on_all(task.app), *dir(task.app.Task)}
    # A base class that names one of our policies, and never reads it, was meant to be ours.
    policy = str(inspect.getattr_static(task, "on_conflict", "")).strip().lower()
    if "on_conflict" in left_alone or all(policy != known.name for known in POLICIES):
        left_alone |= {name for each in classes[1:] for name in vars(each)}
    return found + [name for name in names if name not in left_alone]


def _read_by(classes: list[type]) -> Iterator[object]:
    """The attributes and constants that their methods name. A decorated body is no method."""
    for each in classes:
        if "__wrapped__" not in vars(each):
            for member in vars(each).values():
                if code := _code_of(member):
                    yield from _names_in(code)


def _code_of(member: object) -> CodeType | None:
    match member:
        case property():
            return _code_of(member.fget)
        case cached_property():
            return _code_of(member.func)
        case classmethod() | staticmethod():
            return _code_of(member.__func__)
        case FunctionType():
            return getattr(inspect.unwrap(member), "__code__", None)
    return None


def _names_in(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else [constant]
