"""`Shared`, `Slots` and `Rate`: what a task lists in ``lock_needs``."""

import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from inspect import Signature

from celery_dlock._core.needs import Need
from celery_dlock._keys.limits import LARGEST_LIMIT, check_key
from celery_dlock._keys.maker import MOST_KEYS, NO_HEADERS, Args, Headers, Inputs, KeyMaker, Kwargs
from celery_dlock._values import LONGEST, count, number, seconds, wrong
from celery_dlock.errors import ConfigurationError

_UNITS = {"s": 1, "m": 60, "h": 3600}
_RATE = re.compile(r"([^/]*)(?:/(.*))?", re.DOTALL)
_SHORTEST_INTERVAL = 1e-4


@dataclass(frozen=True)
class _Declared:
    #: A template, as for ``lock_key``.
    key: str
    _need: Need = field(init=False, repr=False, compare=False)

    def _set(self, need: Need) -> None:
        check_key(self.key)
        object.__setattr__(self, "_need", need._replace(declared=True))


@dataclass(frozen=True)
class Shared(_Declared):
    """Any number of calls share the key. No one who holds it in another way runs beside them."""

    def __post_init__(self) -> None:
        self._set(Need.shared(self.key))


@dataclass(frozen=True)
class Slots(_Declared):
    """At most ``n`` calls hold the key at once."""

    n: int

    def __post_init__(self) -> None:
        self._set(Need(self.key, limit=count("Slots: n", self.n, least=1, most=LARGEST_LIMIT)))


@dataclass(frozen=True)
class Rate(_Declared):
    """Starts are evenly spaced, over all workers.

    ``rate`` is written as Celery's ``rate_limit`` is, or is a number of starts in ``per``.
    After an idle time, ``burst`` calls may start together.
    """

    rate: str | float
    _: KW_ONLY
    per: float | timedelta | None = None
    burst: int = 1

    def __post_init__(self) -> None:
        burst = count("Rate: burst", self.burst, least=1, most=1_000_000)
        interval = self._interval()
        if not _SHORTEST_INTERVAL <= interval <= LONGEST / burst:
            remedy = "give at most 10,000 starts a second, and at least one burst in 366 days"
            raise wrong("Rate: rate", self.rate, remedy)
        self._set(Need.rate(self.key, interval, burst))

    def _interval(self) -> float:
        starts, unit = _RATE.findall(str(self.rate))[0]
        if not number(starts) > 0:
            raise wrong("Rate: rate", self.rate, 'give a number above zero, as in "5/s"')
        if "/" not in str(self.rate):
            per = 1 if self.per is None else seconds("Rate: per", self.per, least=0.001)
            return per / number(starts)
        if self.per is not None:
            raise wrong(
                "Rate: per", self.per, f"{self.rate!r} has a unit already. Give one of them"
            )
        if (unit := unit.strip().lower()) not in _UNITS:
            remedy = "the unit is s, m or h. For another, give a number and per=timedelta(...)"
            raise wrong("Rate: rate", self.rate, remedy)
        return _UNITS[unit] / number(starts)


class DeclaredNeeds:
    """A task's ``lock_needs``."""

    def __init__(self, task_name: str, of: Signature, declared: object, inputs: Inputs) -> None:
        self._task_name, self._signature, self._inputs = task_name, of, inputs
        self._ask: Callable[[Args, Kwargs, Headers], object] | None = None
        self._fixed: list[tuple[Need, KeyMaker]] = []
        if callable(declared):
            self._ask = KeyMaker(task_name, of, None, declared, "lock_needs", inputs).ask
        else:
            needs = _once_each(_listed(declared), ())
            self._fixed = [(need, self._template(need.key)) for need in needs]

    @property
    def listed(self) -> list[Need]:
        """With templates for keys. Empty if ``lock_needs`` is a function."""
        return [need for need, _ in self._fixed]

    def check(self, args: Args, kwargs: Kwargs, keys: list[str], headers: Headers) -> None:
        """In the sender, which does not call a function."""
        if self._ask is None:
            self.of_call(args, kwargs, keys, headers)

    def of_call(
        self, args: Args, kwargs: Kwargs, keys: list[str], headers: Headers = NO_HEADERS
    ) -> tuple[Need, ...]:
        """``keys`` are the call's own."""
        needs = [need._replace(key=fill(args, kwargs, headers)[0]) for need, fill in self._fixed]
        try:
            if self._ask:
                asked = _listed(self._ask(args, kwargs, headers))
                needs = [
                    need._replace(key=self._fill(need.key, args, kwargs, headers)) for need in asked
                ]
            return _once_each(needs, keys)
        except ConfigurationError as error:
            raise ConfigurationError(f"task {self._task_name}: {error}") from None

    def _template(self, key: str) -> KeyMaker:
        return KeyMaker(self._task_name, self._signature, None, key, "lock_needs", self._inputs)

    def _fill(self, key: str, args: Args, kwargs: Kwargs, headers: Headers) -> str:
        """A function may return a template or a finished key. An argument's braces stay text."""
        given = (*args, *kwargs.values(), *self._inputs.pick(headers).values())
        texts = (x for x in given if isinstance(x, str))
        if "{" not in key or any("{" in text and text in key for text in texts):
            return key
        try:
            template = self._template(key)
        except ConfigurationError:
            return key
        return template(args, kwargs, headers)[0]


def _listed(declared: object) -> list[Need]:
    items = list(declared) if isinstance(declared, list | tuple | set) else [declared]
    needs = [item._need for item in items if isinstance(item, _Declared)]  # noqa: SLF001
    if len(needs) < len(items):
        remedy = "give a list of Shared, Slots and Rate, or a function that returns one"
        raise wrong("lock_needs", declared, remedy)
    if len(needs) > MOST_KEYS:
        raise ConfigurationError(f"lock_needs has {len(needs)} items, and the limit is {MOST_KEYS}")
    return needs


def _once_each(needs: Iterable[Need], own_keys: Iterable[str]) -> tuple[Need, ...]:
    """Sorted, so that all calls acquire them in the same order."""
    unique, seen = sorted(set(needs)), set(own_keys)
    for need in unique:
        if need.key in seen:
            raise ConfigurationError(
                f"key {need.key!r} is asked for in two ways, in lock_key or lock_needs. "
                "Ask for it once, or give one of them another key"
            )
        seen.add(need.key)
    return tuple(unique)
