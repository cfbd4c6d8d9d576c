"""`Shared`, `Slots`, `Rate` and `Quota`: what a task lists in ``lock_needs``."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from inspect import Signature

from celery_dlock._base.values import LONGEST, count, number, seconds, wrong
from celery_dlock._core.ids import digest
from celery_dlock._core.needs import MOST_UNITS, Need
from celery_dlock._keys.limits import LARGEST_LIMIT, check_key
from celery_dlock._keys.maker import MOST_KEYS, NO_HEADERS, Args, Headers, Inputs, KeyMaker, Kwargs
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
    """The calls that hold the key at once take at most ``n`` slots. Each takes ``cost``."""

    n: int
    _: KW_ONLY
    cost: int = 1

    def __post_init__(self) -> None:
        slots = count("Slots: n", self.n, least=0, most=LARGEST_LIMIT)
        self._set(Need(self.key, limit=slots, cost=_cost(self, self.cost, slots)))


@dataclass(frozen=True)
class Rate(_Declared):
    """Starts are evenly spaced, over all workers. A call counts as ``cost`` starts.

    ``rate`` is written as Celery's ``rate_limit`` is, or is a number of starts in ``per``.
    After an idle time, ``burst`` calls may start together.
    """

    rate: str | float
    _: KW_ONLY
    per: float | timedelta | None = None
    burst: int = 1
    cost: int = 1

    def __post_init__(self) -> None:
        burst = count("Rate: burst", self.burst, least=1, most=1_000_000)
        starts, period = read_rate("Rate: rate", self.rate, self.per)
        cost, interval = _cost(self, self.cost), period / starts if starts else 0.0
        if starts and not interval * max(cost, 1) >= _SHORTEST_INTERVAL:
            raise wrong("Rate: rate", self.rate, "give at most 10,000 starts a second")
        if interval * burst > LONGEST:
            raise wrong("Rate: rate", self.rate, "give at least one burst in 366 days")
        if interval * cost > LONGEST:
            raise wrong("Rate: cost", self.cost, f"at {self.rate!r}, that takes over 366 days")
        need = Need.rate(self.key, interval, burst if starts else 0)
        self._set(need._replace(cost=cost, per=period))


@dataclass(frozen=True)
class Quota(_Declared):
    """Calls start at once, until ``n`` has been spent in the last ``per``. Each spends ``cost``."""

    n: int
    _: KW_ONLY
    per: float | timedelta
    cost: int = 1

    def __post_init__(self) -> None:
        units = count("Quota: n", self.n, least=0, most=MOST_UNITS)
        need = Need.quota(self.key, units, seconds("Quota: per", self.per, least=0.01))
        self._set(need._replace(cost=_cost(self, self.cost, units)))


def read_rate(option: str, rate: object, per: object = None) -> tuple[float, float]:
    """So many starts, in so many seconds."""
    text, unit = _RATE.findall(str(rate))[0]
    if not 0 <= (starts := number(text)) < math.inf:
        raise wrong(option, rate, 'give a number that is not below zero, as in "5/s"')
    if "/" not in str(rate):
        return starts, 1.0 if per is None else seconds("Rate: per", per, least=0.001)
    if per is not None:
        raise wrong("Rate: per", per, f"{rate!r} has a unit already. Give one of them")
    if (unit := unit.strip().lower()) not in _UNITS:
        remedy = "the unit is s, m or h. For another, give a number and per=timedelta(...)"
        raise wrong(option, rate, remedy)
    return starts, float(_UNITS[unit])


def _cost(of: _Declared, given: object, limit: int = 0) -> int:
    """A limit of 0 makes every call wait, until it is raised."""
    option = f"{type(of).__name__}: cost"
    if (cost := count(option, given, least=0, most=MOST_UNITS)) > limit > 0:
        raise wrong(option, given, f"it can never fit, since {of.key!r} has only {limit}")
    return cost


class FairBy:
    """A task's ``lock_fair_by``."""

    def __init__(self, task_name: str, of: Signature, given: object, inputs: Inputs) -> None:
        if not (callable(given) or (given and isinstance(given, str))):
            raise wrong("lock_fair_by", given, 'give a template, as "{tenant}", or a function')
        self._is_function = callable(given)
        # A group's name may be empty, which a key may not.
        named = given if callable(given) else f" {given}"
        self._maker = KeyMaker(task_name, of, None, named, "lock_fair_by", inputs)

    def of_call(self, args: Args, kwargs: Kwargs, headers: Headers) -> str:
        """A digest of the name of the call's group."""
        if self._is_function:
            return digest(f" {self._maker.ask(args, kwargs, headers)}")
        return digest(self._maker(args, kwargs, headers)[0])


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
        remedy = "give a list of Shared, Slots, Rate and Quota, or a function that returns one"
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
