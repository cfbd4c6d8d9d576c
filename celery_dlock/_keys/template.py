"""Fills a ``lock_key`` template so that sender and worker get the same text."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from string import Formatter
from typing import Any
from uuid import UUID

from celery_dlock._keys.canonical import canonical, plain


class _View:
    """Lets ``{order.id}`` read the dict that a model has become, as ``{order[id]}`` does."""

    def __init__(self, value: Any) -> None:
        self.value = plain(value)

    def __getattribute__(self, name: str) -> "_View":
        value = _unwrap(self)
        return _View(value[name] if isinstance(value, Mapping) else getattr(value, name))

    def __getitem__(self, key: str | int) -> "_View":
        value = _unwrap(self)
        if isinstance(value, Mapping) and key not in value:
            key = str(key)  # JSON has made the dict's keys strings.
        return _View(value[key])


def _unwrap(view: _View) -> Any:
    return object.__getattribute__(view, "value")


class _KeyFormatter(Formatter):
    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _View:
        return _View(kwargs[str(key)])

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return _unwrap(value)

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Enum):
            value = value.value
        if not format_spec:
            value = _simplest(value)
        if value is None or isinstance(value, UUID | PurePath):
            value = str(value)
        if not isinstance(value, str | int | float | Decimal | date | time):
            value = canonical(value)
        return format(value, format_spec)


def _simplest(value: Any) -> Any:
    """Equal values must give one key: 7.0 and 7, or one instant in two zones."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < 1000:
        text = f"{value:f}" if value else "0"
        return text.rstrip("0").rstrip(".") if "." in text else text
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(timezone.utc)
    return value


_formatter = _KeyFormatter()


def names_in(template: str) -> set[str]:
    """The arguments that it uses. Raises `ValueError` if it is no usable template."""
    names = set()
    for _, field, spec, conversion in _formatter.parse(template):
        if conversion not in (None, "s"):
            raise ValueError(f"!{conversion} is not the same in every process")
        if field is not None:
            names |= {re.split(r"[.\[]", field)[0], *names_in(spec or "")}
    return names


def fill(template: str, arguments: Mapping[str, Any]) -> str:
    return _formatter.vformat(template, (), arguments)


def may_give(template: str, key: str) -> bool:
    """Whether some arguments give this key. Not for a template that is nothing but fields."""
    parts = [(re.escape(text), field) for text, field, _, _ in _formatter.parse(template)]
    pattern = "".join(text + (".*" if field else "") for text, field in parts)
    return any(text for text, _ in parts) and bool(re.fullmatch(pattern, key, re.DOTALL))
