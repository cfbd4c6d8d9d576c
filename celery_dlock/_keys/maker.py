"""Turns a call's arguments into its keys."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature, signature
from typing import Any

from celery_dlock._keys import template
from celery_dlock._keys.canonical import Unstable, canonical, plain
from celery_dlock._keys.limits import check_key
from celery_dlock._values import wrong
from celery_dlock.errors import ConfigurationError

MOST_KEYS = 1000
Args = Sequence[object]
Kwargs = Mapping[str, object]
#: By parameter name. A template or a key function may treat a value as anything.
Arguments = dict[str, Any]


class Parameters:
    """Binds leniently: what the body would refuse is the body's to refuse."""

    def __init__(self, of: Signature) -> None:
        parameters = of.parameters.values()
        by_kind = {p.kind: p.name for p in parameters}
        self.positional = [p.name for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self.rest = by_kind.get(Parameter.VAR_POSITIONAL, "*")
        self.keywords = by_kind.get(Parameter.VAR_KEYWORD)
        self.names = [p.name for p in parameters if p.name != self.keywords]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def bind(self, args: Args, kwargs: Kwargs) -> Arguments:
        arguments = dict(zip(self.positional, args, strict=False))
        if len(args) > len(self.positional):
            arguments[self.rest] = args[len(self.positional) :]
        for name, value in kwargs.items():
            arguments[f"**{name}" if name in arguments else name] = value
        return arguments

    def require(self, option: str, value: object, names: set[str]) -> None:
        for name in sorted(names - {*self.names}):
            if not (self.keywords and name.isidentifier()):
                known = ", ".join(self.names) or "none"
                raise wrong(option, value, f"{name!r} is no parameter. The task has: {known}")


class KeyMaker:
    def __init__(
        self,
        task_name: str,
        of: Signature,
        unique_on: object,
        lock_key: object,
        option: str = "lock_key",
    ) -> None:
        """``option`` is the name under which the user gave ``lock_key``."""
        self._task_name, self._option = task_name, option
        self._parameters = Parameters(of)
        self._make: Callable[[Arguments], list[str]]
        #: Whether each call is known to have more than one key.
        self.several = False
        if lock_key is None:
            self._spelt_defaults = _spell_defaults(self._parameters.defaults)
            self._make = partial(self._derive, self._read_unique_on(unique_on))
        elif callable(lock_key):
            self._function = partial(self._call, lock_key, self._takes_names(lock_key))
            self._make = lambda arguments: _checked(self._function(arguments))
        elif isinstance(lock_key, list | tuple) and not lock_key:  # The task has only needs.
            self._make = lambda arguments: []
        else:
            templates = self._read_templates(lock_key)
            self.several = len(templates) > 1
            self._make = partial(self._fill, templates)

    def __call__(self, args: Args, kwargs: Kwargs) -> list[str]:
        """Sorted, so that all calls acquire several keys in the same order."""
        try:
            return self._make(self._parameters.bind(args, kwargs))
        except ConfigurationError as error:
            raise ConfigurationError(f"task {self._task_name}: {error}") from None

    def ask(self, args: Args, kwargs: Kwargs) -> object:
        """What the function returns for this call, unchecked."""
        return self._function(self._parameters.bind(args, kwargs))

    def _derive(self, counts: Callable[[str], bool], arguments: Arguments) -> list[str]:
        defaults, parts = self._parameters.defaults, []
        for name in sorted(filter(counts, arguments)):
            if name in defaults and arguments[name] is defaults[name]:
                continue
            try:
                spelt = canonical(arguments[name])
            except Unstable as fault:
                raise ConfigurationError(
                    f"the argument {name!r} {fault}. Name the others in unique_on, or pass an id"
                ) from None
            if spelt != self._spelt_defaults.get(name):
                parts.append(f"{canonical(name)}={spelt}")
        digest = hashlib.sha256(";".join(parts).encode()).hexdigest()
        return [f"{self._task_name}:{digest[:32]}"]

    def _fill(self, templates: Sequence[str], arguments: Arguments) -> list[str]:
        arguments = {self._parameters.rest: (), **self._parameters.defaults, **arguments}
        try:
            return _checked([template.fill(text, arguments) for text in templates])
        except Unstable as fault:
            remedy = f"an argument {fault}. Use an id, or unique_on with the other arguments"
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            remedy = f"this call does not fit it ({type(error).__name__}: {error})"
        raise wrong(self._option, list(templates), remedy)

    def _call(self, function: Callable[..., object], by_name: bool, arguments: Arguments) -> object:
        given = {name: plain(x) for name, x in {**self._parameters.defaults, **arguments}.items()}
        if by_name:
            return function(**given)
        args = [given.pop(name) for name in self._parameters.positional if name in given]
        args += given.pop(self._parameters.rest, ())
        return function(*args, **given)

    def _read_unique_on(self, unique_on: object) -> Callable[[str], bool]:
        if unique_on is None:
            return lambda name: True
        names = set(_strings("unique_on", unique_on, "an argument's name, or a list of them"))
        self._parameters.require("unique_on", unique_on, names)
        if self._parameters.keywords in names:
            return lambda name: name in names or name not in self._parameters.names
        return names.__contains__

    def _read_templates(self, lock_key: object) -> list[str]:
        templates = _strings(self._option, lock_key, "a template, a list of them, or a function")
        try:
            names = {name for text in _checked(templates) for name in template.names_in(text)}
        except (ValueError, ConfigurationError) as error:
            raise wrong(self._option, lock_key, f'{error}. Write it as "account:{{id}}"') from None
        self._parameters.require(self._option, lock_key, names)
        return templates

    def _takes_names(self, function: Callable[..., Any]) -> bool:
        """Whether the function is called with keywords; else as the task's body would be."""
        parameters = self._parameters
        try:
            wanted = signature(function)
        except ValueError:  # A built-in, such as `str`.
            return False
        named = [name for name in parameters.names if name != parameters.rest]
        if named == parameters.names:
            with suppress(TypeError):
                wanted.bind(**dict.fromkeys(named))
                return True
        only_named = dict.fromkeys(set(named) - {*parameters.positional})
        try:
            wanted.bind_partial(*parameters.positional, **only_named)
            if named == parameters.names and not parameters.keywords:
                wanted.bind(*parameters.positional, **only_named)
        except TypeError:
            remedy = f"it must take the task's arguments ({', '.join(named)}), without self"
            raise wrong(self._option, function, remedy) from None
        return False


def _strings(option: str, value: object, expected: str) -> list[str]:
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if len(strings := [item for item in items if isinstance(item, str)]) < len(items):
        raise wrong(option, value, f"give {expected}")
    return strings


def _spell_defaults(defaults: Arguments) -> dict[str, str]:
    spelt = {}
    for name, value in defaults.items():
        with suppress(Unstable):  # A sentinel, which no message can carry.
            spelt[name] = canonical(value)
    return spelt


def _checked(keys: object) -> list[str]:
    if not isinstance(keys, list | tuple | set | frozenset):
        return [check_key(keys)]
    unique = sorted({check_key(key) for key in keys})
    if not 1 <= len(unique) <= MOST_KEYS:
        raise ConfigurationError(f"lock_key gave {len(unique)} keys; give 1 to {MOST_KEYS}")
    return unique
