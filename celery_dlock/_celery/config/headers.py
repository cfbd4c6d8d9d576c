"""``dlock_key_headers``: the headers that count as arguments of a call."""

import sys
from collections.abc import Callable, Mapping

from celery import Celery, Task

from celery_dlock._base.values import wrong
from celery_dlock._celery.internals import headers as internals
from celery_dlock._core.header import HEADER

_SETTING = "dlock_key_headers"
#: tenant-schemas-celery's.
_SCHEMA = "_schema_name"


def key_headers(app: Celery) -> dict[str, Callable[[], object] | None]:
    """By name, with the function that gives the value for a call that has no message."""
    setting = given = app.conf.get(_SETTING)
    if given is None:
        given = [_SCHEMA]
    elif isinstance(given, str):  # As from the environment.
        given = [name.strip() for name in given.split(",") if name.strip()]
    if not isinstance(given, Mapping | list | tuple | set | frozenset):
        raise wrong(_SETTING, setting, 'give a list of header names, as ["tenant"]')
    for name in given:
        if not (isinstance(name, str) and name and name == name.strip()):
            raise wrong(_SETTING, setting, f"{name!r} is no name of a header")
        if name == HEADER or internals.is_celerys_own(name):
            raise wrong(_SETTING, setting, f"{name!r} is reserved. Name a header of your own")
    functions = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given)
    if not all(x is None or callable(x) for x in functions.values()):
        raise wrong(_SETTING, setting, "in a dict, give each name a function with no arguments")
    return functions


def current_headers(
    task: Task, functions: Mapping[str, Callable[[], object] | None]
) -> dict[str, object]:
    """The values for a call that is made here and now."""
    found = internals.of_running_calls() if functions else {}
    if _SCHEMA in functions and _has_tenants(task):
        from django.db import connection

        found[_SCHEMA] = connection.schema_name
    return found | {name: function() for name, function in functions.items() if function}


def _has_tenants(task: Task) -> bool:
    theirs = sys.modules.get("tenant_schemas_celery.task")
    return theirs is not None and isinstance(task, theirs.TenantTask)
