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


def is_model(value: object) -> bool:
    return hasattr(type(value), "__pydantic_serializer__") and hasattr(value, "model_dump")


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def dumped(model: Any) -> Any:
    """What a template or a key function reads: the dump, with a digest for each secret."""
    if hasattr(model, "__json__"):
        return model.__json__()
    return whole(model) if _has_secret(model) else model.model_dump(mode="json")


def whole(value: Any, *, generated: bool = True) -> Any:
    """All of a value, with a digest for each secret. For most models that equals their dump.

    Without ``generated``, it leaves out what a ``default_factory`` may make anew each time.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if is_secret(value):
        text = json.dumps(_revealed(value.get_secret_value()), sort_keys=True)
        return f"secret({hashlib.sha256(text.encode()).hexdigest()[:32]})"
    if is_model(value):
        return _model(value, generated)
    if isinstance(value, Mapping):
        names = _jsonable(dict.fromkeys(value))
        items = (whole(item, generated=generated) for item in value.values())
        return dict(zip(names, items, strict=True))
    if isinstance(value, _COLLECTIONS):
        listed = [whole(item, generated=generated) for item in value]
        return sorted(listed, key=json.dumps) if isinstance(value, set | frozenset) else listed
    if dataclasses.is_dataclass(type(value)):
        return whole(dict(_fields(value)), generated=generated)
    return _jsonable(value)


def _model(model: Any, generated: bool) -> Any:
    dump = model.model_dump(mode="json")
    if model.__pydantic_root_model__:
        with suppress(ValueError):
            return whole(model.root, generated=generated)
        return dump
    # The dump has the computed fields, and those that only the model's serializers can write.
    data = dump if isinstance(dump, dict) else {"": dump}
    for name, value in _fields(model):
        if not generated and _is_generated(model, name, value):
            data.pop(name, None)
            continue
        with suppress(ValueError):
            data[name] = whole(value, generated=generated)
    return data


def _is_generated(model: Any, name: str, value: object) -> bool:
    field = type(model).model_fields.get(name)
    if not (field and field.default_factory) or name in model.model_fields_set or is_model(value):
        return False
    with suppress(TypeError):  # The factory takes the other fields.
        return not (isinstance(value, (*_COLLECTIONS, dict)) and value == field.default_factory())
    return True


def _fields(value: Any) -> Iterator[tuple[str, object]]:
    if is_model(value):
        declared = type(value).model_fields
        yield from ((name, x) for name, x in vars(value).items() if name in declared)
        yield from (value.model_extra or {}).items()
    else:
        yield from ((f.name, getattr(value, f.name)) for f in dataclasses.fields(value))


def _has_secret(value: object) -> bool:
    if is_model(value) or dataclasses.is_dataclass(type(value)):
        value = dict(_fields(value))
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_has_secret, value)) if isinstance(value, _COLLECTIONS) else is_secret(value)


def _revealed(secret: object) -> Any:
    return secret.hex() if isinstance(secret, bytes) else whole(secret)


def _jsonable(value: object) -> Any:
    """Raises `ValueError` for a type that pydantic does not know."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)
