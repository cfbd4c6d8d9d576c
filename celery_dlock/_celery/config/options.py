"""Reads a task's options, and refuses those that are wrong or have no joint meaning."""

import difflib
import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from celery import Task

from celery_dlock._base.values import count, seconds, switch, wrong
from celery_dlock._celery.config.headers import key_headers
from celery_dlock._celery.internals.models import validator_of
from celery_dlock._core.collected import DEFAULT_MOST, LARGEST_MOST, Collected
from celery_dlock._core.declared import DeclaredNeeds, FairBy
from celery_dlock._core.options import DEFAULT_TTL, UNSET, Options
from celery_dlock._core.policies import policy_named
from celery_dlock._core.policies.collect import CollectPolicy
from celery_dlock._keys.limits import LARGEST_LIMIT
from celery_dlock._keys.maker import Inputs, KeyMaker
from celery_dlock.errors import ConfigurationError

#: Options or other attributes of a task, by name.
Attributes = dict[str, object]


class Defaults:
    """The options, as attributes of a task. The manual says what each one means."""

    unique_on: Any = None
    lock_key: Any = None
    on_conflict: str = "skip"
    skip_result: Any = UNSET
    #: ``None`` is the setting ``dlock_ttl``, or else 30.
    lock_ttl: Any = None
    lock_limit: Any = 1
    lock_min_hold: Any = 0
    lock_max_hold: Any = None
    lock_max_wait: Any = None
    lock_stop_on_loss: Any = False
    dedupe_on_send: Any = False
    reservation_ttl: Any = 3600
    lock_ordered: Any = False
    lock_needs: Any = None
    lock_fair_by: Any = None
    lock_remember: Any = None
    lock_collect: Any = None
    #: ``None`` is 1,000.
    lock_collect_max: Any = None
    lock_debounce: Any = None
    lock_debounce_max: Any = None


NAMES = list(inspect.get_annotations(Defaults))
_OF_OTHER_LIBRARIES = {
    "once": "that is celery-once's. Use unique_on and dedupe_on_send, or compat.QueueOnce",
    "raise_on_duplicate": "that is celery-singleton's. Use on_conflict, or compat.Singleton",
    "lock_expiry": "that is celery-singleton's. Use lock_max_hold, or compat.Singleton",
    "lock_timeout": "use lock_ttl, lock_max_hold or lock_max_wait",
}


def read_options(task: Task | type[Task], translated: Attributes) -> Options:
    """From a task or its class. ``translated`` has values that stand in for attributes."""
    given = {**_attributes(task), **translated}
    try:
        _refuse_unknown(given)
        values = {name: given.get(name, getattr(Defaults, name)) for name in NAMES}
        options = _read(task, values)
        _refuse_pairs(options, values, given)
        if options.collect:
            options = replace(options, ordered=True, policy=CollectPolicy())
    except ConfigurationError as error:
        raise ConfigurationError(f"task {task.name}: {error}") from None
    return options


def refuse_in_call(task: Task, options: Mapping[str, Any]) -> None:
    """Celery would pass a lock's option on to the broker, as a property of the message."""
    for name in options.keys() - (options.get("stamped_headers") or ()):
        if (meant := _meant(name)) == "on_conflict":
            remedy = "there is no such option. Did you mean on_conflict?"
        elif meant:
            remedy = f"give {meant} to the task. Only on_conflict can be given for one call"
        elif name in _OF_OTHER_LIBRARIES and not is_of_another_library(type(task)):
            remedy = _OF_OTHER_LIBRARIES[name]
        else:
            continue
        raise ConfigurationError(f"task {task.name}: {wrong(name, options[name], remedy)}")


def is_of_another_library(cls: type) -> bool:
    """Whether it is a class of celery-once or celery-singleton, or of our stand-ins for them."""
    return hasattr(cls, "once") or hasattr(cls, "raise_on_duplicate")


