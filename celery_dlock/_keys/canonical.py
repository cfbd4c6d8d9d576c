"""One spelling for each argument value: the same in sender and worker, under every serializer.

Keys are digests of this text, so it must never change. What JSON can't tell apart is one value
here: a tuple and a list, a dict's key and that key as a string, an enum and its plain value.
"""

import dataclasses
import json
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from json.encoder import encode_basestring_ascii as _quote
from pathlib import PurePath
from typing import Any
from uuid import UUID

from kombu.utils import json as kombu_json

from celery_dlock._keys import models

DEEPEST = 100
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class Unstable(Exception):
    """The value has no spelling that another process would agree on."""


def plain(value: Any) -> Any:
    """The value as a worker sees it, where a sender has an enum or a pydantic model."""
    if isinstance(value, Enum) and isinstance(value, str | int | float):
        return value.value
    return models.dumped(value) if models.is_model(value) else value


def canonical(value: object, depth: int = 0) -> str:
    if depth > DEEPEST:
        raise Unstable(f"is nested more than {DEEPEST} levels deep")
    if type(value) is str:
        return _quote(value)
    if type(value) is int:
        return hex(value)  # Python limits the length of decimal text.
    if value is None or type(value) is bool:
        return str(value)
    if type(value) in (dict, list):
        return _container(value, depth + 1)
    if type(value) is float:
        return _float(value)
    if models.is_secret(value) or (models.is_model(value) and not hasattr(value, "__json__")):
        return canonical(models.whole(value), depth)
    return _container(plain(value), depth + 1)


def _container(value: object, depth: int) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{','.join([canonical(item, depth) for item in value])}]"
    if isinstance(value, (dict, Mapping)):
        pairs = {_dict_key(key, depth): canonical(item, depth) for key, item in value.items()}
        if len(pairs) < len(value):
            raise Unstable("has a dict with two keys that are the same in JSON")
        return f"{{{','.join([f'{key}:{pairs[key]}' for key in sorted(pairs)])}}}"
    if isinstance(value, set | frozenset):
        return f"set({','.join(sorted([canonical(item, depth) for item in value]))})"
    return _scalar(value) or _object(value, depth)


def _dict_key(key: object, depth: int) -> str:
    if type(key) is str:
        return _quote(key)
    if key is None or isinstance(key, (int, float)):
        return _quote(json.dumps(key))
    return canonical(key, depth)


def _scalar(value: object) -> str | None:
    match value:
        case str():
            return _quote(value)
        case int():
            return hex(value)
        case float():
            return _float(value)
        case bytes() | bytearray():
            return f"bytes({value.hex()})"
        case UUID():
            return f"uuid({value.hex})"
        case Decimal():
            return f"decimal({_decimal(value)})"
        case PurePath():
            return f"path({_quote(value.as_posix())})"
    return _time(value)


def _float(value: float) -> str:
    return hex(int(value)) if value.is_integer() else float.hex(value)


def _time(value: object) -> str | None:
    match value:
        case datetime() if value.utcoffset() is not None:
            return f"instant({_microseconds(value - _EPOCH)})"
        case date() | time():
            return f"clock({value.isoformat()})"
        case timedelta():
            return f"timedelta({_microseconds(value)})"
    return None


def _microseconds(span: timedelta) -> int:
    return span // timedelta(microseconds=1)


def _decimal(value: Decimal) -> str:
    """`Decimal.normalize` would round to the precision of the thread's context."""
    sign, digits, exponent = value.as_tuple()
    if isinstance(exponent, str):
        return str(value)
    text = "".join(map(str, digits)).rstrip("0")
    return f"{'-' * sign}{text}e{exponent + len(digits) - len(text)}" if text else "0"


def _object(value: object, depth: int) -> str:
    kind = type(value)
    try:  # A type that the application has taught kombu, or that has `__json__`.
        sent = kombu_json.dumps(value)
    except (TypeError, ValueError):
        if isinstance(value, Enum):
            return f"{kind.__qualname__}({canonical(value.value, depth)})"
        if dataclasses.is_dataclass(kind):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.compare}
            return f"{kind.__qualname__}({canonical(fields, depth)})"
        raise Unstable(f"has a {kind.__qualname__}, which has no stable form") from None
    received = kombu_json.loads(sent)
    return canonical(json.loads(sent) if isinstance(value, type(received)) else received, depth)
