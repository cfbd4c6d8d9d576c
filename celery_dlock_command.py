"""The entry point of ``celery dlock``. Every ``celery`` command imports it, also ``celery worker``.

It is outside the package because importing that prepares each worker of the process to lock. An app
that never imports the package is left as it is.
"""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click
from celery import signals
from celery.app import utils

_STORE_SETTING = re.compile("dlock_backend", re.IGNORECASE)
_MASK = "*" * 8
#: A task that is given one of these is meant to be locked by this package.
_ONLY_OURS = ("on_conflict", "dedupe_on_send", "lock_needs")


class _Command(click.Group):
    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        from celery_dlock._cli import dlock

        # Celery has added the app's preload options to this stand-in.
        dlock.params += [each for each in self.params if each not in dlock.params]
        return dlock.make_context(*args, **kwargs)


dlock = _Command("dlock", help="See and mend the locks of exclusive tasks.")


@signals.worker_init.connect
def _look_for_a_forgotten_import(sender: Any, **_: object) -> None:
    """Whoever forgets ``base=SingletonTask`` has no reason to import it either."""
    given = (vars(type(task)) for task in sender.app.tasks.values())
    if "celery_dlock" not in sys.modules and any(x in each for each in given for x in _ONLY_OURS):
        from celery_dlock._celery.worker.steps import refuse_unlocked_tasks

        refuse_unlocked_tasks(sender)


def _hiding_ours(hide: Callable[[Any], Any]) -> Callable[..., Any]:
    """Celery has no hook for this. It misses most of the places where a store's secret can be."""

    def filter_hidden_settings(conf: Mapping[Any, object]) -> Any:
        ours = {name: _masked(x) for name, x in conf.items() if _STORE_SETTING.search(str(name))}
        return hide({name: x for name, x in conf.items() if name not in ours}) | ours

    return filter_hidden_settings


def _masked(value: object) -> object:
    if isinstance(value, Mapping):
        return dict.fromkeys(value, _MASK)
    scheme = re.match(r"([\w+.-]+://)?", str(value))
    return f"{scheme[0]}{_MASK}" if value and scheme else value


# For `celery report`, which imports no module of tasks, and for `celery inspect conf`.
utils.filter_hidden_settings = _hiding_ours(utils.filter_hidden_settings)
