"""Validates an argument as ``pydantic=True`` will. Celery keeps the options for it in a closure."""

import copy
import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import Task


def validator_of(task: Task | type[Task]) -> Callable[[str, object], object] | None:
    """A function that gives the model for a parameter's value, or else that value."""
    wrapper = inspect.unwrap(task.run, stop=_is_celerys)
    if not _is_celerys(wrapper):
        return None
    known = _closure(wrapper)
    known |= _closure(known["validate_argument"]) if "validate_argument" in known else {}
    # Since Celery 5.7, the sender turns a model into a dict.
    sends = getattr(wrapper, "dump_arguments", None)
    dump = _closure(sends)["dump_argument"] if sends else lambda name, value: value
    context = {
        **known["context"],
        "celery_app": known["app"],
        "celery_task_name": known["task_name"],
    }
    models = _models_of(wrapper.__wrapped__)

    def validate(name: str, value: object) -> object:
        if model := models.get(name):
            # What is not valid is the body's to refuse. A validator may change what it is given.
            with suppress(Exception):
                sent = dump(name, value)
                sent = sent if isinstance(sent, model) else copy.deepcopy(sent)
                return model.model_validate(sent, strict=False, context=context)
        return value

    return validate


def _is_celerys(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return bool(code and code.co_name == "wrapper" and "task_fun" in code.co_freevars) and (
        function.__globals__["__name__"] == "celery.app.base"
    )


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(getattr(function, "__func__", function)).nonlocals)


def _models_of(function: Any) -> dict[str, Any]:
    from celery.utils.annotations import annotation_issubclass, get_optional_arg
    from pydantic import BaseModel

    hints = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
    with suppress(NameError, AttributeError, TypeError):
        hints |= typing.get_type_hints(function)
    hints = {name: get_optional_arg(hint) or hint for name, hint in hints.items()}
    return {name: hint for name, hint in hints.items() if annotation_issubclass(hint, BaseModel)}
