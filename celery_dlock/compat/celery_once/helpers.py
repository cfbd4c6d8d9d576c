"""celery-once's keys, such as ``qo_add_a-1_b-2``. Old senders and workers spell the same."""

from collections.abc import Iterable, Mapping
from typing import Any

from celery_dlock.compat._stores import class_at


def import_backend(config: Mapping[str, Any]) -> Any:
    """A new backend, from a dict like ``ONCE``."""
    return class_at("ONCE['backend']", config["backend"])(config["settings"])


def force_string(kwargs: Any) -> Any:
    """A dict as text with its keys sorted, also inside a list. Anything else stays as it is."""
    if isinstance(kwargs, list):
        return list(map(force_string, kwargs))
    if not isinstance(kwargs, dict):
        return kwargs
    # In their spelling, a value's own closing braces are lost.
    pairs = (f"{name!r}: {force_string(kwargs[name])!r}".strip("{}") for name in sorted(kwargs))
    return f"{{{', '.join(pairs)}}}"


def kwargs_to_list(kwargs: Mapping[str, Any]) -> list[str]:
    return [f"{name!s}-{force_string(kwargs[name])!s}" for name in sorted(kwargs)]


def queue_once_key(
    name: str, kwargs: Mapping[str, Any], restrict_to: Iterable[str] | None = None
) -> str:
    """The key of a call with these arguments, of which only ``restrict_to`` count."""
    counted = kwargs if restrict_to is None else {each: kwargs[each] for each in restrict_to}
    return "_".join(["qo", name, *kwargs_to_list(counted)])
