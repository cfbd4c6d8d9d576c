"""Turns a pydantic model into plain data.

A model's own dump would not do for a key. It masks secrets, leaves out excluded fields and those of
a subclass, and lists a set in an order that differs between processes.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

_COLLECTIONS = (list, tuple, set, frozenset)
#: The ids of the values that contain this one. An excluded field may point back to one of them.
_Outer = tuple[int, ...]


def is_model(value: object) -> bool:
    return hasattr(type(value), "__pydantic_serializer__") and hasattr(value, "model_dump")


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def dumped(model: Any) -> Any:
    """What a template or a key function reads: the dump, with a digest for each secret."""
    if hasattr(model, "__json__"):
        return model.__json__()
    has_secret = any(is_secret(part) for _, part in _parts(model))
    return whole(model) if has_secret else model.model_dump(mode="json")


def classes_in(value: object) -> list[str]:
    """The class of each model in the value, with its place."""
    found = ((place, part) for place, part in _parts(value) if is_model(part))
    return sorted(f"{place}={type(part).__qualname__}" for place, part in found)


def whole(value: Any, generated: bool = True, outer: _Outer = ()) -> Any:
    """All of a value, with a digest for each secret. For most models that equals their dump.

    Without ``generated``, it leaves out what a ``default_factory`` may make anew each time.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if id(value) in outer:
        return None
    outer = (*outer, id(value))
    if is_secret(value):
        text = json.dumps(_revealed(value.get_secret_value()), sort_keys=True)
        return f"secret({hashlib.sha256(text.encode()).hexdigest()[:32]})"
    if is_model(value):
        return _model(value, generated, outer)
    if isinstance(value, Mapping):
        names = _jsonable(dict.fromkeys(value))
        return dict(zip(names, (whole(x, generated, outer) for x in value.values()), strict=True))
    if isinstance(value, _COLLECTIONS):
        listed = [whole(item, generated, outer) for item in value]
        return sorted(listed, key=json.dumps) if isinstance(value, set | frozenset) else listed
    if dataclasses.is_dataclass(type(value)):
        return whole(_fields(value), generated, outer)
    return _jsonable(value)


def _model(model: Any, generated: bool, outer: _Outer) -> Any:
    dump = model.model_dump(mode="json")
    if model.__pydantic_root_model__:
        with suppress(ValueError):
            return whole(model.root, generated, outer)
        return dump
    # The dump has the computed fields, and those that only the model's serializers can write.
    data = dump if isinstance(dump, dict) else {"": dump}
    for name, value in _fields(model).items():
        if not generated and _is_generated(model, name, value):
            data.pop(name, None)
            continue
        with suppress(ValueError):
            data[name] = whole(value, generated, outer)
    return data


def _is_generated(model: Any, name: str, value: object) -> bool:
    field = type(model).model_fields.get(name)
    if not (field and field.default_factory) or name in model.model_fields_set or is_model(value):
        return False
    with suppress(TypeError):  # The factory takes the other fields.
        return not (isinstance(value, (*_COLLECTIONS, dict)) and value == field.default_factory())
    return True


def _fields(value: Any) -> dict[str, object]:
    """Of a model or a dataclass."""
    if not is_model(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    declared = type(value).model_fields
    own = {name: x for name, x in vars(value).items() if name in declared}
    return own | (value.model_extra or {})


def _parts(value: object, place: str = "", outer: _Outer = ()) -> Iterator[tuple[str, object]]:
    """The value and all that is in it, each with its place."""
    if id(value) in outer:
        return
    yield place, value
    outer = (*outer, id(value))
    if is_model(value) or dataclasses.is_dataclass(type(value)):
        value = _fields(value)
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _parts(item, f"{place}.{name if isinstance(name, str) else ''}", outer)
    elif isinstance(value, _COLLECTIONS):
        for index, item in enumerate(value):
            step = index if isinstance(value, list | tuple) else ""
            yield from _parts(item, f"{place}.{step}", outer)


def _revealed(secret: object) -> Any:
    return secret.hex() if isinstance(secret, bytes) else whole(secret)


def _jsonable(value: object) -> Any:
    """Raises `ValueError` for a type that pydantic does not know."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)
