"""`set_limit`, with which an operator overrides the number of a need."""

from celery import Celery

from celery_dlock._admission import limits, state
from celery_dlock._base.values import count, wrong
from celery_dlock._celery import internals
from celery_dlock._celery.app import find_store
from celery_dlock._celery.locking import locked_tasks
from celery_dlock._core.declared import read_rate
from celery_dlock._core.needs import MOST_UNITS, UNLIMITED, Need
from celery_dlock._keys import template
from celery_dlock._keys.limits import LARGEST_LIMIT, check_key
from celery_dlock._process.store import Store
from celery_dlock.backends._step import Batch, Delete, Has, Read

_CLASSES = {"key": "Slots", "quota": "Quota"}


def set_limit(key: str, value: float | str | None) -> None:
    """Override the number of a `Slots`, `Rate` or `Quota` for all workers. ``None`` ends that.

    For a rate, give a text as ``"5/s"``, or a number of starts in the rate's own period.
    """
    set_limit_in(
        find_store(), key, value, internals.app_of_this_thread() or internals.default_app()
    )


def set_limit_in(store: Store, key: str, value: object, app: Celery | None = None) -> bool:
    """Returns whether the key had an override."""
    store.check_waitlist("set_limit")
    name = state.limits_of(check_key(key))
    if value is None:
        change = Batch((), [Delete(name, state.OVERRIDE)])
    else:
        number, per = _read(key, value, _kinds_in_use(store, key) or _kinds_in(app, key))
        change = Batch((), [limits.overriding(key, number, per)])
    stamps, _ = store.gate.lines.link.ask([Batch([Has(name, state.OVERRIDE)]), change])
    store.gate.lines.reconsider(key)
    store.gate.await_handovers(key)
    return bool(stamps[0])


def _read(key: str, value: object, kinds: set[str]) -> tuple[float, float]:
    """The number, and its period if it was given one."""
    option, is_rate = f"the limit of {key!r}", "/" in str(value)
    if kinds and "rate" not in kinds:
        if is_rate:
            raise wrong(option, value, f"it is a {_CLASSES[min(kinds)]}, so give a whole number")
        most = MOST_UNITS if "quota" in kinds else LARGEST_LIMIT
        return count(option, value, least=0, most=most), 0.0
    if not (is_rate or kinds):
        return count(option, value, least=0, most=MOST_UNITS), 0.0
    starts, period = read_rate(option, value)
    return starts, period if is_rate else 0.0


def _kinds_in_use(store: Store, key: str) -> set[str]:
    """As what calls have lately asked for the key."""
    asked, spent = state.limits_of(key), (Need.rate(key), Need.quota(key))
    reads = [Read(asked, count=UNLIMITED), *(Read(need.name, count=1) for need in spent)]
    _, view = store.gate.lines.link.ask(reads=reads)
    numbers = (limits.read(row.data) for row in view[asked].rows if row.id != state.OVERRIDE)
    return {each.kind for each in numbers if each} | {x.kind for x in spent if view[x.name].rows}


def _kinds_in(app: Celery | None, key: str) -> set[str]:
    """As what the app's tasks list the key. What a ``lock_needs`` function returns is not known."""
    declared = (each.options.needs for each in (locked_tasks(app) if app else ()))
    needs = [need for each in declared if each for need in each.listed if limits.has_number(need)]
    return {need.kind for need in needs if template.may_give(need.key, key)}
