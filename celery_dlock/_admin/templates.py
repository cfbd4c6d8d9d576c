"""What the definitions of tasks say about their keys, without a call's arguments."""

import inspect
import re
from collections.abc import Iterable
from string import Formatter

from celery_dlock._celery.locking import Locking
from celery_dlock._core.needs import Need


def own_shapes(locking: Locking) -> list[object]:
    """Its key function, or its templates with the fields left blank."""
    lock_key = inspect.getattr_static(locking.task, "lock_key")
    lock_key = getattr(lock_key, "__func__", lock_key)
    if callable(lock_key):
        return [lock_key]
    return [_blank(text) for text in ([lock_key] if isinstance(lock_key, str) else lock_key or ())]


def need_shapes(locking: Locking) -> list[Need]:
    """Its needs, with the fields of their keys left blank. A function's are not known."""
    listed = locking.options.needs.listed if locking.options.needs else []
    return [need._replace(key=_blank(need.key)) for need in listed]


def fits_any(key: str, tasks: Iterable[Locking]) -> bool:
    """Whether a template that is more than its fields can give this key."""
    shapes = (x for t in tasks for x in (*own_shapes(t), *(need.key for need in need_shapes(t))))
    return any(isinstance(x, str) and x.replace("{}", "") and fits(key, x) for x in shapes)


def fits(key: str, shape: str) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, shape.split("{}"))), key))


def _blank(template: str) -> str:
    return "".join(
        text + ("{}" if name else "") for text, name, _, _ in Formatter().parse(template)
    )