def _attributes(task: Task | type[Task]) -> Attributes:
    """What the user has set. Read statically, or a function would become a bound method."""
    classes = task.__mro__ if isinstance(task, type) else (task, *type(task).__mro__)
    of_app = cast(type, cast(Task, task).app.Task).__mro__
    found: Attributes = {}
    for holder in reversed(classes):
        if holder in of_app and not issubclass(holder, Defaults):  # Its other names are its own.
            found.update({name: x for name, x in vars(holder).items() if name in NAMES})
        elif holder is not Defaults:
            found.update(vars(holder))
    for name in NAMES:
        if isinstance(found.get(name), staticmethod | classmethod):
            found[name] = getattr(task, name)
    return {name: value for name, value in found.items() if not name.startswith("_")}


def _refuse_unknown(given: Attributes) -> None:
    for name, value in given.items():
        if name in NAMES or value is UNSET:
            continue
        if name in _OF_OTHER_LIBRARIES:
            raise wrong(name, value, _OF_OTHER_LIBRARIES[name])
        if meant := _meant(name):
            raise wrong(name, value, f"there is no such option. Did you mean {meant}?")


@lru_cache(maxsize=1024)
def _meant(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), NAMES, n=1, cutoff=0.82)), None)


def _read(task: Task | type[Task], values: Attributes) -> Options:
    def bound(name: str, least: float) -> float:
        return math.inf if values[name] is None else seconds(name, values[name], least=least)

    if values["lock_ttl"] is not None:
        ttl = seconds("lock_ttl", values["lock_ttl"], least=0.1)
    else:
        setting = cast(Task, task).app.conf.get("dlock_ttl")
        ttl = DEFAULT_TTL if setting in (None, "") else seconds("dlock_ttl", setting, least=0.1)
    signature, needs, fair_by = _signature(task), values["lock_needs"], values["lock_fair_by"]
    headers = tuple(key_headers(cast(Task, task).app))
    inputs = Inputs(headers, validator_of(task), pickles=task.serializer == "pickle")
    return Options(
        inputs=inputs,
        ordered=switch("lock_ordered", values["lock_ordered"]),
        needs=None
        if needs in (None, [], ())
        else DeclaredNeeds(task.name, signature, needs, inputs),
        keys=KeyMaker(task.name, signature, values["unique_on"], values["lock_key"], inputs=inputs),
        fair_by=None if fair_by is None else FairBy(task.name, signature, fair_by, inputs),
        policy=policy_named(values["on_conflict"]),
        skip_result=values["skip_result"],
        ttl=ttl,
        limit=count("lock_limit", values["lock_limit"], least=1, most=LARGEST_LIMIT),
        min_hold=seconds("lock_min_hold", values["lock_min_hold"] or 0),
        max_hold=bound("lock_max_hold", 0.1),
        max_wait=bound("lock_max_wait", 0),
        collect=_read_collect(task.name, signature, values),
        remember=seconds("lock_remember", values["lock_remember"] or 0),
        debounce=seconds("lock_debounce", values["lock_debounce"] or 0),
        debounce_max=bound("lock_debounce_max", 0.001),
        stop_on_loss=switch("lock_stop_on_loss", values["lock_stop_on_loss"]),
        dedupe=switch("dedupe_on_send", values["dedupe_on_send"]),
        reservation_ttl=seconds("reservation_ttl", values["reservation_ttl"], least=0.1),
    )


def _read_collect(task_name: str, of: inspect.Signature, values: Attributes) -> Collected | None:
    name, given = values["lock_collect"], values["lock_collect_max"]
    if name is None and given is not None:
        raise wrong("lock_collect_max", given, "give lock_collect too")
    most = count(
        "lock_collect_max", DEFAULT_MOST if given is None else given, least=1, most=LARGEST_MOST
    )
    return None if name is None else Collected(task_name, of, name, most)


def _signature(task: Task | type[Task]) -> inspect.Signature:
    run = task.run
    if isinstance(task, type) and not isinstance(inspect.getattr_static(task, "run"), staticmethod):
        run = run.__get__(task)  # Leaves out `self`.
    return inspect.signature(run)


