"""Tells cheaply whether an app's settings have changed, which Celery does not announce.

Reading the settings that name a store takes about 90 microseconds, which would double the cost of a
lock. Comparing the dicts behind them with copies takes less than one, since most values are the
same objects.
"""

import re
from collections.abc import Iterator, Mapping
from types import ModuleType

from celery import Celery
from celery.utils.collections import DictAttribute

#: Settings that can name a store. One that is a dict or a list may be changed in place.
_OF_A_STORE = re.compile("broker|result|redis|dlock|once|singleton", re.IGNORECASE)


class _Opaque(Exception):
    """These settings may be computed, so only reading them would show a change."""


class Snapshot:
    def __init__(self, app: Celery) -> None:
        app.conf.get("broker_url")  # Has the app load them.
        self._conf = conf = app.conf
        #: A value may change without a change to any dict.
        self.is_opaque = False
        *given, defaults = list(conf.maps or [])
        spaces: list[Mapping[str, object]] = []
        for source in given:
            try:
                spaces += _namespaces(source)
            except _Opaque:
                self.is_opaque = True
        nested = [
            container
            for space in (*spaces, defaults)
            for name, value in list(space.items())
            if isinstance(value, dict | list) and _OF_A_STORE.search(str(name))
            for container in _containers(value)
        ]
        self._live = [conf.maps, *spaces, *nested]
        self._copies = [each.copy() for each in self._live]

    def is_current(self, app: Celery) -> bool:
        try:
            return app.conf is self._conf and self._live == self._copies
        except Exception:  # A value has been replaced by one that can't be compared, as an array.
            return False


def _namespaces(source: object) -> Iterator[Mapping[str, object]]:
    """The dicts in which a source of settings keeps them."""
    if isinstance(source, DictAttribute):
        yield from _attributes(source.obj)
    elif isinstance(source, dict):
        yield source
    elif source is not None:
        raise _Opaque


def _attributes(holder: object) -> Iterator[Mapping[str, object]]:
    if type(holder).__module__ == "django.conf":
        # The lazy object wraps the settings, and each `override_settings` wraps them again.
        yield (own := vars(holder))
        if inner := own.get("_wrapped") or own.get("default_settings"):
            yield from _attributes(inner)
    elif type(holder) is dict:  # What the default loader gives if it finds no settings.
        yield holder
    elif type(holder) is ModuleType and "__getattr__" not in vars(holder):
        yield vars(holder)
    else:
        yield from _of_a_class_or_instance(holder)


def _of_a_class_or_instance(holder: object) -> Iterator[Mapping[str, object]]:
    classes = (holder if isinstance(holder, type) else type(holder)).__mro__[:-1]
    if isinstance(holder, ModuleType) or not hasattr(holder, "__dict__"):
        raise _Opaque
    for space in map(vars, (holder, *classes)):
        if "__getattr__" in space or any(isinstance(x, property) for x in space.values()):
            raise _Opaque
        yield space


def _containers(value: object) -> Iterator[dict[object, object] | list[object]]:
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item)


def annotated_on_all(app: Celery) -> set[str]:
    """The attributes that ``task_annotations`` gives to every task."""
    return {
        name
        for each in app.annotations or ()
        if isinstance(each, dict)
        for name in each.get("*", ())
    }