def _faults_of_join_and_debounce(options: Options, keyed: bool) -> list[tuple[str, object, str]]:
    joins, debounce, most = options.policy.joins, options.debounce, options.debounce_max
    return [
        ("lock_key", joins and keyed, '"join" is for equal calls of one task. Use unique_on'),
        (
            "dedupe_on_send",
            joins and options.dedupe,
            'it gives callers one task id, and "join" gives each its own. Remove one of them',
        ),
        ("lock_debounce_max", most < math.inf and not debounce, "give lock_debounce too"),
        ("lock_debounce_max", most < debounce, "give at least as much as lock_debounce"),
        (
            "lock_max_wait",
            debounce and options.max_wait <= debounce,
            "each call waits for lock_debounce, so none would run. Give more than that",
        ),
    ]


def _faults_of_collect(options: Options, values: Attributes) -> list[tuple[str, object, str]]:
    if not options.collect:
        return []
    is_in_key = isinstance(options.keys, KeyMaker) and options.keys.uses(options.collect.name)
    return [
        ("lock_collect", is_in_key, "it counts towards the key. Name the others in unique_on"),
        ("lock_ordered", options.ordered, "collected calls are in order anyway. Remove it"),
        ("lock_remember", options.remember, "with lock_collect, later items would be lost"),
        ("lock_fair_by", options.fair_by, "with lock_collect, one run is for many calls"),
        ("skip_result", options.skip_result is not UNSET, "lock_collect skips no call"),
        (
            "lock_needs",
            callable(values["lock_needs"]),
            "with lock_collect, a function would see only the first call's items. Give a list",
        ),
    ]


def _refuse_pairs(options: Options, values: Attributes, given: Attributes) -> None:
    keyed, shared = values["lock_key"] is not None, options.limit > 1
    keyless = values["lock_key"] in ([], ())
    undecided = "on_conflict" not in given and not keyless
    of_own_key = "it is about the task's own key, and lock_key=[] gives it none"
    own = (
        values["lock_key"] if isinstance(values["lock_key"], list | tuple) else [values["lock_key"]]
    )
    twice = [n.key for n in (options.needs.listed if options.needs else ()) if n.key in own]
    decide = 'a conflict here is no duplicate, so give on_conflict too: "queue", "retry" or "skip"'
    faults = [
        ("unique_on", keyed and values["unique_on"] is not None, "give it or lock_key, not both"),
        ("lock_key", keyless and not options.needs, "give a key, or give lock_needs too"),
        ("lock_limit", keyless and shared, of_own_key),
        ("lock_min_hold", keyless and options.min_hold, of_own_key),
        ("lock_ordered", keyless and options.ordered, of_own_key),
        ("on_conflict", keyless and options.policy.coalesces, of_own_key),
        ("lock_needs", twice, f"{twice} is in lock_key too. A key is asked for in one way only"),
        ("lock_ordered", options.ordered and shared, "it needs lock_limit=1. Remove one of them"),
        (
            "lock_fair_by",
            options.fair_by and not options.needs and (options.ordered or not options.policy.parks),
            'there is no line to take turns in. Give lock_needs, or "queue" with no lock_ordered',
        ),
        ("lock_key", keyed and undecided, decide),
        ("lock_remember", options.remember and keyed, "it is for equal calls. Use unique_on"),
        ("lock_remember", options.remember and shared, "it needs lock_limit=1. Remove one of them"),
        *_faults_of_collect(options, values),
        *_faults_of_join_and_debounce(options, keyed),
        ("lock_limit", shared and undecided, decide),
        ("lock_min_hold", shared and options.min_hold, "it needs lock_limit=1. Remove one of them"),
        (
            "dedupe_on_send",
            options.dedupe and (keyed or shared or options.policy.coalesces),
            'it does not go with lock_key, lock_limit, "coalesce" or "cancel". Remove one of them',
        ),
        (
            "skip_result",
            options.skip_result is not UNSET and not options.skips,
            f'on_conflict="{options.policy.name}" skips nothing. Remove one of them',
        ),
    ]
    for name, refused, remedy in faults:
        if refused:
            raise wrong(name, values[name], remedy)
    options.check_policy(options.keys.several)
